"""A whole evaluation, from a network and a data set to a complete run folder. It needs no Trainer."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset
from tqdm import tqdm

from certgap.certification import Certifier, Job
from certgap.errors import InputError
from certgap.evaluation import manifest as manifests
from certgap.evaluation.gallery import write_gallery
from certgap.evaluation.pipeline import Pipeline
from certgap.evaluation.randomness import borrowed_generators
from certgap.evaluation.records import Record
from certgap.evaluation.run_folder import FORMAT, MANIFEST, SUMMARY, RunFolder
from certgap.evaluation.selection import Selection
from certgap.evaluation.settings import Settings
from certgap.evaluation.signals import sigterm_exits
from certgap.evaluation.summary import summarise
from certgap.evaluation.team import Team

__all__ = ["Result", "Settings", "evaluate"]


@dataclass(frozen=True)
class Result:
    """A complete run: its folder, the content of `summary.json`, and the records by rising index."""

    path: Path
    summary: dict[str, Any]
    records: list[Record]


def evaluate(
    network: nn.Module,
    dataset: Dataset[Any],
    certifier: Certifier,
    settings: Settings | None = None,
    *,
    root: str | Path = "runs",
    collate: Callable[[Any], Any] | None = None,
    distributed: bool = False,
    progress_bar: bool = True,
    on_complete: Callable[[Path], object] | None = None,
) -> Result:
    """Certify, attack and judge, on the network's device. Only what the run folder lacks is done.

    The network and the global random state are left as they were.

    Args:
        network: Maps images in [0, 1] to logits.
        dataset: Items that start with an image and its label.
        certifier: For smoothing, with its `sigma` set.
        settings: The images, attacks and folder.
        root: Where the folder is made, if the settings name none.
        collate: Turns a list of items into a batch.
        distributed: Share the work among torch.distributed's processes, which must all make this call.
        progress_bar: Show the progress and the time left.
        on_complete: Called with the folder on rank 0, while the run still holds it.
    """
    settings, team = settings or Settings(), Team(distributed)
    device = next(chain(network.parameters(), network.buffers()), torch.empty(0)).device
    # Lightning runs test hooks in inference mode, in which attacks would get no gradients.
    with (
        sigterm_exits(),
        torch.inference_mode(False),
        torch.enable_grad(),
        borrowed_generators(device, int(settings.seed)),
    ):

        def set_up() -> _Run:
            selection = Selection.of(dataset, settings.images, settings.indices, collate)
            return _Run(network, selection, certifier, settings, device)

        try:
            run = team.together(set_up)
            described = team.gather(run.manifest["settings"])
        except (KeyboardInterrupt, SystemExit):
            print("Stopped before any work; run the same command again to resume.", file=sys.stderr)
            raise
        if unequal := [key for key, value in described[0].items() if any(other[key] != value for other in described)]:
            raise InputError(f"the processes disagree on {', '.join(unequal)}: all must load the same model and data")
        default = Path(root) / manifests.folder_name(described[0])
        folder = RunFolder(Path(settings.output_dir or default).expanduser())
        with team.occupying(folder):
            run.work(folder, team, progress_bar)
            summary = team.by_leader(lambda: run.finish(folder, on_complete))
        return Result(folder.path, summary, list(folder.read_records().values()))


class _Run:
    def __init__(
        self, network: nn.Module, selection: Selection, certifier: Certifier, settings: Settings, device: torch.device
    ) -> None:
        self.selection, self.attacks, self.linf = selection, settings.attacks_for(certifier), certifier.norm == math.inf
        sample = selection.sample().to(device)
        model = certifier.bind(network, Job(sample, len(selection.indices), settings.seed))
        self.pipeline = Pipeline(model, int(settings.judge_samples), int(settings.seed))
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT,
            "settings": {
                "certifier": manifests.describe(certifier),
                "attacks": {name: manifests.describe(attack) for name, attack in self.attacks.items()},
                "judge_samples": self.pipeline.judge_samples,
                "seed": self.pipeline.seed,
                "images": len(selection.indices),
                "images_sha256": selection.fingerprint(model.classes, sample.shape[1:]),
                "weights_sha256": manifests.hash_weights(network),
            },
            "probe": manifests.probe(network, sample),
            "classes": model.classes,
            "class_names": selection.class_names(),
            "ceiling": model.ceiling,
            "group_size": model.group_size,
            "environments": [{"device": device.type, **model.execution, "versions": manifests.versions()}],
        }

    def work(self, folder: RunFolder, team: Team, progress_bar: bool) -> None:
        """Do every group that lacks a certificate or an attack."""
        self.manifest, todo = team.by_leader(lambda: self._plan(folder))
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
                for number, (group, names) in enumerate(todo):
                    if team.claim(number):
                        self._do_group(folder, group, names, stored)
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

    def _do_group(self, folder: RunFolder, group: list[int], names: list[str], stored: Mapping[int, Record]) -> None:
        images, labels = self.selection.read(group)
        images = images.to(self.pipeline.model.device)
        records = [stored.get(index) for index in group]
        if not all(records):
            fresh = self.pipeline.certify(group, images, labels)
            records = [old or new for old, new in zip(records, fresh, strict=True)]
        attacks = {name: self.attacks[name] for name in names}
        folder.add(*self.pipeline.attack([record for record in records if record], images, attacks))

    def _plan(self, folder: RunFolder) -> tuple[dict[str, Any], list[tuple[list[int], list[str]]]]:
        """Check the folder against this run. Returns its manifest, and each unfinished group with its attacks."""
        manifest, stored = self.manifest, folder.read_records()
        if stored and (old := folder.read_json(MANIFEST)):
            started = {name for record in stored.values() for name in record.attacks}
            manifest = manifests.merge(old, manifest, started, str(folder.path))
        names, size, indices = list(manifest["settings"]["attacks"]), manifest["group_size"], self.selection.indices
        if len({name.casefold() for name in names}) < len(names):
            raise InputError("attack names must differ by more than letter case, since they name folders")
        if foreign := stored.keys() - set(indices):
            raise InputError(f"{folder.path} has a record of image {min(foreign)}, which is not part of its run")

        def has(index: int, name: str) -> bool:
            if index not in stored or not stored[index].correct:
                return index in stored
            attempt = stored[index].attacks.get(name)
            return attempt is not None and (attempt.example is None or folder.example(name, index) is not None)

        todo = []
        for group in (indices[start : start + size] for start in range(0, len(indices), size)):
            lacking = [name for name in names if not all(has(index, name) for index in group)]
            if absent := [name for name in lacking if name not in self.attacks]:
                raise InputError(
                    f"{folder.path} holds an unfinished attack {absent[0]!r}: include it, or use another output_dir"
                )
            if lacking or not all(index in stored for index in group):
                todo.append((group, lacking))
        if todo:
            folder.mark_incomplete()
        folder.write_json(MANIFEST, manifest)
        return manifest, todo

    def finish(self, folder: RunFolder, on_complete: Callable[[Path], object] | None) -> dict[str, Any]:
        """Sort the records, and write the summary, which marks the run as complete."""
        records, names = list(folder.read_records().values()), list(self.manifest["settings"]["attacks"])
        whole = all(record.attacks.keys() >= set(names) for record in records if record.correct)
        if not whole or [record.index for record in records] != self.selection.indices:
            raise InputError(f"records went missing from {folder.path} during the run; run the same command again")
        folder.write_records(records)
        write_gallery(folder, records, lambda indices: self.selection.read(indices)[0].numpy())
        summary = self.manifest | {"metrics": summarise(records, names, self.linf)}
        folder.write_json(SUMMARY, summary)
        if on_complete:
            with folder.writing():
                on_complete(folder.path)
        return summary
