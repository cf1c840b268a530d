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
WIDTHS = range(24, 164, 4)
#: A first column wraps down to so many digits, and a cell's padding takes so many.
NAME_WIDTH, PADDING = 14, 1.5
#: The widths of a bold letter and of a character of an interval, in digits of DejaVu Sans, a wide font.
BOLD, SMALL = 1.12, 0.68


def write_report(runs: Sequence[Run], output: str | Path) -> Path:
    """Write one page about a run, or about a study of several. Returns its path."""
    output, study = local_path("the report's file", output), Study.of(runs)
    if output.suffix.lower() not in (".html", ".htm"):  # which also keeps a slip from overwriting a log or records
        raise InputError(f"the report is an HTML file, so its name must end in .html, unlike {output}")
    templates = Environment(loader=PackageLoader("certgap.reporting", "."), autoescape=True, undefined=StrictUndefined)
    templates.filters["data_uri"] = lambda content, kind: (
        f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    )
    templates.filters |= {"width": _width, "name_width": _name_width, "column_widths": _column_widths}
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


def _column_widths(table: Table) -> list[float]:
    """In digits, of all columns but the first. A header is bold and wraps between words, and a detail is small."""
    widths = []
    for header, *cells in list(zip(table.header, *table.rows, strict=True))[1:]:
        lines = (len(line) * (SMALL if n else 1) for cell in cells for n, line in enumerate(cell.split("\n")))
        widths.append(max(0, *lines, *(BOLD * len(word) for word in header.split())) + PADDING)
    return widths


def _name_width(table: Table) -> float:
    return min(NAME_WIDTH, BOLD * max(len(row[0]) for row in (*table.rows, ["radius"])))


def _width(table: Table) -> int:
    """The first of `WIDTHS` that holds the table."""
    needed = _name_width(table) + sum(_column_widths(table))
    return next((width for width in WIDTHS if width >= needed), WIDTHS[-1])
