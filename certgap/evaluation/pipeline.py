"""The steps of the work on one group of images: certify, attack, judge."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks import Attack, Proposals
from certgap.certification import NOTHING
from certgap.certification.base import ABSTAIN
from certgap.errors import MAX_STEP_LOGITS, InputError
from certgap.evaluation.attempt import Attempts
from certgap.evaluation.cost import piece_size, steps_of
from certgap.evaluation.records import AttackRecord, Record
from certgap.execution.noise import derive_seed
from certgap.runs.folder import Examples, example_path

#: The most values of the images that are attacked at once. CAA keeps a point for each of its steps.
ATTACKED_VALUES = 1 << 21
#: A pass with a gradient costs about so many without one.
GRADIENT_PASSES = 3
#: Records, and their new examples.
Results = tuple[list[Record], Examples]


@dataclass(frozen=True)
class Pipeline(Attempts):
    """Each step draws from a seed of its own, made from the run's, its first image's index and its purpose.

    So no result depends on the other groups, the other attacks or the process that ran it.
    """

    #: The name under which the certifier's own counterexamples are recorded, if it has any.
    finder: str | None = field(default=None, kw_only=True)
    #: The cost of one pass through the network.
    multiply_adds: int = field(default=1, kw_only=True)

    def certify(self, indices: list[int], images: Tensor, labels: Tensor) -> list[Record]:
        """The records of `certify_with_examples`."""
        return self.certify_with_examples(indices, images, labels)[0]

    def certify_with_examples(self, indices: list[int], images: Tensor, labels: Tensor) -> Results:
        """Records without attacks, but with the judge's verdicts on the certifier's own counterexamples."""
        started = time.perf_counter()
        found = self.model.certify(images, derive_seed(self.seed, indices[0], "certify"))
        seconds = (time.perf_counter() - started) / len(indices)
        predictions = [None if value == ABSTAIN else value for value in found.prediction.tolist()]
        votes = [None] * len(indices) if found.votes is None else found.votes.tolist()
        draws = [None] * len(indices) if found.draws is None else found.draws.tolist()
        columns = (indices, labels.tolist(), predictions, found.radius.tolist(), found.at_ceiling.tolist(), votes)
        records = [Record(*values) for values in zip(*columns, strict=True)]
        records = [replace(record, seconds=seconds, draws=count) for record, count in zip(records, draws, strict=True)]
        if self.finder is None:
            return records, {}
        points, classes = found.counterexamples or (images, torch.full_like(labels, NOTHING))
        return self._judge_counterexamples(self.finder, records, images, labels, points, classes)

    def _judge_counterexamples(
        self, name: str, records: list[Record], images: Tensor, labels: Tensor, points: Tensor, classes: Tensor
    ) -> Results:
        if points.shape != images.shape or classes.shape != labels.shape or classes.is_floating_point():
            raise InputError(f"{name} must give one point, shaped like its image, and one class for each image")
        # A claim about an image whose radii are all proved is judged too: if it holds, it is an alarm.
        claims = zip(records, classes.tolist(), strict=True)
        rows = [row for row, (r, claim) in enumerate(claims) if r.lacks(name, self.radii if claim == NOTHING else ())]
        if not rows:
            return records, {}
        images, labels, classes = images[rows], labels.to(images.device)[rows], classes[rows].to(images.device).long()
        seed = derive_seed(self.seed, records[0].index, "counterexamples")
        verdicts, points = self._judge(name, Proposals(points[rows], classes), images, labels, seed)
        return _with_verdicts(records, rows, name, verdicts, points)

    def attack(self, records: list[Record], images: Tensor, attacks: Mapping[str, Attack]) -> Results:
        """The records after every piece of these attacks."""
        examples: Examples = {}
        for name, attack in attacks.items():
            for number, rows in enumerate(self.pieces(records, images, name, attack)):
                records, new = self.attack_piece(records, images, name, attack, rows, first=not number)
                examples |= new
        return records, examples

    def pieces(self, records: list[Record], images: Tensor, name: str, attack: Attack) -> list[list[int]]:
        """The rows that an attack takes, in about equal pieces that fit the memory and do not take long.

        Rows that it has taken already count too, so a piece that is done again has the same images and noise.
        """
        rows = [row for row, r in enumerate(records) if name in r.attacks or r.lacks(name, self.radii)]
        steps, each_step, judged = self._passes(attack)
        brief = piece_size(steps, each_step * self.multiply_adds, judged * self.multiply_adds, images.device)
        most = min(brief, MAX_STEP_LOGITS // self.logits_a_step(attack), ATTACKED_VALUES // images[0].numel())
        count = math.ceil(len(rows) / max(most, 1))
        return [rows[len(rows) * n // count : len(rows) * (n + 1) // count] for n in range(count)]

    def attack_piece(
        self, records: list[Record], images: Tensor, name: str, attack: Attack, rows: list[int], first: bool
    ) -> Results:
        """The group's records after one of an attack's `pieces`."""
        seed = derive_seed(self.seed, records[0 if first else rows[0]].index, "attack", name)
        with progress.part(0, 1 - self._passes(attack)[2] / self.passes(attack)):  # the rest is the judge's
            verdicts, points = self.run(name, attack, [records[row] for row in rows], images[rows], seed)
        return _with_verdicts(records, rows, name, verdicts, points)

    def passes(self, attack: Attack) -> int:
        """About what an attack on one image and its verdict cost, in forward passes."""
        steps, each_step, judged = self._passes(attack)
        return GRADIENT_PASSES * steps * each_step + judged

    def _passes(self, attack: Attack) -> tuple[int, int, int]:
        """An attack's steps, the passes of each, and those of the judge."""
        logits = self.logits_a_step(attack), self.model.logits_a_look(self.judge_samples)
        each_step, judged = (max(count // self.model.classes, 1) for count in logits)
        return steps_of(attack), each_step, judged


def _with_verdicts(
    records: list[Record], rows: list[int], name: str, verdicts: list[AttackRecord], points: Tensor
) -> Results:
    records, examples = list(records), {}
    for row, verdict, point in zip(rows, verdicts, points.cpu().numpy(), strict=True):
        path = None if verdict.status == "failed" else example_path(name, records[row].index)
        if path:
            examples[path] = point
        records[row] = replace(records[row], attacks=records[row].attacks | {name: replace(verdict, example=path)})
    return records, examples
