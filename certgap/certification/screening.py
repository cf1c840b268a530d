"""Screening: vote in bf16, and ask float32 about every close call."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certgap.certification.base import derive_seed
from certgap.certification.sampling import Sampler
from certgap.certification.victim import against_rival
from certgap.networks.inference import Forward

#: The share of clear draws that are run in float32 all the same.
AUDIT = 0.01
PILOT_DRAWS = 64


class ScreeningFailed(Exception):
    """bf16 erred by more than its threshold, so its clear calls cannot be trusted either."""


@dataclass(frozen=True)
class Screen:
    """A voter that trusts `rough` only where its top-two margin is above `threshold`."""

    sampler: Sampler
    rough: Forward
    threshold: float
    #: The share of the calibration draws that needed float32.
    close_share: float

    @classmethod
    @torch.no_grad()
    def calibrate(
        cls, sampler: Sampler, rough: Forward, images: Tensor, sigma: float, draws: int, seed: int, most_close: float
    ) -> "Screen | None":
        """Fix the threshold at twice the largest error of the margin, on draws that are never counted.

        Rounded weights shift each logit by much the same amount on all inputs. A pilot measures that shift, which is
        then taken off. The result is None once the share of close calls is above `most_close`.
        """

        def compare(draws: int, stage: str, digest: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            seen: list[Tensor] = []

            def measure(noisy: Tensor, _: torch.Generator) -> tuple[Tensor, Tensor]:
                exact = sampler.run(sampler.network.forward, noisy.clone())
                seen.append(digest(sampler.run(rough, noisy, bf16=True), exact))
                return exact.argmax(1), exact.isfinite().all()

            each = -(-draws // len(images))
            sampler.count_votes(images, sigma, each, derive_seed(seed, stage), measure, sampler.chunk)
            return torch.cat(seen)

        pilot = compare(PILOT_DRAWS, "pilot", lambda *logits: torch.stack(logits, 1))
        # Sorted, since threads finish in any order, and the order of a sum changes its last bits.
        shift = (pilot[:, 0] - pilot[:, 1]).nan_to_num(0, 0, 0).sort(0).values.mean(0)

        def judge(logits: Tensor, exact: Tensor) -> Tensor:
            classes, margins = _top_two(logits - shift)
            return torch.stack([margins, (margins - against_rival(exact, classes)).abs()], 1)

        def screen(judged: Tensor) -> "Screen | None":
            margins, errors = judged.T
            threshold = 2 * float(errors.nan_to_num(math.inf, math.inf).max())
            close = 1 - float((margins > threshold).float().mean())
            return cls(sampler, lambda noisy: rough(noisy) - shift, threshold, close) if close <= most_close else None

        return screen(judge(*pilot.unbind(1))) and screen(compare(draws, "threshold", judge))

    def __call__(self, noisy: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        classes, margins = _top_two(self.sampler.run(self.rough, noisy, bf16=True))
        audited = torch.rand(len(noisy), generator=generator, device=noisy.device) < AUDIT
        rows = (~(margins > self.threshold) | audited).nonzero()[:, 0]
        if not len(rows):
            return classes, torch.ones((), dtype=torch.bool, device=noisy.device)
        exact = self.sampler.run(self.sampler.network.forward, noisy[rows])
        if ((margins[rows] - against_rival(exact, classes[rows])).abs() > self.threshold).any():
            raise ScreeningFailed
        classes[rows] = exact.argmax(1)
        return classes, exact.isfinite().all()


def _top_two(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The top class, and its margin, which is NaN unless all logits are finite."""
    classes = logits.argmax(1)
    return classes, torch.where(logits.isfinite().all(1), against_rival(logits, classes), math.nan)
