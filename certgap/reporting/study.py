"""Several runs as a study: merged where they are parts of one, averaged over seeds, and with envelopes over σ."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from certgap.errors import InputError
from certgap.evaluation import measures
from certgap.reporting import names
from certgap.reporting.facts import SEED, Facts, facts, grouped, layout, training_facts
from certgap.reporting.merging import merged
from certgap.reporting.runs import Run

#: The facts in which the rows of an envelope may differ: σ, and those that no certificate's meaning depends on.
FREE_IN_ENVELOPE = ("σ", "attacks", "_attacks", "radii", "_radii", "_code")
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Row:
    """One run, or runs on the same images that differ only by seed."""

    name: str
    runs: list[Run]
    facts: Facts

    @property
    def first(self) -> Run:
        return self.runs[0]

    def certified(self, at: float) -> np.ndarray:
        """Each run's certified accuracy; NaN at a radius that was not asked about, unless it is past the ceiling."""
        if not self._decided(at) and at <= self.first.manifest["ceiling"]:
            return np.full(len(self.runs), np.nan)
        return np.array([measures.certified_accuracy(r.columns.radius, r.columns.correct, at) for r in self.runs])

    def under_attack(self, at: float) -> np.ndarray:
        """Each run's accuracy under attack; NaN without attacks, or at a radius that was not asked about."""
        if not (self._decided(at) and self.first.attacks):
            return np.full(len(self.runs), np.nan)
        return np.array([measures.accuracy_under_attack(r.columns.least, r.columns.wrong, at) for r in self.runs])

    def _decided(self, at: float) -> bool:
        return not self.first.scale.asked or at in self.first.scale.asked


@dataclass(frozen=True)
class Envelope:
    """Rows that differ only by σ, of which each radius takes the best."""

    name: str
    rows: list[Row]

    def certified(self, at: float) -> float:
        """The largest of the rows' means; NaN if one is unknown."""
        return float(np.max([row.certified(at).mean() for row in self.rows]))


@dataclass(frozen=True)
class Study:
    """The runs once merged, the rows and envelopes that they form, and what a reader must know to compare them."""

    runs: list[Run]
    rows: list[Row]
    envelopes: list[Envelope]
    notices: list[str]

    @classmethod
    def of(cls, given: Sequence[Run]) -> "Study":
        if not given:
            raise InputError("a report needs at least one run folder or certification log")
        runs, notices = merged(names.distinctly_named(given))
        distinct = names.distinct([run.name for run in runs])
        runs = [run if name == run.name else replace(run, name=name) for run, name in zip(runs, distinct, strict=True)]
        known = {run.name: facts(run) | images for run, images in zip(runs, _images(runs), strict=True)}
        alike = grouped(runs, lambda run: frozenset(known[run.name].items()))
        groups = [part for group in alike for part in _split(group, _differ_by_seed, (layout, _model))]
        told = names.differences([known[group[0].name] for group in groups])
        if len(groups) == 1 < len(runs) and not told[0]:  # nothing differs but the seed
            told = [{key: value for key, value in known[runs[0].name].items() if key == "method"}]
        rows = [
            Row(name, group, known[group[0].name]) for name, group in zip(_names(told, groups), groups, strict=True)
        ]
        return cls(runs, rows, _envelopes(rows, told), notices + _comparison_notices(rows))

    def by_norm(self) -> dict[str, "Study"]:
        """Radii in two norms share no table or axis."""
        return {
            (norm := rows[0].first.norm): Study(
                [run for row in rows for run in row.runs],
                rows,
                [envelope for envelope in self.envelopes if envelope.rows[0].first.norm == norm],
                [],
            )
            for rows in grouped(self.rows, lambda row: row.first.norm)
        }


def _images(runs: list[Run]) -> list[Facts]:
    """Facts that are equal for runs on the same images.

    A log or a merged run has no hash of its pixels, and takes that of the others with its indices and labels.
    """
    found = {}
    for number, alike in enumerate(grouped(runs, lambda run: tuple((r.index, r.label) for r in run.records))):
        hashes = {run.settings["images_sha256"] for run in alike if run.manifest and not run.parts}
        for run in alike:
            pixels = min(hashes) if len(hashes) == 1 else run.settings.get("images_sha256", "") * bool(hashes)
            found[run.name] = {"images": f"{len(run.records):,}", "_images": f"{number} {pixels}"}
    return [found[run.name] for run in runs]


