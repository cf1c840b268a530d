"""A run folder or a published log, ready to be shown."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from certgap.errors import InputError
from certgap.evaluation.gallery import Exhibit, read_gallery
from certgap.evaluation.radii import Scale
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import Record
from certgap.evaluation.summary import Columns, alerts, summarise
from certgap.reporting.certification_log import read_log
from certgap.runs.folder import DISCREDITED, GALLERY, MANIFEST, RECORDS, SUMMARY


@dataclass(frozen=True)
class Run:
    """Records, and the manifest that they were made under. A published log has none."""

    name: str
    path: Path
    records: list[Record]
    manifest: dict[str, Any] = field(default_factory=dict)
    complete: bool = True
    gallery: list[Exhibit] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest.get("settings", {})

    @property
    def certifier(self) -> dict[str, Any]:
        return self.settings.get("certifier", {})

    @property
    def attacks(self) -> list[str]:
        return list(self.settings.get("attacks", ()))

    @property
    def stated(self) -> dict[str, Any]:
        """The guarantee as the certifier stated it."""
        return self.manifest.get("guarantee", {})

    @property
    def scale(self) -> Scale:
        return Scale.of(self.manifest) if self.manifest else Scale()

    @property
    def norm(self) -> str:
        return self.scale.norm

    @cached_property
    def columns(self) -> Columns:
        return Columns.of(self.records, self.attacks)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """As in `summary.json`, by the same code. A log does not say which radii were at the ceiling."""
        return summarise(self.records, self.attacks, self.scale) | ({} if self.manifest else {"at_ceiling": None})

    @property
    def alerts(self) -> list[str]:
        """What a reader must see before any number."""
        found = alerts(self.metrics, self.manifest.get("classes"), self.stated.get("error"))
        if (names := self.manifest.get("class_names")) and len(names) < self.manifest["classes"]:
            found.append(
                f"The data names {len(names)} classes, and the network has {self.manifest['classes']}: "
                "check that the labels count as the logits do."
            )
        found += self.manifest.get("notes", [])
        if not self.complete:
            done = f"{len(self.records):,} of {self.settings['images']:,} images are finished"
            left_out = "".join(
                f" The unfinished attack {name} is left out." for name in self.manifest["unfinished_attacks"]
            )
            found.insert(0, f"Incomplete run: {done}, and the numbers cover those.{left_out} Run it again to resume.")
        return found

    @property
    def guarantee(self) -> str:
        """What the numbers promise, in one sentence."""
        if not self.manifest:
            return "A published log does not record its σ, draws or confidence: its radii hold as its authors state."
        error = self.stated["error"]
        claim = (
            f"For each image, no change of the image within its {self.norm} radius alters {self.stated['subject']}'s "
            "prediction, and each confirmed example does alter it"
        )
        if error is None:
            return f"{claim}; the certifier does not state its chance of error."
        return (
            f"{claim}; each such statement is wrong with a probability of at most {error:g}." if error else f"{claim}."
        )

    def class_name(self, label: int | None) -> str:
        names = self.manifest.get("class_names") or []
        return names[label] if label is not None and label < len(names) else str(label)


def load_run(path: str | Path) -> Run:
    """Open a run folder, finished or not, or a certification log."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return Run(path.stem, path, read_log(path))
    folder = RecordFolder(path)
    if (manifest := folder.read_manifest()) is None:
        inside = "".join(f"; try {found.parent}" for found in sorted(path.glob(f"*/{MANIFEST}"))[:1])
        raise InputError(f"{path} is not a run folder: it has no {MANIFEST}{inside}")
    if manifest.get(DISCREDITED):
        raise InputError(f"a screening audit failed in {path}, which discredits its records: run the same test again")
    records, settings = list(folder.read_records().values()), manifest["settings"]
    if not records:
        raise InputError(f"{path} has no finished image in its {RECORDS} yet")
    # An attack that is being added covers only some images. Dropping the others would bias every number.
    asked = Scale.of(manifest).asked
    whole = {k: v for k, v in settings["attacks"].items() if not any(r.lacks(k, asked) for r in records)}
    manifest["unfinished_attacks"], settings["attacks"] = sorted(settings["attacks"].keys() - whole.keys()), whole
    complete = (path / SUMMARY).exists() and len(records) == settings["images"]
    complete = complete and not manifest["unfinished_attacks"]
    if (gallery := read_gallery(folder) if complete else []) is None:
        note = f"{path / GALLERY} is damaged, so the gallery is left out: run the same test again to rebuild it."
        manifest["notes"] = [*manifest.get("notes", []), note]
    return Run(path.resolve().name, path, records, manifest, complete, gallery or [])


def distinctly_named(runs: list[Run]) -> list[Run]:
    """The runs, with a number added to any name that an earlier one has."""
    named: dict[str, Run] = {}
    for run in runs:
        name, copy = run.name, 1
        while name.casefold() in named:
            name = f"{run.name} ({(copy := copy + 1)})"
        named[name.casefold()] = run if name == run.name else replace(run, name=name)
    return list(named.values())


def comparison_notices(runs: list[Run]) -> list[str]:
    """The ways in which the runs' numbers are not comparable."""
    own = [run for run in runs if run.manifest]

    def method(run: Run) -> str:
        """The certifier, but for the model's σ, the norm, which has its own notice, and what only changes speed."""
        shown = {k: v for k, v in run.certifier.items() if k not in ("class", "sigma", "norm", "precision")}
        return ", ".join([run.certifier["class"], *(f"{key} = {value}" for key, value in shown.items())])

    notices = []
    positions = {tuple((record.index, record.label) for record in run.records) for run in runs}
    if len(positions) > 1 or len({run.settings["images_sha256"] for run in own}) > 1:
        counts = "; ".join(f"{run.name}: {len(run.records):,}" for run in runs)
        notices.append(f"The runs are on different images ({counts}).")
    for what, value, among in (("norms", lambda run: run.norm, runs), ("bounds or draws", method, own)):
        if len(set(map(value, among))) > 1:
            notices.append(f"The runs use different {what} ({'; '.join(f'{r.name}: {value(r)}' for r in among)}).")
    if own and len(own) < len(runs):
        notices.append(
            "A published log does not record its bound or draws. Most use the cohen bound, n = 100,000, α = 0.001."
        )
    return notices
