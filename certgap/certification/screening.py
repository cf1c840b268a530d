"""Screening: vote in bf16, and ask float32 about every close call."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgap.certification.base import derive_seed
from certgap.certification.victim import against_rival
from certgap.execution.inference import Forward
from certgap.execution.sampling import Sampler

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

        The result is None if the share of close calls is above `most_close`, which a short pilot may already show.
        """
        seen: list[tuple[Tensor, Tensor]] = []

        def measure(noisy: Tensor, _: torch.Generator) -> tuple[Tensor, Tensor]:
            exact = sampler.run(sampler.network.forward, noisy.clone())
            classes, margins = _top_two(sampler.run(rough, noisy, bf16=True))
            seen.append((margins, (margins - against_rival(exact, classes)).abs()))
            return classes, exact.isfinite().all()

        for stage, count in (("pilot", PILOT_DRAWS), ("rest", draws - PILOT_DRAWS)):
            each = -(-count // len(images))
            sampler.count_votes(images, sigma, each, derive_seed(seed, stage), measure, sampler.chunk)
            margins, errors = (torch.cat(parts) for parts in zip(*seen, strict=True))
            threshold = 2 * float(errors.nan_to_num(math.inf, math.inf).max())
            if (close_share := 1 - float((margins > threshold).float().mean())) > most_close:
                return None
        return cls(sampler, rough, threshold, close_share)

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
