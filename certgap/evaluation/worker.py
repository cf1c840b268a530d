"""One rank's part in a run: describing it, doing groups until none is left, and finishing the folder."""

import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from certgap.certification import Certifier, Job
from certgap.errors import InputError
from certgap.evaluation import audit, plan, probes
from certgap.evaluation.gallery import write_gallery
from certgap.evaluation.identity import hash_code, hash_weights
from certgap.evaluation.libraries import versions
from certgap.evaluation.manifest import describe
from certgap.evaluation.pipeline import Pipeline
from certgap.evaluation.records import Record
from certgap.evaluation.run_folder import DISCREDITED, FORMAT, SUMMARY, RunFolder
from certgap.evaluation.selection import Selection
from certgap.evaluation.settings import Settings
from certgap.evaluation.summary import summarise
from certgap.evaluation.team import Team
from certgap.execution.modes import frozen_copy, true_float32


class Worker:
    """Making one checks the network, the images and the attacks, and writes nothing."""

    def __init__(
        self, network: nn.Module, selection: Selection, certifier: Certifier, settings: Settings, device: torch.device
    ) -> None:
        self.selection, self.attacks, self.linf = selection, settings.attacks_for(certifier), certifier.norm == math.inf
        sample = selection.sample().to(device)
        model = certifier.bind(network, Job(sample, len(selection.indices), settings.seed))
        with true_float32(device):
            logits = probes.logits(frozen := frozen_copy(network), sample)
            no_gradient = probes.why_no_gradient(frozen, sample) if self.attacks else None
        self.pipeline = Pipeline(model, int(settings.judge_samples), int(settings.seed), no_gradient)
        self._device, self._versions, self._failure_recorded = device, versions(), False
        #: What this call asks for. The folder's manifest may hold more attacks.
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT,
            "settings": {
                "certifier": describe(certifier),
                "attacks": {name: describe(attack) for name, attack in self.attacks.items()},
                "judge_samples": self.pipeline.judge_samples,
                "seed": self.pipeline.seed,
                "images": len(selection.indices),
                "images_sha256": selection.fingerprint(model.classes, sample.shape[1:]),
                "weights_sha256": hash_weights(network),
            },
            "code": {
                "network": hash_code(network),
                "certifier": hash_code(certifier, Pipeline),
                "attacks": {name: hash_code(attack) for name, attack in self.attacks.items()},
            },
            **logits,
            "classes": model.classes,
            "class_names": selection.class_names(),
            "ceiling": model.ceiling,
            "group_size": model.group_size,
            "environments": [self._environment()],
            "notes": list(selection.notes),
        }
        self.pipeline.check_attacks(self.attacks, sample[0])

    def work(self, folder: RunFolder, team: Team, progress_bar: bool) -> None:
        """Do every group that lacks a certificate or an attack. After a failed audit, do them all again."""
        model = self.pipeline.model
        for note in self.manifest["notes"] if team.rank == 0 else ():
            print(note, file=sys.stderr)
        while True:
            if team.by_leader(lambda: audit.failures(folder.read_manifest(), self.manifest)):
                self._failure_recorded = True
                model.distrust_screening()
                self.manifest["environments"] = [self._environment()]
            todo = team.by_leader(lambda: plan.prepare(folder, self.manifest, self.selection.indices))
            self._do(todo, folder, team, progress_bar)
            if not team.by_leader(lambda: _discredited(folder)):
                return

    def finish(self, folder: RunFolder, on_complete: Callable[[Path], object] | None) -> dict[str, Any]:
        """Sort the records, and write the summary, which marks the run as complete."""
        manifest, records = folder.read_manifest() or self.manifest, list(folder.read_records().values())
        names = list(manifest["settings"]["attacks"])
        whole = all(record.attacks.keys() >= set(names) for record in records if record.correct)
        if not whole or [record.index for record in records] != self.selection.indices:
            raise InputError(f"records went missing from {folder.path} during the run; run the same command again")
        folder.write_records(records)
        write_gallery(folder, records, lambda indices: self.selection.read(indices)[0].numpy())
        summary = manifest | {"metrics": summarise(records, names, self.linf)}
        folder.write_json(SUMMARY, summary)
        if on_complete:
            with folder.writing():
                on_complete(folder.path)
        return summary

    def _environment(self) -> dict[str, Any]:
        return {"device": self._device.type, **self.pipeline.model.execution, "versions": self._versions}

    def _record_audit(self, folder: RunFolder) -> None:
        if self.pipeline.model.execution.get(audit.FAILED) and not self._failure_recorded:
            audit.record_failure(folder, self._environment())
            self._failure_recorded = True

    def _do(self, todo: plan.Work, folder: RunFolder, team: Team, progress_bar: bool) -> None:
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
                            results = self._group(group, names, stored)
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

    def _group(
        self, group: list[int], names: list[str], stored: Mapping[int, Record]
    ) -> tuple[list[Record], dict[str, np.ndarray]]:
        images, labels = self.selection.read(group)
        images = images.to(self.pipeline.model.device)
        records = [stored.get(index) for index in group]
        if not all(records):
            fresh = self.pipeline.certify(group, images, labels)
            records = [old or new for old, new in zip(records, fresh, strict=True)]
        attacks = {name: self.attacks[name] for name in names}
        return self.pipeline.attack([record for record in records if record], images, attacks)


def _discredited(folder: RunFolder) -> bool:
    return bool((folder.read_manifest() or {}).get(DISCREDITED))
