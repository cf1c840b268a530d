"""Screening: vote in half precision, and ask float32 about every close call."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from certgap import progress
from certgap.execution.hardware import is_accelerator
from certgap.execution.layers import Forward
from certgap.execution.noise import Draws, Rows, derive_seed
from certgap.execution.profiling import check_finite
from certgap.execution.sampling import Sampler
from certgap.logits import against_rival

#: The share of clear draws that are run in float32 all the same.
AUDIT = 0.01
PILOT_DRAWS = 64
#: A GPU keeps a class and a margin for up to so many draws, before it rechecks the close calls among them.
ROUND_DRAWS = 1 << 23


class ScreeningFailed(Exception):
    """Half precision erred by more than its threshold, so its clear calls cannot be trusted either."""


class _Calls(NamedTuple):
    """What half precision makes of some draws, and which of them float32 must see."""

    classes: Tensor
    margins: Tensor
    doubtful: Tensor


@dataclass(frozen=True)
class Screen:
    """Trusts `rough` only where its top-two margin is above `threshold`."""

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
            exact = sampler.run(sampler.network.forward, noisy)
            classes, margins = _top_two(sampler.run(rough, noisy, half=True))
            seen.append((margins, (margins - against_rival(exact, classes)).abs()))
            return classes, exact.amax(1).isfinite().all()

        stages = {"pilot": PILOT_DRAWS, "rest": draws - PILOT_DRAWS}
        for stage, count in ({"all": draws} if is_accelerator(sampler.device) else stages).items():
            each = -(-count // len(images))
            sampler.count_votes(sampler.draws(images, sigma, each, derive_seed(seed, stage), sampler.chunk), measure)
            margins, errors = (torch.cat(parts) for parts in zip(*seen, strict=True))
            threshold = 2 * float(errors.nan_to_num(math.inf, math.inf).max())
            if (close_share := 1 - float((margins > threshold).float().mean())) > most_close:
                return None
        return cls(sampler, rough, threshold, close_share)

    def count_votes(self, draws: Draws) -> Tensor:
        """Each point's votes for each class."""
        if not is_accelerator(self.sampler.device):
            return self.sampler.count_votes(draws, self.vote)
        counts = torch.zeros(len(draws.points) * self.sampler.classes, dtype=torch.long, device=self.sampler.device)
        size = draws.block * max(ROUND_DRAWS // draws.block, 1)
        for start in range(0, draws.total, size):
            stop = min(start + size, draws.total)
            with progress.part(start / draws.total, stop / draws.total):
                self.sampler.tally(counts, draws.owners(start, stop), self.votes_in_two_passes(draws, start, stop))
        return counts.view(len(draws.points), -1)

    def vote(self, noisy: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """One block's votes, with its close calls rechecked at once. This suits a CPU, where noise is costly."""
        calls = self._call(noisy, generator)
        if len(rows := calls.doubtful.nonzero()[:, 0]):
            _check(self._recheck(calls, rows, noisy[rows]))
        return calls.classes, torch.ones((), dtype=torch.bool, device=noisy.device)

    @torch.no_grad()
    def votes_in_two_passes(self, draws: Draws, start: int, stop: int) -> Tensor:
        """The votes of many blocks. This suits a GPU, where waiting is costly and noise is not.

        The first pass only queues work. The second makes the close calls' noise again, and rechecks it in full chunks.
        """
        blocks = []
        for first in range(start, stop, draws.block):
            progress.report((first - start) / (stop - start))
            blocks.append(self._call(*draws.make(first)))
        calls = _Calls(*map(torch.cat, zip(*blocks, strict=True)))
        rows, chunk = Rows.where(calls.doubtful, start), self.sampler.chunk
        parts = (rows.part(first, first + chunk) for first in range(0, len(rows.on_host), chunk))
        if verdicts := [self._recheck(calls, part.on_device - start, draws.take(part)) for part in parts]:
            _check(torch.stack(verdicts).all(0))
        return calls.classes

    def _call(self, noisy: Tensor, generator: torch.Generator) -> _Calls:
        classes, margins = _top_two(self.sampler.run(self.rough, noisy, half=True))
        audited = torch.rand(len(noisy), generator=generator, device=noisy.device) < AUDIT
        return _Calls(classes, margins, ~(margins > self.threshold) | audited)

    def _recheck(self, calls: _Calls, rows: Tensor, noisy: Tensor) -> Tensor:
        """Give these rows float32's votes. Tells whether its logits were usable, and within the threshold."""
        exact = self.sampler.run(self.sampler.network.forward, noisy)
        errors = (calls.margins[rows] - against_rival(exact, calls.classes[rows])).abs()
        top, calls.classes[rows] = exact.max(1)
        return torch.stack([top.isfinite().all(), ~(errors > self.threshold).any()])


def _check(verdict: Tensor) -> None:
    finite, within = verdict.cpu()
    check_finite(finite)
    if not within:
        raise ScreeningFailed


def _top_two(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The top class, and its margin, which is NaN unless the top logit is finite."""
    top, classes = logits.max(1)
    return classes, torch.where(top.isfinite(), against_rival(logits, classes), math.nan)
