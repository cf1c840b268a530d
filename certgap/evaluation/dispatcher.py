"""Rank 0's own part in a run: handing out the groups, and storing what comes back."""

import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from certgap.evaluation import plan
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import Record
from certgap.runs import audit

#: A group's image indices, the attacks to run on it, and the records that it already has.
Task = tuple[list[int], list[str], dict[int, Record]]


class Dispatcher:
    """One pass over the groups that a folder lacks. A rank asks when it is free, so a faster one gets more."""

    def __init__(self, folder: RecordFolder, manifest: dict[str, Any], indices: list[int], progress_bar: bool) -> None:
        self._folder, self._todo = folder, deque(plan.prepare(folder, manifest, indices))
        self._stored = folder.read_records()
        #: Whether an audit has failed in this pass, which then hands out no more.
        self.discredited = False
        total, left = len(indices), sum(len(group) for group, _ in self._todo)
        if self._stored:
            state = f"{left} of {total} images have work left" if left else "it is complete, with nothing to do"
            print(f"Resuming {folder.path}: {state}.", file=sys.stderr)
        hidden = not (progress_bar and left)
        self.bar = tqdm(
            desc="Certify and attack", total=total, initial=total - left, unit="image", smoothing=0, disable=hidden
        )

    def take(self) -> Task | None:
        """The next group, if one is left."""
        if self.discredited or not self._todo:
            return None
        group, names = self._todo.popleft()
        return group, names, {index: self._stored[index] for index in group if index in self._stored}

    def hand_in(self, records: list[Record], examples: Mapping[str, np.ndarray]) -> Task | None:
        """Store a finished group, and take the next."""
        self._folder.add(records, examples)
        self.bar.update(len(records))
        return self.take()

    def discredit(self, environment: Mapping[str, Any]) -> None:
        """Record a rank's failed audit."""
        self.discredited = True
        audit.record_failure(self._folder, environment)