def _split(
    items: list[_Item], fit: Callable[[list[_Item]], bool], keys: Sequence[Callable[[_Item], Hashable]]
) -> list[list[_Item]]:
    """The items together if they fit, or else split by one key after another, and at last one by one."""
    if len(items) == 1 or fit(items):
        return [items]
    if not keys:
        return [[item] for item in items]
    return [part for group in grouped(items, keys[0]) for part in _split(group, fit, keys[1:])]


def _model(run: Run) -> Hashable:
    return run.settings.get("weights_sha256") or run.columns.radius.tobytes()


def _unique(values: Sequence[Hashable]) -> bool:
    return len(set(values)) == len(values)


def _differ_by_seed(runs: list[Run]) -> bool:
    """Of runs with the same facts: one model under different noise, or models from different training seeds."""
    models, own = [_model(run) for run in runs], bool(runs[0].manifest)
    if len(set(models)) == 1:
        return own and _unique([run.settings["seed"] for run in runs])
    recorded = [run.tested.get("training_seed") for run in runs]
    if not _unique(models) or not _unique([seed for seed in recorded if seed is not None]):
        return False
    if own and runs[0].label:
        return True
    # A run does not record its optimiser or epochs, so paths that differ by more than a seed are believed.
    in_paths = [tuple(re.findall(SEED, str(run.path.resolve()))) for run in runs]
    if all(in_paths):
        return len(set(map(layout, runs))) == 1 and (None not in recorded or _unique(in_paths))
    return None not in recorded


def _names(told: list[Facts], groups: list[list[Run]]) -> list[str]:
    """What differs, and the runs' own names where that is not enough."""
    spelt = list(map(names.spelt, told))
    uses = Counter(spelt)
    return names.distinct(
        [
            name if name and uses[name] == 1 else ", ".join(filter(None, [name, names.shared_name(group)]))
            for name, group in zip(spelt, groups, strict=True)
        ]
    )


def _envelopes(rows: list[Row], told: list[Facts]) -> list[Envelope]:
    def fixed(row: Row) -> Hashable:
        free = (*FREE_IN_ENVELOPE, *training_facts(row.first))  # published recipes change their settings with σ
        # Where the method is not recorded, only the paths or a name can tell that it is the same.
        path = None if {"method", "name"} & row.facts.keys() else layout(row.first)
        return path, frozenset(item for item in row.facts.items() if item[0] not in free)

    def fit(family: list[Row]) -> bool:
        return _unique([row.facts["σ"] for row in family])

    alike = grouped((row for row in rows if "σ" in row.facts), fixed)
    keys = (lambda row: layout(row.first),)
    families = [part for group in alike for part in _split(group, fit, keys) if len(part) > 1]
    said, titles = {row.name: facts for row, facts in zip(rows, told, strict=True)}, []
    for family in families:
        shared = {k: v for k, v in said[family[0].name].items() if all(said[r.name].get(k) == v for r in family)}
        own = names.spelt(shared) or (" + ".join(row.name for row in family) if len(rows) > len(family) else "")
        sigmas = ", ".join(sorted((row.facts["σ"] for row in family), key=float))
        titles.append(f"{own}{': ' * bool(own)}envelope over σ = {sigmas}")
    return list(map(Envelope, names.distinct(titles), families))


def _comparison_notices(rows: list[Row]) -> list[str]:
    """The ways in which the rows' numbers are not comparable."""
    own = [row for row in rows if row.first.manifest]

    def method(row: Row) -> str:
        """The certifier, but for the model's σ, and the norm, which has its own notice."""
        shown = {key: row.facts[key] for key in row.first.certifier if key in row.facts and key != "norm"}
        return names.spelt({"certifier": row.facts["certifier"]} | shown)

    notices = []
    for what, key, value, among in (
        (
            "are on different images",
            lambda row: row.facts["_images"],
            lambda row: f"{row.facts['images']} images",
            rows,
        ),
        ("use different bounds or settings of them", method, method, own),
    ):
        if len(groups := grouped(among, key)) > 1:
            listed = " ".join(f"{value(group[0])}: {'; '.join(row.name for row in group)}." for group in groups)
            notices.append(f"The runs {what}. {listed}")
    if len({row.first.norm for row in rows}) > 1:
        notices.append("The runs use different norms, so each norm has its own tables and figure.")
    if own and len(own) < len(rows):
        notices.append("A log does not record its bound or draws. Most use the cohen bound, n = 100,000, α = 0.001.")
    return notices
