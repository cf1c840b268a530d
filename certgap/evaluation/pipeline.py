"""The work on one group of images: certify, attack, judge."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from certgap.attacks import Attack
from certgap.certification.base import ABSTAIN
from certgap.errors import MAX_STEP_LOGITS
from certgap.evaluation.attempt import Attempts
from certgap.evaluation.records import Record
from certgap.execution.noise import derive_seed
from certgap.runs.folder import example_path

#: The most values of the images that are attacked at once. CAA keeps a point for each of its steps.
ATTACKED_VALUES = 1 << 21


@dataclass(frozen=True)
class Pipeline(Attempts):
    """Each step draws from a seed of its own, made from the run's, the group's first index and the step's purpose.

    So no result depends on the other groups, the other attacks or the process that ran it.
    """

    def certify(self, indices: list[int], images: Tensor, labels: Tensor) -> list[Record]:
        """Records without attacks."""
        started = time.perf_counter()
        found = self.model.certify(images, derive_seed(self.seed, indices[0], "certify"))
        seconds = (time.perf_counter() - started) / len(indices)
        predictions = [None if value == ABSTAIN else value for value in found.prediction.tolist()]
        votes = [None] * len(indices) if found.votes is None else found.votes.tolist()
        draws = [None] * len(indices) if found.draws is None else found.draws.tolist()
        columns = (indices, labels.tolist(), predictions, found.radius.tolist(), found.at_ceiling.tolist(), votes)
        records = [Record(*values) for values in zip(*columns, strict=True)]
        return [replace(record, seconds=seconds, draws=count) for record, count in zip(records, draws, strict=True)]

    def attack(
        self, records: list[Record], images: Tensor, attacks: Mapping[str, Attack]
    ) -> tuple[list[Record], dict[str, np.ndarray]]:
        """The records with these attacks added, and the examples by the paths that the records give them."""
        records = list(records)
        examples: dict[str, np.ndarray] = {}
        for name, attack in attacks.items():
            # A group that is done again takes the same images as before, and so gets the same noise.
            rows = [row for row, r in enumerate(records) if name in r.attacks or r.lacks(name, self.radii)]
            size = max(min(MAX_STEP_LOGITS // self.logits_a_step(attack), ATTACKED_VALUES // images[0].numel()), 1)
            for start in range(0, len(rows), size):
                part = rows[start : start + size]
                seed = derive_seed(self.seed, records[part[0] if start else 0].index, "attack", name)
                verdicts, points = self.run(name, attack, [records[row] for row in part], images[part], seed)
                for row, verdict, point in zip(part, verdicts, points.cpu().numpy(), strict=True):
                    path = None if verdict.status == "failed" else example_path(name, records[row].index)
                    examples |= {path: point} if path else {}
                    done = records[row].attacks | {name: replace(verdict, example=path)}
                    records[row] = replace(records[row], attacks=done)
        return records, examples
