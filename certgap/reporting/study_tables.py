"""The tables of a study in one norm: its rows by radius."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from certgap.evaluation.radii import Scale
from certgap.reporting.formats import MISSING, Format, lower_bound, percent, radius_name, show
from certgap.reporting.study import Row, Study
from certgap.reporting.tables import CERTIFICATES, VOTE_SHARES, Table, vote_share_table


def study_radii(study: Study) -> dict[str, float]:
    """By their names: the asked radii, each model's ε, and the usual ones as far as any certificate reaches."""
    radii = {at for run in study.runs for at in run.scale.asked}
    if searched := [run for run in study.runs if not run.scale.asked]:
        reaches = [run.columns.reaches[0] for run in searched]
        usual = Scale(searched[0].norm).radii(min(reaches), max(reaches)).values()
        radii |= {at for at in usual if at <= max(reaches)} | {run.scale.epsilon or 0.0 for run in searched}
    return {radius_name(at, name): at for name, at in Scale(asked=tuple(sorted(radii))).radii().items()}


def spread(values: np.ndarray) -> float:
    """The sample standard deviation, or NaN of one value."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else np.nan


def _cell(values: Sequence[float | None] | np.ndarray, form: Format = percent) -> str:
    """The mean, and the spread to as many places."""
    known = np.array(values, float)
    mean, deviation = show(known.mean(), form), spread(known)
    if np.isnan(deviation):
        return mean
    places = len(mean.rstrip("%").partition(".")[2])
    return f"{mean}\n± {deviation * (100 if form is percent else 1):.{places}f}"


def _note(study: Study, what: str) -> str:
    note = f"{what} at each {study.runs[0].norm} radius."
    if any(len(row.runs) > 1 for row in study.rows):
        note += " For runs that differ only by seed: their mean ± their sample standard deviation."
    return note


def certified_table(study: Study) -> Table:
    """The table for a paper."""
    radii, searched = study_radii(study), any(not run.scale.asked for run in study.runs)
    leading: dict[str, tuple[Callable[[Row], str], str]] = {
        "seeds": (lambda row: str(len(row.runs)), "the runs that the row stands for, all on the same images"),
        "images": (lambda row: str(len(row.first.records)), CERTIFICATES["images"].definition),
    }
    if searched:
        leading["ACR"] = (
            lambda row: _cell([run.metrics["acr"] for run in row.runs], lower_bound),
            CERTIFICATES["acr"].definition,
        )
    if any(run.scale.asked for run in study.runs):
        leading["accuracy"] = (
            lambda row: _cell([run.metrics["accuracy"] for run in row.runs]),
            CERTIFICATES["accuracy"].definition,
        )
    if all(len(row.runs) == 1 for row in study.rows):
        del leading["seeds"]
    rows = [
        [row.name, *(cell(row) for cell, _ in leading.values()), *(_cell(row.certified(at)) for at in radii.values())]
        for row in study.rows
    ]
    definitions = {header: definition for header, (_, definition) in leading.items()}
    if any(MISSING in row for row in rows):
        definitions[MISSING] = "not known, since the run decided only the radii that it was asked about"
    for envelope in study.envelopes:
        best = (show(envelope.certified(at), percent) for at in radii.values())
        rows.append([envelope.name, *[""] * len(leading), *best])
        definitions["envelope"] = (
            "the best of one method's rows over σ, whatever settings change with it, chosen at each radius on these "
            "same images: no one model need reach all of it"
        )
    note = _note(study, "The share of images that are certified with their label")
    return Table("study", "Certified accuracy", ["run", *leading, *radii], rows, note, definitions)


def attacked_tables(study: Study) -> list[Table]:
    """The upper bounds, of the rows that have attacks."""
    radii = study_radii(study)
    rows = [[r.name, *(_cell(r.under_attack(at)) for at in radii.values())] for r in study.rows if r.first.attacks]
    note = _note(study, "The share of images that are not broken, which bounds the robust accuracy from above,")
    return [Table("study-under-attack", "Accuracy under attack", ["run", *radii], rows, note)] if rows else []


def vote_share_tables(rows: Sequence[Row]) -> list[Table]:
    """Of the rows whose vote shares are known."""
    cells = {
        row.name: [_cell([run.vote_share_at_least(at) for run in row.runs]) for at in VOTE_SHARES]
        for row in rows
        if row.first.vote_shares is not None
    }
    return [vote_share_table(cells)] if cells else []


def members_tables(study: Study) -> list[Table]:
    """Which runs each row stands for, where its name does not tell."""
    rows = []
    for row in study.rows:
        for run in row.runs if [row.name] != [run.name for run in row.runs] else ():
            seeds = (run.tested.get("training_seed"), run.settings.get("seed"))
            rows.append([run.name, row.name, *(MISSING if seed is None else str(seed) for seed in seeds)])
    definitions = {
        "row": "the row that it counts in",
        "training seed": "the seed with which the model's training started",
        "seed": "that of the test",
    }
    note = (
        "A run records its method and its settings, but not its optimiser or epochs. To keep apart "
        "runs that differ in those, give each kind a --name."
    )
    return [Table("study-runs", "The runs of each row", ["run", *definitions], rows, note, definitions)] if rows else []


def values(study: Study) -> list[dict[str, Any]]:
    """The study with every digit: one entry for each row or envelope, and radius."""
    found = []
    for norm, part in study.by_norm().items():
        for at in study_radii(part).values():
            for row in part.rows:
                entry = {"name": row.name, "envelope": False, "norm": norm, "radius": at}
                entry |= {"seeds": len(row.runs), "images": len(row.first.records)}
                for key, shares in (("certified", row.certified(at)), ("under_attack", row.under_attack(at))):
                    entry |= {key: shares.mean(), f"{key}_std": spread(shares)}
                found.append(entry)
            found += [
                {"name": one.name, "envelope": True, "norm": norm, "radius": at, "certified": one.certified(at)}
                for one in part.envelopes
            ]
    return found
