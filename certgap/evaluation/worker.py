"""One rank's part in a run: doing groups until none is left. Only rank 0 touches the folder."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from certgap import progress
from certgap.errors import InputError
from certgap.evaluation.bar import TICK_SECONDS, Meter
from certgap.evaluation.dispatcher import Dispatcher
from certgap.evaluation.pipeline import Results
from certgap.evaluation.plan import CERTIFY, Task
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.setup import Setup
from certgap.execution.voting import FAILED_AUDIT
from certgap.runs import audit
from certgap.runs.folder import Examples, example_path
from certgap.runs.ranks import Ranks


class Worker:
    """Takes groups from rank 0, and has the results of each step stored before it starts the next."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        self._setup, self._pipeline, self._model, self._ranks = setup, setup.pipeline, setup.pipeline.model, ranks
        self._failure_recorded = False

    def work(self, folder: RecordFolder, progress_bar: bool) -> None:
        """Do every group that lacks a certificate or an attack. After a failed audit, do them all again."""
        manifest = self._setup.manifest
        for note in manifest["notes"] if self._ranks.rank == 0 else ():
            print(note, file=sys.stderr)
        discredited = True
        while discredited:
            if self._ranks.from_rank_zero(lambda: audit.failures(folder.read_manifest(), manifest)):
                self._failure_recorded = True
                self._model.distrust_screening()
                manifest["environments"] = [self._setup.environment()]
            discredited = self._pass(folder, progress_bar)

    def _pass(self, folder: RecordFolder, progress_bar: bool) -> bool:
        """Returns whether an audit failed on any rank."""
        setup, ranks, meter = self._setup, self._ranks, Meter(self._setup.costs)
        dispatcher = None if ranks.rank else Dispatcher(folder, setup.manifest, setup.selection.indices)
        shown = ranks.gather(progress_bar)[0]  # a refused folder ends every rank here, without the advice to resume
        try:
            with (
                dispatcher.showing(setup.costs, ranks) if shown and dispatcher else nullcontext(),
                ranks.serving(dispatcher),
                self._telling(meter) if shown else nullcontext(),
            ):
                self._do_groups(meter)
        except BaseException as error:
            advice = f"Finished work is kept in {folder.path}; run the same command again to resume."
            if isinstance(error, InputError):
                raise InputError(f"{error}. {advice}") from error
            if ranks.rank == 0:
                print(f"Stopped. {advice}", file=sys.stderr)
            raise
        return ranks.from_rank_zero(lambda: bool(dispatcher and dispatcher.discredited))

    def _do_groups(self, meter: Meter) -> None:
        # A step can take minutes, and be killed before its end, so a failed audit is reported as it happens.
        with self._ranks.in_background(self._report_audit), self._model.running():
            self._report_audit()
            task = self._ranks.call(Dispatcher.take)
            while task:
                try:
                    results = self._do_group(task, meter)
                finally:
                    self._report_audit()
                task = self._ranks.call(Dispatcher.hand_in, *results)

    def _do_group(self, task: Task, meter: Meter) -> Results:
        """The group's records, and the examples of its last step."""
        images, labels = self._setup.selection.read(task.indices)
        images, stored = images.to(self._model.device), dict(task.records)
        examples: Examples = {}
        if CERTIFY in task.lacking:
            meter.begin(CERTIFY, len(task.lacking[CERTIFY]))
            records, examples = self._certify(task, images, labels)
        else:
            records = [stored[index] for index in task.indices]
        for name, attack in ((name, self._setup.attacks[name]) for name in task.lacking if name != CERTIFY):
            lacking, pieces = task.lacking[name], self._pipeline.pieces(records, images, name, attack)
            todo = [rows for rows in pieces if any(task.indices[row] in lacking for row in rows)]
            if not todo:
                meter.begin(name, len(lacking))
            for rows in todo:
                if new := {record.index: record for record in records if record is not stored.get(record.index)}:
                    self._report_audit()
                    self._ranks.call(Dispatcher.keep, task.indices[0], list(new.values()), examples)
                    stored |= new
                meter.begin(name, len(lacking) * len(rows) / sum(map(len, todo)))
                records, examples = self._pipeline.attack_piece(records, images, name, attack, rows, rows is pieces[0])
        return records, examples

    def _certify(self, task: Task, images: Tensor, labels: Tensor) -> Results:
        """Certify the whole group, for the same noise, and take the results that it lacks."""
        fresh, examples = self._pipeline.certify_with_examples(task.indices, images, labels)
        records, finder = [], self._pipeline.finder
        for record, plain in zip(fresh, self._setup.plain_predictions(images), strict=True):
            old = task.records.get(record.index)
            if old and record.index not in task.lacking[CERTIFY]:
                records.append(old)
                if finder:
                    examples.pop(example_path(finder, record.index), None)
            else:
                others = {name: found for name, found in old.attacks.items() if name != finder} if old else {}
                records.append(replace(record, attacks=record.attacks | others, plain_prediction=plain))
        return records, examples

    @contextmanager
    def _telling(self, meter: Meter) -> Iterator[None]:
        """Keep rank 0 informed of this rank's progress."""

        def tell() -> None:
            self._ranks.call(Dispatcher.note, self._ranks.rank, meter.read())

        with progress.listening(meter.report), self._ranks.in_background(tell, TICK_SECONDS):
            yield
        meter.end()
        tell()

    def _report_audit(self) -> None:
        if self._model.execution.get(FAILED_AUDIT) and not self._failure_recorded:
            self._ranks.call(Dispatcher.discredit, self._setup.environment())
            self._failure_recorded = True
