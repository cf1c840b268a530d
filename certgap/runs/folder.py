"""The files of a run. Whenever a writer dies, what is there can be read and resumed."""

import io
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from certgap.errors import InputError
from certgap.runs.migrations import FORMAT, upgraded

MANIFEST, RECORDS, SUMMARY, REPORT = "run.json", "records.jsonl", "summary.json", "report.html"
EXAMPLES, GALLERY, WORK = "examples", "gallery.npz", ".certgap"
#: The records of the groups that are in progress, in a file each.
UNFINISHED = f"{WORK}/unfinished"
#: Examples by the paths that their records give them.
Examples = dict[str, np.ndarray]
#: True in the manifest from a failed screening audit until the records are dropped.
DISCREDITED = "discredited"
#: The keys that every manifest has, and those of its settings.
_KEYS = {"settings", "probe", "classes", "class_names", "ceiling", "group_size", "environments", "guarantee", "tested"}
_SETTINGS = {"certifier", "attacks", "judge_samples", "seed", "images", "images_sha256", "weights_sha256", "radii"}


def local_path(name: str, path: str | Path) -> Path:
    """Refuse a URL, which `Path` would take for a local folder such as `s3:`."""
    if re.match(r"[A-Za-z][\w+.-]+:([/\\:]|$)", str(path)):
        raise InputError(f"{name} is the URL {path}, and certgap writes no remote files: give a local or mounted path")
    return Path(path).expanduser()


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
        """The manifest or the summary in today's format, unless it is missing or damaged."""
        content = self._as_stored(name)
        try:
            if (version := int(content["format_version"])) < FORMAT:
                content = upgraded(content, self._as_stored(SUMMARY))
            whole = version > FORMAT or (content.keys() >= _KEYS and content["settings"].keys() >= _SETTINGS)
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        if version > FORMAT:
            raise InputError(
                f"{self.path / name} has format version {version}, and this certgap reads up to {FORMAT}: upgrade it"
            )
        return content if whole else None

    def _as_stored(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        return content if isinstance(content, dict) else {}

    def read_manifest(self) -> dict[str, Any] | None:
        """The manifest, from its copy in the summary if need be. None if the folder has none."""
        manifest, summary = self.read_json(MANIFEST), self.read_json(SUMMARY)
        if manifest is None and summary is not None:
            return {key: value for key, value in summary.items() if key != "metrics"}
        if manifest is None and (self.path / MANIFEST).exists():
            raise InputError(
                f"{self.path / MANIFEST} is damaged or was not written by certgap, and there is no intact {SUMMARY} "
                "to rebuild it from: restore it from a copy, or run the test again with another output_dir"
            )
        return manifest

    @contextmanager
    def editing_manifest(self) -> Iterator[dict[str, Any]]:
        """Change the manifest."""
        with self.writing():
            yield (manifest := self.read_manifest() or {})
            self.write_json(MANIFEST, manifest)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        """Write the manifest or the summary."""
        with self.writing():
            write_whole(self.path / name, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")

    def check_ours(self) -> None:
        """Refuse a folder in which someone else's files, or a newer certgap's, have our names."""
        if self.read_manifest() is None:
            for name in (RECORDS, SUMMARY, REPORT, EXAMPLES, GALLERY):
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path} holds {name}, but no {MANIFEST}: it is not a certgap run; use another output_dir"
                    )

    def read_lines(self, name: str = RECORDS) -> Iterator[bytes]:
        """The lines of a file of records, of which a dying writer may have torn some."""
        if (self.path / name).exists():
            with (self.path / name).open("rb") as lines:
                yield from lines

    def write_lines(self, lines: bytes, name: str = RECORDS) -> None:
        """Replace a file of records."""
        with self.writing():
            write_whole(self.path / name, lines)

    def append(self, lines: bytes, examples: Examples, name: str = RECORDS) -> None:
        """Add to a file of records: the examples first, so that no record names a file that is not there."""
        with self.writing():
            for path, example in examples.items():
                (self.path / path).parent.mkdir(parents=True, exist_ok=True)
                np.save(content := io.BytesIO(), example)
                write_whole(self.path / path, content.getvalue())
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.path / name).open("a+b") as file:
                if end := file.seek(0, os.SEEK_END):
                    file.seek(end - 1)
                torn = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * torn + lines)
                file.flush()
                os.fsync(file.fileno())

    def unfinished_files(self) -> list[str]:
        """The names of the files of the groups that are in progress."""
        return [f"{UNFINISHED}/{path.name}" for path in sorted((self.path / UNFINISHED).glob("*.jsonl"))]

    def example(self, attack: str, index: int) -> np.ndarray | None:
        """An example, unless its file is missing or damaged."""
        try:
            return np.load(self.path / example_path(attack, index), allow_pickle=False)
        except Exception:  # NumPy's parser fails in many ways
            return None

    def mark_incomplete(self) -> None:
        """Remove what only a complete run has."""
        with self.writing():
            for name in (SUMMARY, REPORT, GALLERY):
                (self.path / name).unlink(missing_ok=True)

    def drop_records(self) -> None:
        """Remove all results."""
        self.mark_incomplete()
        with self.writing():
            for name in (RECORDS, *self.unfinished_files()):
                (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.path / EXAMPLES, ignore_errors=True)

    def set_aside(self) -> Path:
        """Move the run into a new folder inside this one, where it still opens. Returns that folder."""
        number = 1
        while (target := self.path / f"superseded-{number}").exists():
            number += 1
        with self.writing():
            target.mkdir()
            if (self.path / MANIFEST).exists():
                write_whole(target / MANIFEST, (self.path / MANIFEST).read_bytes())
            for name in (REPORT, GALLERY, EXAMPLES, RECORDS, SUMMARY):
                if (self.path / name).exists():
                    (self.path / name).rename(target / name)
        return target
