"""The files of a run. Whenever a writer dies, what is there can be read and resumed."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from filelock import FileLock

from certgap.errors import InputError
from certgap.evaluation.records import Record

FORMAT = 1
MANIFEST, RECORDS, SUMMARY, REPORT = "run.json", "records.jsonl", "summary.json", "report.html"
EXAMPLES, GALLERY, WORK = "examples", "gallery.npz", ".certgap"


def example_path(attack: str, index: int) -> str:
    """Where an example is kept. Quoting keeps any attack's name inside one folder."""
    return f"{EXAMPLES}/{quote(attack, safe='').replace('.', '%2E')}/{index}.npy"


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that no reader ever finds a part of it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class RunFolder:
    """`run.json` is written first and `summary.json` last, so a run is complete exactly if it has a summary."""

    path: Path

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a full or read-only disk into an error that says so."""
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror or error}") from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The manifest or the summary, if it is there."""
        if not (path := self.path / name).exists():
            return None
        try:
            content = json.loads(path.read_bytes())
            version = int(content["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} was not written by certgap, or is damaged") from error
        if version > FORMAT:
            raise InputError(f"{path} has format version {version}, and this certgap reads up to {FORMAT}: upgrade it")
        return content

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        """Write the manifest or the summary."""
        with self.writing():
            write_whole(self.path / name, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")

    def check_ours(self) -> None:
        """Refuse a folder in which someone else's files, or a newer certgap's, have our names."""
        if self.read_json(MANIFEST) is None:
            for name in (RECORDS, SUMMARY, REPORT, EXAMPLES, GALLERY):
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path} holds {name}, but no {MANIFEST}: it is not a certgap run; use another output_dir"
                    )
        self.read_json(SUMMARY)

    def read_records(self) -> dict[int, Record]:
        """The newest record of each image. A line that a dying writer tore counts as not written."""
        records = {}
        if (self.path / RECORDS).exists():
            with (self.path / RECORDS).open("rb") as lines:
                for line in lines:
                    try:
                        record = Record.from_json(line)
                    except (ValueError, TypeError, KeyError):
                        continue
                    records[record.index] = record
        return dict(sorted(records.items()))

    def write_records(self, records: Iterable[Record]) -> None:
        """Replace all records."""
        with self.writing():
            write_whole(self.path / RECORDS, _lines(records))

    def add(self, records: Iterable[Record], examples: Mapping[str, np.ndarray]) -> None:
        """Store a finished group: the examples first, so that no record names a file that is not there."""
        with self.writing():
            for name, example in examples.items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                np.save(content := io.BytesIO(), example)
                write_whole(self.path / name, content.getvalue())
            with FileLock(self.path / WORK / "records.lock"), (self.path / RECORDS).open("a+b") as file:
                if end := file.seek(0, os.SEEK_END):
                    file.seek(end - 1)
                torn = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * torn + _lines(records))
                file.flush()
                os.fsync(file.fileno())

    def example(self, attack: str, index: int) -> np.ndarray | None:
        """An example, unless its file is missing or damaged."""
        try:
            return np.load(self.path / example_path(attack, index), allow_pickle=False)
        except (OSError, ValueError, EOFError):
            return None

    def mark_incomplete(self) -> None:
        """Remove what only a complete run has."""
        with self.writing():
            for name in (SUMMARY, REPORT, GALLERY):
                (self.path / name).unlink(missing_ok=True)


def _lines(records: Iterable[Record]) -> bytes:
    return "".join(f"{record.to_json()}\n" for record in records).encode()
