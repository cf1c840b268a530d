"""A run folder, read and written as records."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from certgap.evaluation.records import Record
from certgap.runs.folder import RunFolder, example_path


class RecordFolder(RunFolder):
    def read_records(self) -> dict[int, Record]:
        """The newest record of each image. A line that a dying writer tore counts as not written."""
        records = {}
        for line in self.read_lines():
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                record = Record.from_json(line)
                records[record.index] = record
        return dict(sorted(records.items()))

    def write_records(self, records: Iterable[Record]) -> None:
        """Replace all records."""
        self.write_lines(_lines(records))

    def add(self, records: Iterable[Record], examples: Mapping[str, np.ndarray]) -> None:
        """Store a finished group."""
        self.append(_lines(records), examples)

    def drop_attack(self, name: str) -> dict[int, Record]:
        """Remove one attack's results. Returns the records that are left."""
        self.write_records(
            replace(record, attacks={key: found for key, found in record.attacks.items() if key != name})
            for record in self.read_records().values()
        )
        shutil.rmtree((self.path / example_path(name, 0)).parent, ignore_errors=True)
        return self.read_records()


def _lines(records: Iterable[Record]) -> bytes:
    return "".join(f"{record.to_json()}\n" for record in records).encode()
