"""Tables, figures and logs as files for a paper. Names stay text in every format."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from certgap.errors import InputError
from certgap.reporting.certification_log import format_log
from certgap.reporting.figures import attack_plots, gap_plot
from certgap.reporting.runs import Run, distinctly_named
from certgap.reporting.tables import Table, certification_table, run_tables
from certgap.runs.folder import local_path, write_whole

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
    "–": "--",
}


def export(runs: Sequence[Run], folder: str | Path) -> Path:
    """Write each table as CSV, Markdown and LaTeX, each figure as PDF, and each run as a certification log.

    A run with `radii` gets no log, whose readers would take its radii for the largest ones.
    """
    folder, runs = local_path("the export's folder", folder), distinctly_named(list(runs))
    if unfinished := [run.name for run in runs if not run.complete]:
        raise InputError(
            f"{unfinished[0]} is incomplete, and an exported table would not show it: finish the run first"
        )
    files = _table_files(certification_table(runs), "") | {"gap.pdf": gap_plot(runs, "pdf").content}
    for run in runs:
        if not run.scale.asked:
            files[f"{run.name}/certification.tsv"] = format_log(run.records).encode()
        files |= {f"{run.name}/{plot.key}.pdf": plot.content for plot in attack_plots(run, "pdf")}
        for table in run_tables(run):
            files |= _table_files(table, f"{run.name}/")
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, content)
    return folder


def _table_files(table: Table, prefix: str) -> dict[str, bytes]:
    rows = [[" ".join(cell.split()) for cell in row] for row in (table.header, *table.rows)]
    # Without its byte-order mark, Excel reads UTF-8 as another encoding.
    texts = {"csv": "\ufeff" + _csv(rows), "md": _markdown(rows), "tex": _latex(rows)}
    return {f"{prefix}{table.key}.{suffix}": text.encode(errors="replace") for suffix, text in texts.items()}


def _csv(rows: list[list[str]]) -> str:
    def inert(cell: str) -> str:
        is_formula = cell.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
        return "'" + cell if is_formula else cell

    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows([map(inert, row) for row in rows])
    return text.getvalue()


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
