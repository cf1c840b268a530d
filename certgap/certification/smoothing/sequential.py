"""Sequential tests: count votes in stages, and stop on each image as soon as more draws would prove nothing more.

The looks and their shares of α are fixed before any draw, and the shares sum to at most α. So with probability 1 − α
the claims of all looks hold at once, whichever look an image stops at (as in Horváth et al., 2022,
https://arxiv.org/abs/2106.06946). Giving up on a claim asserts nothing, and so spends no α.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from certgap import progress
from certgap.certification.smoothing import confidence
from certgap.certification.smoothing.confidence import Floats

Ints = NDArray[np.int64]
#: From the positions of some images, a number of draws and the look's number, to fresh votes shaped (images, classes).
CountVotes = Callable[[Ints, int, int], Ints]
#: Each look has this multiple of the draws of the one before. Closer looks overshoot less, but each gets less of α.
GROWTH = math.sqrt(2)
#: The last look's share of α. It keeps the largest radius, and the accuracy, near those of the fixed test.
LAST_SHARE = 0.5
#: A claim is given up if the cap would not prove it even with shares at their hopeful bounds of this level.
GIVE_UP = 0.005
#: For each claim, the mean share of the cap that close cases add to an image's draws. Seen on MNIST and CIFAR-10 logs.
CLOSE_CASES = 0.005


class Look(NamedTuple):
    """The draws that an image has had by this look, and the chance of error that the look may spend."""

    draws: int
    alpha: float


class Outcome(NamedTuple):
    """For each image, as it stood at its last look."""

    #: The class with the most votes, and whether it is proved to be the smoothed classifier's prediction.
    leader: Ints
    verified: NDArray[np.bool_]
    #: The leader's votes and the runner-up's, shaped (images, 2).
    votes: Ints
    draws: Ints
    #: What the look could spend.
    alpha: Floats


@dataclass(frozen=True)
class SequentialTest:
    """Proves each image's prediction and, given a `bound`, as many of `radii` as at most `cap` draws can.

    With probability 1 − alpha, nothing that it proves of an image is false. No draws go on choosing a class.
    """

    cap: int
    alpha: float
    bound: confidence.Bound | None = None
    sigma: float = 1.0
    #: Rising. The prediction is decided whether or not 0 is among them, or an early stop would pass for an abstention.
    radii: Sequence[float] = ()

    def radius(self, top: ArrayLike, other: ArrayLike, draws: ArrayLike, alpha: ArrayLike) -> Floats:
        """What one look certifies, or 0."""
        assert self.bound
        return self.sigma * confidence.leader_radius(top, other, draws, alpha, self.bound)

    def proved(self, top: ArrayLike, other: ArrayLike, look: Look) -> Ints:
        """How many claims these counts prove: first the prediction, and then each radius above 0."""
        if not self.bound:
            return confidence.leads(top, other, look.alpha).astype(np.int64)
        radius = self.radius(top, other, *look)
        return (radius > 0) + np.searchsorted([at for at in self.radii if at > 0], radius, side="right")

    @cached_property
    def looks(self) -> list[Look]:
        """Geometric, with one just where a unanimous vote proves every claim, and none where it would prove nothing."""
        fewest = math.log2(2 / self.alpha)  # no fewer votes can verify a leader
        most_looks = max(math.floor(math.log(self.cap / fewest, GROWTH)) + 1, 1)
        each, last = self.alpha * (1 - LAST_SHARE) / most_looks, Look(self.cap, self.alpha * LAST_SHARE)
        first, anchor = self._unanimous(1, each), self._unanimous(int(self.proved(self.cap, 0, last)), each)
        sizes = {math.floor(anchor * GROWTH**step) for step in range(-most_looks, most_looks) if anchor}
        early = [Look(size, each) for size in sorted(sizes) if first <= size <= self.cap / math.sqrt(GROWTH)]
        return [*early, Look(self.cap, self.alpha - each * len(early))]

    def _unanimous(self, claims: int, alpha: float) -> int:
        """The fewest draws at which a unanimous vote proves so many claims, or else the cap."""
        return bisect_left(range(self.cap), claims, key=lambda n: int(self.proved(n, 0, Look(n, alpha))))

    @property
    def ceiling(self) -> float:
        """The radius of a unanimous vote at the cap."""
        return float(self.radius(self.cap, 0, *self.looks[-1]))

    @cached_property
    def usual_draws(self) -> int:
        """A rough forecast of an image's mean draws, from which speed-ups are chosen."""
        claims = int(self.proved(self.cap, 0, self.looks[-1]))
        return min(self._unanimous(claims, self.looks[0].alpha) + round(CLOSE_CASES * claims * self.cap), self.cap)

    def run(self, count_votes: CountVotes, images: int) -> Outcome:
        """At each look, the images that are still open draw together."""
        leader, draws, proved = np.zeros((3, images), np.int64)
        votes, alpha = np.zeros((images, 2), np.int64), np.zeros(images)
        rows, counts, drawn = np.arange(images), np.zeros((1, 1), np.int64), 0
        for number, look in enumerate(self.looks):
            with progress.part(*(1 - len(rows) / images * (1 - n / len(self.looks)) for n in (number, number + 1))):
                counts, drawn = counts + count_votes(rows, look.draws - drawn, number), look.draws
            other, top = np.partition(counts, -2)[:, -2:].T
            leader[rows], votes[rows], draws[rows], alpha[rows] = counts.argmax(1), np.c_[top, other], *look
            _, distinct, same = np.unique(top * (drawn + 1) + other, return_index=True, return_inverse=True)
            top, other = top[distinct], other[distinct]  # beta quantiles are costly, and many images share their counts
            proved[rows] = self.proved(top, other, look)[same]
            still_open = self._within_reach(top, other, drawn)[same] > proved[rows]
            rows, counts = rows[still_open], counts[still_open]
            if not len(rows):
                break
        return Outcome(leader, proved > 0, votes, draws, alpha)

    def _within_reach(self, top: Ints, other: Ints, drawn: int) -> Ints:
        """The claims that the last look would prove, if the remaining draws went as well as can be hoped."""
        best = 1 - confidence.clopper_pearson_lower(drawn - top, drawn, GIVE_UP)
        least, left = confidence.clopper_pearson_lower(other, drawn, GIVE_UP), self.cap - drawn
        return self.proved(top + left * best, other + left * least, self.looks[-1])
