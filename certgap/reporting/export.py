"""Tables, figures, records and logs as files for a paper. Names stay text in every format."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from certgap.errors import InputError
from certgap.reporting import sections, study_tables
from certgap.reporting.certification_log import format_log
from certgap.reporting.names import distinct
from certgap.reporting.runs import Run
from certgap.reporting.sections import Section
from certgap.reporting.study import Study
from certgap.reporting.tables import Table
from certgap.runs.folder import local_path, write_whole

#: The most bytes of a name that go into its folder's.
FOLDER_BYTES = 200
#: The page's alarms and notices, which no table shows. It is empty if there are none.
WARNINGS = "warnings.txt"
_LATEX = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, these two would be read as its arguments
    "*": "{*}",
    "∞": r"$\infty$",
    "σ": r"$\sigma$",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
    "…": r"\ldots{}",
    "–": "--",
}


def export(runs: Sequence[Run], folder: str | Path) -> Path:
    """Write each table as CSV, Markdown and LaTeX, each figure as PDF, all records as CSV, and each run as a log.

    A run with `radii` gets no log, whose readers would take its radii for the largest ones.
    """
    folder, study = local_path("the export's folder", folder), Study.of(runs)
    if unfinished := [run.name for run in study.runs if not run.complete]:
        raise InputError(
            f"{unfinished[0]} is incomplete, and an exported table would not show it: finish the run first"
        )
    files = {"records.csv": _data(_records(study)), "study-values.csv": _data(study_tables.values(study))}
    alerts = [f"{run.name}: {alert}" for run in study.runs for alert in run.alerts]
    files[WARNINGS] = "".join(f"{line}\n" for line in alerts + study.notices).encode(errors="replace")
    files |= _files([sections.overview(study)])
    compared = sections.comparison(study)
    for norm, part in compared.items():
        files |= _files(part, suffix=f"-{norm.replace('∞', 'inf')}" * (len(compared) > 1))
    for run, name in zip(study.runs, distinct([_folder_name(run.name) for run in study.runs]), strict=True):
        if not run.scale.asked:
            files[f"{name}/certification.tsv"] = format_log(run.records, run.norm).encode()
        files |= _files([sections.answer(run), *sections.details(run)], f"{name}/")
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, content)
    return folder


def _folder_name(name: str) -> str:
    """Whatever a user's name holds, it is one folder inside the export's."""
    short = name.encode(errors="replace")[:FOLDER_BYTES].decode(errors="ignore")
    return re.sub(r"^\.+$|[/\\:\x00-\x1f]", "-", short)


def _files(parts: Iterable[Section], prefix: str = "", suffix: str = "") -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for section in parts:
        files |= {f"{prefix}{plot.key}{suffix}.pdf": plot.content for plot in section.plots("pdf")}
        for table in section.tables:
            files |= {f"{prefix}{table.key}{suffix}.{kind}": content for kind, content in _texts(table).items()}
    return files


def _records(study: Study) -> Iterator[dict[str, Any]]:
    """One entry for each run and image. A distance stands only for a confirmed example."""
    for row in study.rows:
        for run in row.runs:
            about = {"row": row.name, "run": run.name, "norm": run.norm, "sigma": run.sigma}
            for record in run.records:
                entry = about | {key: value for key, value in vars(record).items() if key not in ("votes", "attacks")}
                entry |= dict(zip(("votes", "runner_up_votes"), record.votes or (None, None), strict=False))
                entry |= {"correct": record.correct, "radius_is_largest": not run.scale.asked}
                entry["at_ceiling"] = record.at_ceiling if run.manifest else None
                entry["distance"] = closest[1].distance if (closest := record.closest()) else None
                for name, found in record.attacks.items():
                    own = vars(found) | {"distance": found.upper_bound}
                    entry |= {f"{name}.{key}": value for key, value in own.items() if key != "curve"}
                yield entry


def _data(entries: Iterable[dict[str, Any]]) -> bytes:
    """A CSV file with every digit, in which a missing value is empty."""
    listed = list(entries)
    header = list(dict.fromkeys(key for entry in listed for key in entry))
    rows = ([None if (value := entry.get(key)) != value else value for key in header] for entry in listed)
    return _csv([header, *rows], csv.QUOTE_NONNUMERIC).encode(errors="replace")


def _texts(table: Table) -> dict[str, bytes]:
    rows = [[" ".join(cell.split()) for cell in row] for row in (table.header, *table.rows)]
    texts = {"csv": _csv(rows, csv.QUOTE_ALL), "md": _markdown(rows), "tex": _latex(rows)}
    return {kind: text.encode(errors="replace") for kind, text in texts.items()}


def _csv(rows: Sequence[Sequence[Any]], quoting: Any) -> str:
    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if risky and not re.fullmatch(r"-\d+(\.\d+)?", cell) else cell

    csv.writer(text := io.StringIO(), quoting=quoting).writerows([map(inert, row) for row in rows])
    return "\ufeff" + text.getvalue()  # without its byte-order mark, Excel reads UTF-8 as another encoding


def _markdown(rows: list[list[str]]) -> str:
    header, *body = ([re.sub(r"([\\`*_\[\]<>|&$~!#])", r"\\\1", cell) for cell in row] for row in rows)
    return (
        tabulate(body, header, "pipe", disable_numparse=True, colalign=["left"] + ["right"] * (len(header) - 1)) + "\n"
    )


def _latex(rows: list[list[str]]) -> str:
    header, *body = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows)
    columns = "l" + "r" * (len(rows[0]) - 1)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""]
    )
