"""Count the votes that screening, the float32 rewrites and plain bf16 change, against the user's own network."""

import common
import torch

from certgap.certification import Job, Smoothing
from certgap.certification.victim import against_rival
from certgap.evaluation.selection import Selection


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--samples", type=int, default=100_000)
    options = parser.parse_args()
    network, data = common.load(options)
    selection, network = Selection.of(data.split("test"), options.images, None), network.to(common.device())
    images = selection.read(selection.indices)[0].to(common.device())
    job, precisions = Job(selection.sample().to(images), len(images)), ("float32", "screened", "bf16")
    models = {p: Smoothing(options.samples, sigma=options.sigma, precision=p).bind(network, job) for p in precisions}
    margins: dict[str, list[float]] = {precision: [] for precision in precisions}

    def compare(noisy: torch.Tensor, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        logits = network(noisy)
        truth = logits.argmax(1)
        for precision, model in models.items():
            margins[precision] += against_rival(logits, truth)[model.voter(noisy, generator)[0] != truth].tolist()
        return truth, logits.isfinite().all()

    with (first := models["float32"]).running():
        first.sampler.count_votes(images, options.sigma, options.samples, 0, compare, first.block)
    common.show(
        ["precision", f"changed votes of {len(images) * options.samples:,}", "largest float32 margin among them"],
        [[precision, len(found), max(found, default=None)] for precision, found in margins.items()],
    )


if __name__ == "__main__":
    main()
