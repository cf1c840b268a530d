"""A run folder or a published log, ready to be shown."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from certgap.errors import InputError
from certgap.evaluation import measures
from certgap.evaluation.gallery import Exhibit, read_gallery
from certgap.evaluation.radii import Scale
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import Record
from certgap.evaluation.summary import Columns, alerts, summarise
from certgap.reporting.certification_log import USUAL_NORM, read_log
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
    #: The user's name for it, which several runs may share.
    label: str | None = None
    #: The runs that it was merged from, if any.
    parts: tuple["Run", ...] = ()
    log_norm: str = USUAL_NORM

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest.get("settings", {})

    @property
    def certifier(self) -> dict[str, Any]:
        return self.settings.get("certifier", {})

    @property
    def tested(self) -> dict[str, Any]:
        return self.manifest.get("tested", {})

    @property
    def attacks(self) -> list[str]:
        return list(self.settings.get("attacks", ()))

    @property
    def finder(self) -> str | None:
        """Which of `attacks` stands for the certifier's own counterexamples, if any does."""
        return self.manifest.get("finder")

    @property
    def stated(self) -> dict[str, Any]:
        """The guarantee as the certifier stated it."""
        return self.manifest.get("guarantee", {})

    @property
    def noisy(self) -> bool:
        return bool(self.stated.get("noisy"))

    @property
    def sigma(self) -> float | None:
        return self.certifier.get("sigma") if self.noisy else None

    @property
    def ceiling(self) -> float | None:
        """The largest radius that can be certified, where that limits the results."""
        return self.manifest.get("ceiling") if self.noisy or self.columns.at_ceiling.any() else None

    @property
    def scale(self) -> Scale:
        return Scale.of(self.manifest) if self.manifest else Scale(self.log_norm)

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

    @cached_property
    def vote_shares(self) -> np.ndarray | None:
        """The chosen class's share of each image's votes. With `radii` the votes stop early, which biases it."""
        counts = [record.votes[0] for record in self.records if record.votes]
        if self.scale.asked or not self.noisy or len(counts) < len(self.records) or "samples" not in self.certifier:
            return None
        return np.array(counts) / self.certifier["samples"]

    def vote_share_at_least(self, at: float) -> float:
        """NaN if the shares are not known."""
        shares = self.vote_shares
        return np.nan if shares is None else measures.vote_share_at_least(shares, self.columns.correct, at)

    def outcomes(self, at: float) -> tuple[int, int, int]:
        """The numbers of images that are proved safe, broken and unknown at a radius."""
        columns = self.columns
        return measures.outcomes(columns.radius, columns.correct, columns.least, columns.wrong, at)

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
            assumed = " It names no norm, and is read as L2." * (self.norm == USUAL_NORM)
            return f"A log does not record how it was certified: its radii hold as its authors state.{assumed}"
        error = self.stated["error"]
        claim = (
            f"For each image, no change of the image within its {self.norm} radius alters {self.stated['subject']}'s "
            "prediction"
        ) + ", and each confirmed example does alter it" * bool(self.attacks)
        if error is None:
            return f"{claim}; the certifier does not state its chance of error."
        return (
            f"{claim}; each such statement is wrong with a probability of at most {error:g}." if error else f"{claim}."
        )

    def class_name(self, label: int | None) -> str:
        names = self.manifest.get("class_names") or []
        return names[label] if label is not None and label < len(names) else str(label)


def load_run(path: str | Path, name: str | None = None) -> Run:
    """Open a run folder, finished or not, or a certification log. In a study, `name` stands for it."""
    path = Path(path).expanduser()
    if name is not None and not name.strip():
        raise InputError(f"the name for {path} is empty")
    if not path.is_dir():
        records, norm = read_log(path)
        # The end of `sigma_0.25` is no extension.
        return Run(re.sub(r"(?<=.)\.[A-Za-z]+$", "", path.name), path, records, label=name, log_norm=norm)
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
    if left_out := manifest["unfinished_attacks"]:
        records = [replace(r, attacks={k: v for k, v in r.attacks.items() if k not in left_out}) for r in records]
    complete = (path / SUMMARY).exists() and len(records) == settings["images"]
    complete = complete and not left_out
    if (gallery := read_gallery(folder) if complete else []) is None:
        note = f"{path / GALLERY} is damaged, so the gallery is left out: run the same test again to rebuild it."
        manifest["notes"] = [*manifest.get("notes", []), note]
    return Run(path.resolve().name, path, records, manifest, complete, gallery or [], name)
