"""What a folder's records are still good for, and which work is left."""

import sys
from collections.abc import Mapping
from typing import Any

from certgap.errors import InputError
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import Record
from certgap.runs import audit
from certgap.runs import manifest as manifests
from certgap.runs.folder import DISCREDITED, MANIFEST

#: Groups of image indices, each with the attacks to run on it.
Work = list[tuple[list[int], list[str]]]


def prepare(folder: RecordFolder, wanted: dict[str, Any], indices: list[int]) -> Work:
    """Check the folder against a run, and write its manifest. Returns each unfinished group."""
    old, stored = folder.read_manifest(), folder.read_records()
    manifest, mended = _merged(folder, old, stored, wanted)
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
        stored = folder.drop_attack(name)

    def has(index: int, name: str) -> bool:
        if index not in stored or stored[index].lacks(name, manifest["settings"]["radii"] or ()):
            return False
        attempt = stored[index].attacks.get(name)
        return attempt is None or attempt.example is None or folder.example(name, index) is not None

    todo, size = [], manifest["group_size"]
    for group in (indices[start : start + size] for start in range(0, len(indices), size)):
        lacking = [name for name in names if not all(has(index, name) for index in group)]
        if absent := [name for name in lacking if name not in wanted["settings"]["attacks"]]:
            raise InputError(
                f"{folder.path} holds an unfinished attack {absent[0]!r}: include it, or use another output_dir"
            )
        if lacking or not all(index in stored for index in group):
            todo.append((group, lacking))
    if todo:
        if old:  # which may have come from the summary that is about to go
            folder.write_json(MANIFEST, old)
        folder.mark_incomplete()
    folder.write_json(MANIFEST, manifest)
    return todo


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
    folder: RecordFolder, old: dict[str, Any] | None, stored: Mapping[int, Record], wanted: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The manifest to go on with, and the attacks that were edited before they finished, as after a crash."""
    if not old or not stored:
        failed = [found for found in audit.failures(old, wanted) if found not in wanted["environments"]]
        return wanted | {"environments": failed + wanted["environments"]}, []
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
