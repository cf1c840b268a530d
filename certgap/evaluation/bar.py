"""The progress bar, and the time left. Nothing here decides a result, so it may read the clock."""

import math
import statistics
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from tqdm import tqdm

from certgap.evaluation.plan import CERTIFY

#: How often each rank tells its progress, and the bar is drawn.
TICK_SECONDS = 0.5
FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n:.1f}/{total} images [{elapsed}{postfix}]"


@dataclass(frozen=True)
class Reading:
    """The images that have been through each kind of step, in whole or in part, and the seconds that this took."""

    images: Mapping[str, float] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)
    #: The step in progress, in words, if there is one.
    doing: str | None = None

    def __add__(self, other: "Reading") -> "Reading":
        images, seconds = (
            {kind: ours.get(kind, 0) + theirs.get(kind, 0) for kind in {*ours, *theirs}}
            for ours, theirs in ((self.images, other.images), (self.seconds, other.seconds))
        )
        return Reading(images, seconds, self.doing or other.doing)

    def paces(self, costs: Mapping[str, float]) -> dict[str, float] | None:
        """The seconds that an image takes in each kind of step. Until one has run, they come from the `costs`."""
        known = {kind: self.seconds[kind] / images for kind, images in self.images.items() if images}
        if not known:
            return None
        unit = statistics.median(pace / costs[kind] for kind, pace in known.items())
        return {kind: known.get(kind, unit * cost) for kind, cost in costs.items()}


class Meter:
    """Follows the steps of one rank, for another thread to `read`. `costs` are the relative ones of each kind."""

    def __init__(self, costs: Mapping[str, float]) -> None:
        self._costs, self._finished, self._lock = costs, Reading(), threading.Lock()
        #: The step's kind, its images and its start; and its largest report so far, with the time of that.
        self._step: tuple[str, float, float] | None = None
        self._reported = 0.0, 0.0

    def begin(self, kind: str, images: float) -> None:
        """Start a step, which ends the last one."""
        self.end()
        with self._lock:
            now = time.monotonic()
            self._step, self._reported = (kind, images, now), (0.0, now)

    def end(self) -> None:
        with self._lock:
            self._finished, self._step = self._with_step(1.0, None), None

    def report(self, share: float) -> None:
        """The listener of `certgap.progress`."""
        if share > self._reported[0]:
            self._reported = min(float(share), 1.0), time.monotonic()

    def read(self) -> Reading:
        with self._lock:
            if self._step is None:
                return self._finished
            share, name = self._share(*self._step), "certifying" if self._step[0] == CERTIFY else self._step[0]
            return self._with_step(share, f"{name} {share:.0%}" if share else name)

    def _share(self, kind: str, images: float, started: float) -> float:
        """Since the last report, if there was any, a step is taken to go on as usual, and ever slower near its end."""
        share, at = self._reported
        if share:
            expected = (at - started) * (1 - share) / share
        elif paces := self._finished.paces(self._costs):
            expected = paces[kind] * images
        else:
            return 0.0
        silent = time.monotonic() - at
        return share + (1 - share) * silent / math.hypot(silent * silent, expected * expected, 1e-6) ** 0.5

    def _with_step(self, share: float, doing: str | None) -> Reading:
        if self._step is None:
            return self._finished
        kind, images, started = self._step
        return self._finished + Reading({kind: share * images}, {kind: time.monotonic() - started}, doing)


class Bar:
    """Shows the sum of all ranks' readings.

    Args:
        total: The images of the run.
        left: Those that have work left.
        work: The images that each kind of step has still to take.
        costs: The relative cost of each kind.
    """

    def __init__(self, total: int, left: int, work: Mapping[str, int], costs: Mapping[str, float]) -> None:
        self._total, self._left, self._work, self._costs = total, left, work, costs
        self._readings: dict[int, Reading] = {}
        self._line = tqdm(desc="Certify and attack", total=total, initial=total - left, bar_format=FORMAT)

    def note(self, rank: int, reading: Reading) -> None:
        self._readings = self._readings | {rank: reading}  # a new one, since another thread draws

    def draw(self) -> None:
        readings = [reading for _, reading in sorted(self._readings.items())]
        done, busy = sum(readings, Reading()), sum(reading.doing is not None for reading in readings)
        rest = {kind: max(images - done.images.get(kind, 0), 0) for kind, images in self._work.items()}
        # The count goes by the fixed costs. By the paces, it would have to step back whenever one is corrected.
        if whole := _weighted(self._work, self._costs):
            self._line.n = max(self._line.n, self._total - self._left * min(_weighted(rest, self._costs) / whole, 1))
        paces = done.paces(self._costs)
        left = paces and f"{tqdm.format_interval(_weighted(rest, paces) / max(busy, 1))} left"
        self._line.set_postfix_str(", ".join(word for word in (left, done.doing) if word))

    def close(self, finished: bool) -> None:
        if finished:
            self._line.n, self._line.postfix = self._total, None
        self._line.close()


def _weighted(images: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return sum(count * weights[kind] for kind, count in images.items())
