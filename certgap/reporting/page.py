"""The report: one HTML file that needs no network and no script."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from certgap.errors import InputError
from certgap.reporting import provenance, sections
from certgap.reporting.fragile import fragile_images, fragile_note
from certgap.reporting.runs import Run
from certgap.reporting.study import Study
from certgap.reporting.tables import Table
from certgap.runs.folder import local_path, write_whole

#: A study of more runs leaves each one's own figures to its own report and to the export.
ILLUSTRATED_RUNS = 3
#: The widths, in digits, below which a table's rows become cards, so that no column is ever cut off.
WIDTHS = range(30, 165, 5)
#: A first column wraps down to so many digits, and a cell's padding takes so many.
NAME_WIDTH, PADDING = 14, 1.6


def write_report(runs: Sequence[Run], output: str | Path) -> Path:
    """Write one page about a run, or about a study of several. Returns its path."""
    output, study = local_path("the report's file", output), Study.of(runs)
    if output.suffix.lower() not in (".html", ".htm"):  # which also keeps a slip from overwriting a log or records
        raise InputError(f"the report is an HTML file, so its name must end in .html, unlike {output}")
    templates = Environment(loader=PackageLoader("certgap.reporting", "."), autoescape=True, undefined=StrictUndefined)
    templates.filters["data_uri"] = lambda content, kind: (
        f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    )
    templates.filters["width"] = _width
    compared = sections.comparison(study).values() if len(study.runs) > 1 else ()
    page = templates.get_template("report.html.jinja").render(
        study=study,
        comparison=[*(section for part in compared for section in part), sections.overview(study)] if compared else [],
        parts=list(map(_part, study.runs)),
        illustrated=len(study.runs) <= ILLUSTRATED_RUNS,
        widths=WIDTHS,
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, page.encode(errors="replace"))
    return output


def _part(run: Run) -> dict[str, Any]:
    fragile = fragile_images(run)
    return {
        "run": run,
        "answer": sections.answer(run),
        "tested": provenance.tested(run),
        "fragile": fragile,
        "fragile_note": fragile_note(run, fragile),
        "details": sections.details(run),
        "settings": provenance.settings(run),
    }


def _width(table: Table) -> int:
    """The first of `WIDTHS` that holds the table, whose header wraps between words."""
    needed = min(NAME_WIDTH, max(len(row[0]) for row in (*table.rows, ["radius"]))) + PADDING
    for header, *cells in list(zip(table.header, *table.rows, strict=True))[1:]:
        lines = [line.partition(" ")[0] if line[:1] == "[" else line for cell in cells for line in cell.split("\n")]
        needed += max(1.15 * max(map(len, header.split()), default=0), *map(len, lines), 0) + PADDING
    return next((width for width in WIDTHS if width >= needed), WIDTHS[-1])
