"""The parts of a report. The page shows each, and the export writes each one's tables and figures.

To add one about a run, write a function from the run to a `Section`, or to None where there is nothing to show, and
list it in `AFTER_GALLERY`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from certgap.reporting import access, figures, sentences, study_tables, tables
from certgap.reporting.canvas import Plot
from certgap.reporting.runs import Run
from certgap.reporting.study import Row, Study
from certgap.reporting.study_figure import study_plots
from certgap.reporting.tables import Table


@dataclass(frozen=True)
class Section:
    """A heading, paragraphs, tables and figures, in that order."""

    key: str
    title: str
    text: Sequence[str] = ()
    tables: Sequence[Table] = ()
    #: Draws the figures as `svg` or `pdf`, which is slow, and so is done only where they are shown.
    plots: Callable[[str], list[Plot]] = lambda kind: []


def answer(run: Run) -> Section:
    """What a run's page opens with."""
    table = tables.answer_table(run)
    table = replace(table, note=" ".join([table.note, *sentences.limits(run)]))
    text = [sentences.radius_meaning(run.norm)]
    return Section("answer", sentences.headline(run), text, [table], partial(figures.answer_plots, run))


def _certificates(run: Run) -> Section:
    found = [tables.certification_table([run]), tables.accuracy_table(run)]
    return Section("certificates", "Certificates", [run.guarantee], found)


def _votes(rows: Sequence[Row]) -> Section | None:
    curves = {row.name: (n, row.runs) for n, row in enumerate(rows) if row.first.vote_shares is not None}
    found, plots = study_tables.vote_share_tables(rows), partial(figures.vote_share_plots, curves)
    return Section("votes", "The label's share of the votes", (), found, plots) if curves else None


def _attacks(run: Run) -> Section | None:
    if not run.attacks:
        return None
    found = [tables.attack_table(run)]
    if not run.scale.asked:
        found += [tables.interval_table(run), *([tables.ratio_table(run)] if len(run.attacks) > 1 else [])]
    return Section("attacks", "Attacks", sentences.attacks(run), found, partial(figures.attack_plots, run))


def _access(run: Run) -> Section | None:
    if not access.restricted(run):
        return None
    found, plots = [access.access_table(run)], partial(access.access_plots, run)
    return Section("access", "What the service gives away", access.verdicts(run), found, plots)


#: What follows the answer, what was tested and the most fragile images.
AFTER_GALLERY: list[Callable[[Run], Section | None]] = [
    _access,
    _attacks,
    _certificates,
    lambda run: _votes([Row(run.name, [run], {})]),
]


def details(run: Run) -> list[Section]:
    """The sections that a run has numbers for."""
    return [section for make in AFTER_GALLERY if (section := make(run))]


def comparison(study: Study) -> dict[str, list[Section]]:
    """The sections of a study, for each of its norms."""
    found = {}
    for norm, part in study.by_norm().items():
        main = [study_tables.certified_table(part)]
        sections = [
            Section("study", f"By {norm} radius", [sentences.radius_meaning(norm)], main, partial(study_plots, part)),
            Section("attacked", "", (), study_tables.attacked_tables(part)),
            _votes(part.rows),
        ]
        found[norm] = [section for section in sections if section and section.tables]
    return found


def overview(study: Study) -> Section:
    """The runs of a study, one by one."""
    found = [tables.certification_table(study.runs), *study_tables.members_tables(study)]
    return Section("overview", "Each run", (), found)
