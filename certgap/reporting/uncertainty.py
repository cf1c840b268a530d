"""How much a figure could change on other images of the same kind: 95% intervals, and a test of an attack's lead."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, betaincinv

LEVEL, RESAMPLES = 0.05, 2000
Interval = tuple[float, float] | None


def share_interval(hits: int, total: int) -> Interval:
    """Clopper-Pearson's, since a bootstrap would claim certainty where every image is a hit."""
    if not total:
        return None
    misses = total - hits
    low = betaincinv(hits, misses + 1, LEVEL / 2) if hits else 0.0
    return low, betaincinv(hits + 1, misses, 1 - LEVEL / 2) if misses else 1.0


def median_interval(values: np.ndarray) -> Interval:
    """The bootstrap's. Values may be infinite."""
    if len(values) < 2:
        return None
    low, high = np.quantile(bootstrap_medians(values), [LEVEL / 2, 1 - LEVEL / 2], method="inverted_cdf")
    return low, high


def bootstrap_medians(values: np.ndarray, resamples: int = RESAMPLES) -> np.ndarray:
    """The medians of resamples, drawn directly: a resample's middle ranks are order statistics of uniforms."""
    count = len(values)
    generator, rank = np.random.default_rng(0), (count + 1) // 2
    lower = generator.beta(rank, count + 1 - rank, resamples)
    upper = lower if count % 2 else lower + (1 - lower) * generator.beta(1, count - rank, resamples)
    positions = np.minimum((np.stack([lower, upper]) * count).astype(int), count - 1)
    return np.sort(values)[positions].mean(0)


@dataclass(frozen=True)
class Lead:
    """An attack against its nearest rival: the images on which its example is the closer one, and the further one."""

    attack: str
    rival: str
    closer: int
    further: int
    #: The one-sided sign test's p-value, times the number of attacks, since any of them might have come first.
    p: float


def best_attack(distances: Mapping[str, np.ndarray]) -> Lead:
    """Of two or more attacks, the one that does best against its nearest rival. A failure loses to any example.

    If no attack beats each of the others on most of the images that tell the two apart, p < LEVEL has a probability
    of at most LEVEL.
    """

    def duel(attack: str, rival: str) -> Lead:
        closer, further = (int((distances[a] < distances[b]).sum()) for a, b in ((attack, rival), (rival, attack)))
        return Lead(attack, rival, closer, further, len(distances) * bdtr(further, closer + further, 0.5))

    def weakness(lead: Lead) -> tuple[float, int]:
        return lead.p, lead.further - lead.closer

    hardest = (max((duel(a, rival) for rival in distances if rival != a), key=weakness) for a in distances)
    return min(hardest, key=weakness)
