"""What a restricted attack reaches with so many queries, and how many more a stricter service makes it need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from certgap.evaluation.measures import Floats
from certgap.evaluation.records import Record

#: The most numbers of queries at which curves are read, and the bootstrap's resamples.
MOST_COUNTS, RESAMPLES = 16, 1000


@dataclass(frozen=True)
class Curves:
    """An attack's least confirmed distance within each of the rising `queries`, which is infinite if there is none."""

    queries: Floats
    #: Shaped (attacked images, queries).
    distances: Floats

    @classmethod
    def of(cls, records: Sequence[Record], attack: str) -> "Curves | None":
        """None for an attack without a budget."""
        curves = [np.array(r.attacks[attack].curve or [], float).reshape(-1, 2) for r in records if attack in r.attacks]
        if not any(map(len, curves)):
            return None
        queries = np.unique(np.concatenate(curves)[:, 0])
        if len(queries) > MOST_COUNTS:  # each image stopped in its own time
            queries = queries[np.linspace(0, len(queries) - 1, MOST_COUNTS).astype(int)]

        def read(curve: Floats) -> Floats:
            distances = np.append(math.inf, np.nan_to_num(curve[:, 1], nan=math.inf))
            return distances[np.searchsorted(curve[:, 0], queries, "right")]

        return cls(queries, np.stack(list(map(read, curves))))


@dataclass(frozen=True)
class Factor:
    """How many times the queries. The estimate lies from `least` to `most`, which differ if a curve is too short."""

    least: float
    most: float
    #: The 95% bootstrap interval over the images, which may start at 0 or end at infinity.
    interval: tuple[float, float]


def query_factor(hidden: Curves, shown: Curves) -> Factor | None:
    """The queries that the first attack needs over those of the second, to reach the distance that the weaker ends at.

    Both ran on the same images. Each image's distances are divided by the geometric mean of its two last ones, which
    takes out how hard it is. The medians of these ratios are then interpolated, on logarithmic axes.
    None if there are under two images, or if either attack ends with examples for no more than half of them.
    """
    last = np.stack([hidden.distances[:, -1], shown.distances[:, -1]])
    if len(last.T) < 2 or not np.isfinite(np.median(last, 1)).all():
        return None
    logs = np.ma.masked_invalid(np.log(last.clip(1e-30))).mean(0).filled(0)[:, None]
    relative = [np.log(curves.distances.clip(1e-30)) - logs for curves in (hidden, shown)]

    def factor(rows: np.ndarray) -> tuple[float, float]:
        first, second = (np.median(values[rows], 0) for values in relative)
        if not math.isfinite(goal := max(first[-1], second[-1])):
            return 0.0, math.inf
        slow, fast = _queries_to(goal, hidden.queries, first), _queries_to(goal, shown.queries, second)
        return slow[0] / fast[1], slow[1] / fast[0] if fast[0] else math.inf

    resamples = np.random.default_rng(0)
    least, most = np.array([factor(resamples.integers(len(logs), size=len(logs))) for _ in range(RESAMPLES)]).T
    low, high = (float(np.quantile(v, at, method="inverted_cdf")) for v, at in ((least, 0.025), (most, 0.975)))
    return Factor(*factor(np.arange(len(logs))), (low, high))


def _queries_to(goal: float, queries: Floats, curve: Floats) -> tuple[float, float]:
    """The least and the most queries at which a falling curve may have reached the goal."""
    queries, at = queries.clip(1), int(np.argmax(curve <= goal))
    if not at or not math.isfinite(curve[at - 1]):
        return float(queries[at - 1]) if at else 0.0, float(queries[at])
    share = (curve[at - 1] - goal) / (curve[at - 1] - curve[at])
    reached = float(queries[at - 1] * (queries[at] / queries[at - 1]) ** share)
    return reached, reached
