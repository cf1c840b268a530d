"""The field's certification log: a TSV of `idx label predict radius correct time`, with −1 for abstention."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from certgap.errors import InputError
from certgap.evaluation.records import Record
from certgap.tabular import Row, read_table

COLUMNS = ("idx", "label", "predict", "radius")
#: The norm of a log that names none.
USUAL_NORM = "L2"
_FLAGS = {"true": 1.0, "false": 0.0}


def format_log(records: Iterable[Record], norm: str = USUAL_NORM) -> str:
    """Records as a log. Radii keep every digit, since rounding one up would overstate it.

    Any norm but L2 is named in a further column.
    """
    named = {} if norm == USUAL_NORM else {"norm": norm.replace("∞", "inf")}
    lines: list[tuple[str, ...]] = [(*COLUMNS, "correct", "time", *named)]
    for r in records:
        values = (r.index, r.label, -1 if r.prediction is None else r.prediction, r.radius, int(r.correct), r.seconds)
        lines.append((*map(str, values), *named.values()))
    return "".join("\t".join(line) + "\n" for line in lines)


def read_log(path: Path) -> tuple[list[Record], str]:
    """The records of a log, by rising index, and the name of its norm."""
    rows = read_table(path, COLUMNS)
    if not rows:
        raise InputError(f"{path} has a header, but no rows")
    # "1,234" alone could be a thousand or one. A radius such as "0,65" or "1,9" shows that the comma is decimal.
    decimal_comma = any(re.fullmatch(r"0,\d+|\d+,(\d\d?|\d{4,})", row.cells["radius"]) for row in rows)
    records: dict[int, Record] = {}
    for row in rows:
        try:
            record = _record(row, decimal_comma)
            if record.index in records:
                raise ValueError(f"image {record.index} is listed twice")
        except ValueError as error:
            raise InputError(f"{path}, line {row.line}: {error}") from error
        records[record.index] = record
    norms = {row.cells.get("norm", USUAL_NORM).upper().replace("INF", "∞") for row in rows}
    if len(norms) > 1 or not re.fullmatch(r"L(∞|\d+(\.\d+)?)", min(norms)):
        raise InputError(f"{path} must name one norm in every row, such as L2 or Linf, not {sorted(norms)[:3]}")
    return [records[index] for index in sorted(records)], min(norms)


def _record(row: Row, decimal_comma: bool) -> Record:
    def number(column: str, least: int = 0, whole: bool = True) -> float:
        text = row.cells[column].replace("\N{MINUS SIGN}", "-")
        if whole and re.fullmatch(r"[1-9]\d{0,2}([,. '\xa0\u202f]\d{3})+", text):
            text = re.sub(r"\D", "", text)  # a whole number has no decimals, so these group thousands
        if "," in text and not decimal_comma:
            raise ValueError(f"{column} {text!r} is ambiguous: save numbers with a decimal point and no grouping")
        try:
            value = _FLAGS[text.lower()] if column == "correct" and text.isalpha() else float(text.replace(",", "."))
        except (KeyError, ValueError):
            value = math.nan
        if not least <= value < math.inf or (whole and value % 1):
            raise ValueError(f"{column} is {text!r}, not a {'whole ' * whole}number of at least {least}")
        return value

    index, label, predict = int(number("idx")), int(number("label")), int(number("predict", -1))
    radius = number("radius", whole=False)
    if radius >= 1000:
        raise ValueError(
            f"radius {row.cells['radius']!r} is ambiguous: a spreadsheet may have dropped its decimal point"
        )
    if row.cells.get("correct") and number("correct") != (predict == label):
        raise ValueError(f"correct is {row.cells['correct']}, but label is {label} and predict is {predict}")
    abstained = predict == -1
    return Record(index, label, None if abstained else predict, 0.0 if abstained else radius, seconds=_seconds(row))


def _seconds(row: Row) -> float:
    """From seconds or `h:mm:ss.f`. Spreadsheets mangle times freely, and no certificate depends on one."""
    try:
        parts = row.cells.get("time", "").replace(",", ".").split(":")
        return sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
    except ValueError:
        return math.nan
