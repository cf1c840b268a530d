"""One rank's part in a run: doing groups until none is left. Only rank 0 touches the folder."""

import sys
from contextlib import nullcontext

import torch
from torch import nn

from certgap.certification import Certifier
from certgap.errors import InputError
from certgap.evaluation.dispatcher import Dispatcher
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.selection import Selection
from certgap.evaluation.settings import Settings
from certgap.evaluation.setup import Setup
from certgap.execution.voting import FAILED_AUDIT
from certgap.runs import audit
from certgap.runs.ranks import Ranks


class Worker:
    """Making one checks the network, the images and the attacks, and writes nothing."""

    def __init__(
        self, network: nn.Module, selection: Selection, certifier: Certifier, settings: Settings, device: torch.device
    ) -> None:
        self.setup = Setup(network, selection, certifier, settings, device)
        self.manifest, self._indices, self._model = self.setup.manifest, selection.indices, self.setup.pipeline.model
        self._failure_recorded = False

    def work(self, folder: RecordFolder, ranks: Ranks, progress_bar: bool) -> None:
        """Do every group that lacks a certificate or an attack. After a failed audit, do them all again."""
        for note in self.manifest["notes"] if ranks.rank == 0 else ():
            print(note, file=sys.stderr)
        discredited = True
        while discredited:
            if ranks.from_rank_zero(lambda: audit.failures(folder.read_manifest(), self.manifest)):
                self._failure_recorded = True
                self._model.distrust_screening()
                self.manifest["environments"] = [self.setup.environment()]
            discredited = self._pass(folder, ranks, progress_bar)

    def _pass(self, folder: RecordFolder, ranks: Ranks, progress_bar: bool) -> bool:
        """Returns whether an audit failed on any rank."""
        dispatcher = None if ranks.rank else Dispatcher(folder, self.manifest, self._indices, progress_bar)
        ranks.gather(None)  # a refused folder ends every rank here, without the advice to resume
        try:
            with dispatcher.bar if dispatcher else nullcontext(), ranks.serving(dispatcher):
                self._do_groups(ranks)
        except BaseException as error:
            advice = f"Finished images are kept in {folder.path}; run the same command again to resume."
            if isinstance(error, InputError):
                raise InputError(f"{error}. {advice}") from error
            if ranks.rank == 0:
                print(f"Stopped. {advice}", file=sys.stderr)
            raise
        return ranks.from_rank_zero(lambda: bool(dispatcher and dispatcher.discredited))

    def _do_groups(self, ranks: Ranks) -> None:
        def report_audit() -> None:
            if self._model.execution.get(FAILED_AUDIT) and not self._failure_recorded:
                ranks.call(Dispatcher.discredit, self.setup.environment())
                self._failure_recorded = True

        # A group can take minutes, and be killed before its end, so a failed audit is reported as it happens.
        with ranks.in_background(report_audit), self._model.running():
            report_audit()
            task = ranks.call(Dispatcher.take)
            while task:
                try:
                    results = self.setup.do_group(*task)
                finally:
                    report_audit()
                task = ranks.call(Dispatcher.hand_in, *results)
