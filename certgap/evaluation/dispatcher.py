"""Rank 0's own part in a run: handing out the groups, and storing what comes back."""

import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from certgap.evaluation import plan
from certgap.evaluation.bar import TICK_SECONDS, Bar, Reading
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import Record
from certgap.runs import audit
from certgap.runs.folder import Examples
from certgap.runs.ranks import Ranks


class Dispatcher:
    """One pass over the groups that a folder lacks. A rank asks when it is free, so a faster one gets more."""

    def __init__(self, folder: RecordFolder, manifest: dict[str, Any], indices: list[int]) -> None:
        self._folder, self._todo = folder, deque(plan.prepare(folder, manifest, indices))
        #: Whether an audit has failed in this pass, which then hands out no more.
        self.discredited = False
        self._total, self._left = len(indices), sum(len(task.indices) for task in self._todo)
        self._bar: Bar | None = None
        if self._left < self._total or any(task.records for task in self._todo):
            state = f"{self._left} of {self._total} images have work left"
            state = state if self._left else "it is complete, with nothing to do"
            print(f"Resuming {folder.path}: {state}.", file=sys.stderr)

    @contextmanager
    def showing(self, costs: Mapping[str, float], ranks: Ranks) -> Iterator[None]:
        """Show the progress. A thread draws it, so its clock runs whatever the work does."""
        if not self._todo:
            yield
            return
        work: Counter[str] = Counter()
        for task in self._todo:
            work.update({kind: len(images) for kind, images in task.lacking.items()})
        self._bar, finished = Bar(self._total, self._left, work, costs), False
        try:
            with ranks.in_background(self._bar.draw, TICK_SECONDS):
                yield
            finished = not self.discredited
        finally:
            self._bar.close(finished)

    def note(self, rank: int, reading: Reading) -> None:
        """Learn how far a rank has come."""
        if self._bar:
            self._bar.note(rank, reading)

    def take(self) -> plan.Task | None:
        """The next group, if one is left."""
        return self._todo.popleft() if self._todo and not self.discredited else None

    def keep(self, group: int, records: list[Record], examples: Examples) -> None:
        """Store the results of a step of the group that starts at this index."""
        self._folder.keep(group, records, examples)

    def hand_in(self, records: list[Record], examples: Examples) -> plan.Task | None:
        """Store a finished group, and take the next."""
        self._folder.add(records, examples)
        return self.take()

    def discredit(self, environment: Mapping[str, Any]) -> None:
        """Record a rank's failed audit."""
        self.discredited = True
        audit.record_failure(self._folder, environment)
