"""A run's answer and main tables as plain text."""

import textwrap

from tabulate import tabulate

from certgap.reporting import sentences, tables
from certgap.reporting.runs import Run

WIDTH = 100


def console_summary(run: Run) -> str:
    """The answer first, and any alerts last, where a terminal shows them."""
    tested = [run.tested.get(key) for key in ("network", "method", "dataset", "split")]
    about = [", ".join(filter(None, tested)), sentences.certifier(run)] if run.manifest else []
    parts = [
        _paragraphs([sentences.headline(run), *filter(None, about), sentences.radius_meaning(run.norm)]),
        _text(answer := tables.answer_table(run)) + "\n" + _paragraphs([answer.note, *sentences.limits(run)]),
        _text(tables.certification_table([run])),
    ]
    if run.scale.asked:
        parts.append(_text(tables.accuracy_table(run)))
    if run.attacks:
        parts.append(_text(tables.attack_table(run)) + "\n" + _paragraphs(sentences.attacks(run)))
    return "\n\n".join([*parts, *run.alerts])


def _paragraphs(texts: list[str]) -> str:
    return "\n".join(textwrap.fill(text, WIDTH) for text in texts)


def _text(table: tables.Table) -> str:
    """Each column's values, and their details after them, stand under one another."""
    columns = [[row[0] for row in table.rows]]
    for cells in list(zip(*table.rows, strict=True))[1:]:
        split = [cell.partition("\n") for cell in cells]
        width = max(len(detail) for _, _, detail in split)
        columns.append([f"{value} {detail:>{width}}" if width else value for value, _, detail in split])
    align = ["left"] + ["right"] * (len(table.header) - 1)
    return tabulate(list(zip(*columns, strict=True)), table.header, disable_numparse=True, colalign=align)
