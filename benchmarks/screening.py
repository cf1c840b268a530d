"""Count the votes that screening, the float32 rewrites and plain bf16 change, against the user's own network."""

from collections.abc import Callable

import common
import torch
from certgap.certification.screening import ScreeningFailed
from torch import Tensor
from torch.nn import functional as F

from certgap.certification import Job, Smoothing
from certgap.evaluation.selection import Selection
from certgap.execution.hardware import has_bf16
from certgap.logits import against_rival

PRECISIONS = ["float32", "screened", "bf16"]


def summed_in_float32(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """bf16 as hardware does it: rounded operands, a float32 sum, a rounded result. PyTorch's own stand-in is slow."""

    def emulated(x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: object) -> Tensor:
        return product(x.float(), weight.float(), None if bias is None else bias.float(), *geometry).to(x.dtype)

    return emulated


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    options = parser.parse_args()
    if not has_bf16(common.device()):
        F.conv2d, F.linear = summed_in_float32(F.conv2d), summed_in_float32(F.linear)
    network, data = common.load(options)
    selection, network = Selection.of(data.split("test"), options.images, None), network.to(common.device())
    images, labels = (part.to(common.device()) for part in selection.read(selection.indices))
    job, precisions = Job(selection.sample().to(images), len(images)), options.precisions
    models = {p: Smoothing(options.samples, sigma=options.sigma, precision=p).bind(network, job) for p in precisions}
    margins: dict[str, list[float]] = {precision: [] for precision in precisions}
    refused: list[str] = []

    def compare(noisy: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        logits = first.sampler.run(network, noisy)
        truth = logits.argmax(1)
        for precision, model in models.items():
            try:
                votes = model.voter(noisy, generator)[0]
            except ScreeningFailed:  # after which certification redoes the whole group in float32
                votes = model.sampler.run(model.sampler.network.forward, noisy).argmax(1)
                refused.append(precision)
            margins[precision] += against_rival(logits, truth)[votes != truth].tolist()
        return truth, logits.isfinite().all()

    with (first := models[precisions[0]]).running():
        counts = first.sampler.count_votes(images, options.sigma, options.samples, 0, compare, first.block)
    print(f"{counts.gather(1, labels[:, None].to(counts)).sum() / counts.sum():.1%} of the votes are for the label")
    changed = f"changed votes of {counts.sum():,}"
    common.show(
        ["precision", changed, "largest float32 margin among them", "close calls", "failed audits"],
        [
            [p, len(found), max(found, default=None), getattr(models[p].voter, "close_share", None), refused.count(p)]
            for p, found in margins.items()
        ],
    )


if __name__ == "__main__":
    main()
