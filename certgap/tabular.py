"""Reading text files and tables as editors and spreadsheets save them."""

import csv
from collections.abc import Collection
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path

import charset_normalizer

from certgap.errors import InputError

MAX_TABLE_BYTES = 1_000_000_000


@dataclass(frozen=True)
class Row:
    """A table's cells by lower-case column name, and the line of the file that they stand on."""

    line: int
    cells: dict[str, str]


def read_text(path: Path, limit: int) -> str:
    """The text of a file of at most `limit` bytes, in UTF-8, UTF-16 or Windows-1252."""
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes")
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
    match = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1.0).best()
    if match is None:
        raise InputError(f"{path} is not a text file")
    return str(match)


def read_table(path: Path, columns: Collection[str]) -> list[Row]:
    """The rows below the header that names `columns`, whatever the separator, and without empty rows."""
    text = read_text(path, MAX_TABLE_BYTES)
    for delimiter in "\t,;| ":
        reader = csv.reader(StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=delimiter == " ")
        lines = ([cell.strip() for cell in cells] for cells in reader)
        try:
            headers = ([cell.lower() for cell in cells] for cells in islice(lines, 100))
            if (header := next((names for names in headers if set(columns) <= set(names)), None)) is None:
                continue
            if twice := [name for name in columns if header.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]!r}")
            needed, rows = max(map(header.index, columns)) + 1, []
            for cells in filter(any, lines):
                if len(cells) < needed or any(cells[len(header) :]):
                    raise InputError(f"{path}, line {reader.line_num}: {len(cells)} cells under {len(header)} columns")
                if [cell.lower() for cell in cells] != header:
                    rows.append(Row(reader.line_num, dict(zip(header, cells, strict=False))))
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
        return rows
    raise InputError(f"{path} has no header row with the columns {', '.join(columns)}")
