"""What a folder's records are still good for, and which work is left."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from certgap.errors import InputError
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import Record
from certgap.runs import audit
from certgap.runs import manifest as manifests
from certgap.runs.folder import DISCREDITED, MANIFEST

#: The kind of step that certifies. Any other kind is an attack's name, which is never blank.
CERTIFY = ""


@dataclass(frozen=True)
class Task:
    """An unfinished group."""

    indices: list[int]
    #: The records that it has so far.
    records: dict[int, Record]
    #: For each kind of step that it lacks, in order, the images that may need it.
    lacking: dict[str, set[int]]


def prepare(folder: RecordFolder, wanted: dict[str, Any], indices: list[int]) -> list[Task]:
    """Check the folder against a run, and write its manifest. Returns each unfinished group."""
    old, stored, unfinished = folder.read_manifest(), folder.read_records(), folder.read_unfinished()
    # Groups in progress are used where they fit the run, but are no reason to refuse it.
    if old and (stored or (unfinished and not manifests.conflicts(old, wanted, set()))):
        manifest, mended = _merged(folder, old, stored, wanted)
    else:
        failed = [found for found in audit.failures(old, wanted) if found not in wanted["environments"]]
        manifest, mended, unfinished = wanted | {"environments": failed + wanted["environments"]}, [], {}
        if folder.unfinished_files():
            folder.drop_records()
    names = list(manifest["settings"]["attacks"])
    if len({name.casefold() for name in names}) < len(names):
        raise InputError("attack names must differ by more than letter case, since they name folders")
    if foreign := stored.keys() - set(indices):
        raise InputError(f"{folder.path} has a record of image {min(foreign)}, which is not part of its run")
    if old and (old.get(DISCREDITED) or (stored and "code" not in old)):
        _start_again(folder, old, [name for name in names if name not in wanted["settings"]["attacks"]])
        return prepare(folder, wanted, indices)
    for name in mended:
        print(f"The code of the unfinished attack {name} has changed, so it starts again.", file=sys.stderr)
    begun = {name for record in unfinished.values() for name in record.attacks}
    outdated = {name for name in begun if name not in names or (old and manifests.conflicts(old, wanted, {name}))}
    if dropped := outdated.union(mended):
        for name in dropped:
            folder.drop_attack(name)
        stored, unfinished = folder.read_records(), folder.read_unfinished()

    todo, size, stored = [], manifest["group_size"], stored | unfinished
    for group in (indices[start : start + size] for start in range(0, len(indices), size)):
        records = {index: stored[index] for index in group if index in stored}
        lacking = _lacking(folder, group, records, manifest)
        if absent := [name for name in lacking if name != CERTIFY and name not in wanted["settings"]["attacks"]]:
            raise InputError(
                f"{folder.path} holds an unfinished attack {absent[0]!r}: include it, or use another output_dir"
            )
        if lacking or unfinished.keys() & group:
            todo.append(Task(group, records, lacking))
    if todo:
        if old:  # which may have come from the summary that is about to go
            folder.write_json(MANIFEST, old)
        folder.mark_incomplete()
    folder.write_json(MANIFEST, manifest)
    return todo


def _lacking(
    folder: RecordFolder, group: list[int], records: Mapping[int, Record], manifest: Mapping[str, Any]
) -> dict[str, set[int]]:
    def has(index: int, name: str) -> bool:
        if index not in records or records[index].lacks(name, manifest["settings"]["radii"] or ()):
            return False
        attempt = records[index].attacks.get(name)
        return attempt is None or attempt.example is None or folder.example(name, index) is not None

    attacks = {name: {index for index in group if not has(index, name)} for name in manifest["settings"]["attacks"]}
    # Only certifying again brings a certifier's own counterexample back.
    uncertified = attacks.pop(manifest.get("finder"), set(group) - records.keys())
    return {kind: images for kind, images in ({CERTIFY: uncertified} | attacks).items() if images}


def _start_again(folder: RecordFolder, old: dict[str, Any], left_out: list[str]) -> None:
    """Clear away records that are discredited, or of which nobody can tell whether today's code would make them."""
    if old.get(DISCREDITED):
        message = f"A screening audit failed, so all of {folder.path} is done again in float32."
        folder.drop_records()
    else:
        message = (
            f"An earlier certgap made {folder.path} without recording its code, so it is done again. "
            f"The earlier results are kept in {folder.set_aside()}."
        )
    folder.write_json(MANIFEST, {key: value for key, value in old.items() if key != DISCREDITED})
    lost = "".join(f" Attack {name} is not part of this call, and so is not done again." for name in left_out)
    print(message + lost, file=sys.stderr)


def _merged(
    folder: RecordFolder, old: dict[str, Any], stored: Mapping[int, Record], wanted: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The manifest to go on with, and the attacks that were edited before they finished, as after a crash."""
    started = {name for record in stored.values() for name in record.attacks}
    known = old.get("code", {}).get("attacks", {})
    certified = len(stored) >= old["settings"]["images"]
    mended = [
        name
        for name, code in wanted["code"]["attacks"].items()
        if name in started
        and known.get(name, code) != code
        and old["settings"]["attacks"].get(name) == wanted["settings"]["attacks"][name]
        and not (certified and not any(r.lacks(name, old["settings"]["radii"] or ()) for r in stored.values()))
    ]
    return manifests.merge(old, wanted, started - set(mended), str(folder.path)), mended
