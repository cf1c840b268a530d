"""A run folder, read and written as records."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from certgap.evaluation.records import Record
from certgap.runs.folder import RECORDS, UNFINISHED, Examples, RunFolder, example_path


class RecordFolder(RunFolder):
    """A group enters `records.jsonl` only once it is finished, so the report of a stopped run has whole images."""

    def read_records(self, name: str = RECORDS) -> dict[int, Record]:
        """The newest record of each image. A line that a dying writer tore counts as not written."""
        records = {}
        for line in self.read_lines(name):
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                record = Record.from_json(line)
                records[record.index] = record
        return dict(sorted(records.items()))

    def read_unfinished(self) -> dict[int, Record]:
        """The records of the groups in progress, which are newer than any finished ones of their images."""
        return {index: record for name in self.unfinished_files() for index, record in self.read_records(name).items()}

    def write_records(self, records: Iterable[Record], name: str = RECORDS) -> None:
        """Replace all records."""
        self.write_lines(_lines(records), name)

    def keep(self, group: int, records: Iterable[Record], examples: Examples) -> None:
        """Store the results of a step of the group that starts at this index."""
        self.append(_lines(records), examples, _file_of(group))

    def add(self, records: list[Record], examples: Examples) -> None:
        """Store a finished group."""
        self.append(_lines(records), examples)
        with self.writing():
            (self.path / _file_of(records[0].index)).unlink(missing_ok=True)

    def drop_attack(self, attack: str) -> None:
        """Remove one attack's results."""
        for name in (*self.unfinished_files(), RECORDS):
            records = (
                replace(record, attacks={key: found for key, found in record.attacks.items() if key != attack})
                for record in self.read_records(name).values()
            )
            self.write_records(records, name)
        shutil.rmtree((self.path / example_path(attack, 0)).parent, ignore_errors=True)


def _file_of(group: int) -> str:
    return f"{UNFINISHED}/{group}.jsonl"


def _lines(records: Iterable[Record]) -> bytes:
    return "".join(f"{record.to_json()}\n" for record in records).encode()
