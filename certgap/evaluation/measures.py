"""The definition of every metric, on arrays with one entry an image.

A distance is infinite where no example is confirmed. A median or share of nothing is NaN, never 0.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]


def median(values: Floats) -> float:
    """The middle value, or the mean of the two middle values."""
    return float(np.median(values)) if len(values) else math.nan


def mean(values: Floats | Flags) -> float:
    """The mean, in float64."""
    return float(np.mean(values, dtype=np.float64)) if len(values) else math.nan


def share(flags: Flags) -> float:
    """The share of flags that are set."""
    return mean(flags)


def count(flags: Flags) -> int:
    """Their number."""
    return int(flags.sum())


def success(distance: Floats) -> float:
    """The share of attacked images with a confirmed example."""
    return mean(np.isfinite(distance))


def r50(distance: Floats) -> float:
    """The median distance of the successes. It flatters an attack that fails on hard images; see `r50_of_all`."""
    return median(distance[np.isfinite(distance)])


def r50_of_all(distance: Floats) -> float:
    """The median distance, with a failure as infinite."""
    return median(distance)


def gaps_in_percent(distance: Floats, radius: Floats) -> Floats:
    """The percentage by which each success lies beyond its certificate."""
    found = np.isfinite(distance) & (radius > 0)
    return 100 * (distance[found] - radius[found]) / radius[found]


def percent_c(distance: Floats, radius: Floats) -> float:
    """The median of those."""
    return median(gaps_in_percent(distance, radius))


def best_shares(distances: Floats) -> list[float]:
    """For each column of (images, attacks), the share of images on which it is the closest. Ties split the credit."""
    wins = np.isfinite(distances) & (distances == distances.min(1, initial=math.inf, keepdims=True))
    return [mean(credit) for credit in (wins / np.maximum(wins.sum(1, keepdims=True), 1)).T]


def best_share(distances: Floats, of: int) -> float:
    """That of one column."""
    return best_shares(distances)[of]


def paired_ratios(distance: Floats, other: Floats) -> Floats:
    """The ratios of two attacks' distances, on the images that both broke."""
    common = np.isfinite(distance) & np.isfinite(other) & (other > 0)
    return distance[common] / other[common]


def paired_ratio(distance: Floats, other: Floats) -> float:
    """The median of those."""
    return median(paired_ratios(distance, other))


def average_certified_radius(radius: Floats, correct: Flags) -> float:
    """The mean radius, in which a wrong or abstained image counts as 0."""
    return mean(radius * correct)


def certified_accuracy(radius: Floats, correct: Flags, at: float) -> float:
    """A lower bound on the robust accuracy at a radius."""
    return mean(correct & (radius >= at))


def accuracy_under_attack(distance: Floats, wrong: Flags, at: float) -> float:
    """An upper bound on it: only a wrong prediction or a confirmed example counts against it, not an abstention."""
    return mean(~wrong & (distance > at))


def outcomes(radius: Floats, correct: Flags, distance: Floats, wrong: Flags, at: float) -> tuple[int, int, int]:
    """The numbers of images that are proved safe, broken and unknown at a radius. Each image is one of the three.

    An image whose example contradicts its certificate is broken. An abstention is unknown.
    """
    broken = wrong | (distance <= at)
    safe = correct & (radius >= at) & ~broken
    return count(safe), count(broken), count(~safe & ~broken)


def vote_share_at_least(shares: Floats, correct: Flags, at: float) -> float:
    """The share of images that are certified with their label, and give it at least the share `at` of their votes.

    Sun et al. (https://arxiv.org/abs/2410.06895) propose this distribution in place of ACR.
    """
    return mean(correct & (shares >= at))
