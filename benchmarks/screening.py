"""Count the votes that screening, the float32 rewrites and plain bf16 change, against the user's own network."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field

import common
import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.certification import Job, Smoothing
from certgap.evaluation.selection import Selection
from certgap.execution.hardware import has_bf16, is_accelerator
from certgap.execution.noise import Draws, derive_seed
from certgap.execution.screening import ScreeningFailed
from certgap.execution.voting import Voter
from certgap.logits import against_rival

PRECISIONS = ["float32", "screened", "bf16"]


def summed_in_float32(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """bf16 as hardware does it: rounded operands, a float32 sum, a rounded result. PyTorch's own stand-in is slow."""

    def emulated(x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: object) -> Tensor:
        return product(x.float(), weight.float(), None if bias is None else bias.float(), *geometry).to(x.dtype)

    return emulated


@dataclass
class Changes:
    """The float32 margins of the votes that a precision changed."""

    close_calls: float | None
    margins: list[float] = field(default_factory=list)
    failed_audits: int = 0


def by_block(voter: Voter, draws: Draws, work: Callable[..., Tensor]) -> Tensor:
    return torch.cat(
        [*voter.sampler.map(torch.no_grad()(lambda at, _: work(*draws.make(at))), draws.total, draws.block)]
    )


def votes_of(voter: Voter, draws: Draws) -> Tensor:
    """Each draw's vote, as a certification counts it."""
    if voter.screen and is_accelerator(voter.device):
        return voter.screen.votes_in_two_passes(draws, 0, draws.total)
    vote = voter.screen.vote if voter.screen else voter.vote
    return by_block(voter, draws, lambda noisy, generator: vote(noisy, generator)[0])


def changed_votes(options: argparse.Namespace) -> tuple[dict[str, Changes], float]:
    """The changes by precision, and the share of all votes that are for the label."""
    network, data = common.load(options)
    selection, network = Selection.of(data.split("test"), options.images, None), network.to(common.device())
    images, labels = (part.to(common.device()) for part in selection.read(selection.indices))
    job = Job(selection.sample().to(images), len(images))
    models = [
        Smoothing(options.samples, sigma=options.sigma, precision=p).bind(network, job) for p in options.precisions
    ]
    changes = [Changes(model.voter.screen and model.voter.screen.close_share) for model in models]
    first, right = models[0].voter, 0.0
    with models[0].running():
        for seed, (image, label) in enumerate(zip(images, labels, strict=True)):
            draws = first.sampler.draws(image[None], options.sigma, options.samples, derive_seed(seed), first.block)
            logits = by_block(first, draws, lambda noisy, _: first.sampler.run(network, noisy))
            truth = logits.argmax(1)
            right += float((truth == label).float().mean())
            for model, found in zip(models, changes, strict=True):
                try:
                    found.margins += against_rival(logits, truth)[votes_of(model.voter, draws) != truth].tolist()
                except ScreeningFailed:  # after which a run is done again in float32
                    found.failed_audits += 1
    return dict(zip(options.precisions, changes, strict=True)), right / len(images)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    options = parser.parse_args()
    if not has_bf16(common.device()):
        F.conv2d, F.linear = summed_in_float32(F.conv2d), summed_in_float32(F.linear)
    changes, right = changed_votes(options)
    print(f"{right:.1%} of the votes are for the label")
    changed = f"changed votes of {options.images * options.samples:,}"
    common.show(
        ["precision", changed, "largest float32 margin among them", "close calls", "failed audits"],
        [[p, len(c.margins), max(c.margins, default=None), c.close_calls, c.failed_audits] for p, c in changes.items()],
    )


if __name__ == "__main__":
    main()
