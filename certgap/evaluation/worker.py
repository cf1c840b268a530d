"""One rank's part in a run: describing it, doing groups until none is left, and finishing the folder."""

import sys

import torch
from torch import nn
from tqdm import tqdm

from certgap.certification import Certifier
from certgap.errors import InputError
from certgap.evaluation import plan
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.selection import Selection
from certgap.evaluation.settings import Settings
from certgap.evaluation.setup import Setup
from certgap.runs import audit
from certgap.runs.folder import DISCREDITED
from certgap.runs.ranks import Team


class Worker:
    """Making one checks the network, the images and the attacks, and writes nothing."""

    def __init__(
        self, network: nn.Module, selection: Selection, certifier: Certifier, settings: Settings, device: torch.device
    ) -> None:
        self.setup = setup = Setup(network, selection, certifier, settings, device)
        self.selection, self.attacks, self.pipeline, self.manifest = (
            selection,
            setup.attacks,
            setup.pipeline,
            setup.manifest,
        )
        self._failure_recorded = False

    def work(self, folder: RecordFolder, team: Team, progress_bar: bool) -> None:
        """Do every group that lacks a certificate or an attack. After a failed audit, do them all again."""
        model = self.pipeline.model
        for note in self.manifest["notes"] if team.rank == 0 else ():
            print(note, file=sys.stderr)
        while True:
            if team.by_leader(lambda: audit.failures(folder.read_manifest(), self.manifest)):
                self._failure_recorded = True
                model.distrust_screening()
                self.manifest["environments"] = [self.setup.environment()]
            todo = team.by_leader(lambda: plan.prepare(folder, self.manifest, self.selection.indices))
            self._do(todo, folder, team, progress_bar)
            if not team.by_leader(lambda: _discredited(folder)):
                return

    def _record_audit(self, folder: RecordFolder) -> None:
        if self.pipeline.model.execution.get(audit.FAILED) and not self._failure_recorded:
            audit.record_failure(folder, self.setup.environment())
            self._failure_recorded = True

    def _do(self, todo: plan.Work, folder: RecordFolder, team: Team, progress_bar: bool) -> None:
        stored, total = folder.read_records(), len(self.selection.indices)
        before, mine = total - sum(len(group) for group, _ in todo), 0
        if stored and team.rank == 0:
            left = (
                f"{total - before} of {total} images have work left" if todo else "it is complete, with nothing to do"
            )
            print(f"Resuming {folder.path}: {left}.", file=sys.stderr)
        shown = progress_bar and team.rank == 0 and bool(todo)
        bar = tqdm(desc="Certify and attack", total=total, initial=before, unit="image", smoothing=0, disable=not shown)

        def show() -> None:
            bar.update(before + mine + team.finished_by_others() - bar.n)

        try:
            with bar, team.working(show), self.pipeline.model.running():
                self._record_audit(folder)
                for number, (group, names) in enumerate(todo):
                    if team.claim(number):
                        if _discredited(folder):
                            break
                        with audit.watching(lambda: self._record_audit(folder)):
                            results = self.setup.do_group(group, names, stored)
                        folder.add(*results)
                        with folder.writing():
                            team.report(mine := mine + len(group))
                        show()
        except BaseException as error:
            advice = f"Finished images are kept in {folder.path}; run the same command again to resume."
            if isinstance(error, InputError):
                raise InputError(f"{error}. {advice}") from error
            if team.rank == 0:
                print(f"Stopped. {advice}", file=sys.stderr)
            raise


def _discredited(folder: RecordFolder) -> bool:
    return bool((folder.read_manifest() or {}).get(DISCREDITED))
