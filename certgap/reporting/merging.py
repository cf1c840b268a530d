"""Runs of one model and setting on disjoint images, joined into one."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import replace

from certgap.reporting.facts import facts, grouped
from certgap.reporting.formats import counted
from certgap.reporting.runs import Run


def merged(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """The runs that are left, and notices of what was and was not merged. No image is counted twice."""
    found, notices = [], []
    for alike in grouped(runs, _identity):
        piles: list[tuple[list[Run], set[int]]] = []
        for run in alike:
            indices = {record.index for record in run.records}
            if pile := next((pile for pile in piles if not pile[1] & indices), None):
                pile[0].append(run)
                pile[1].update(indices)
                continue
            if piles:
                notices.append(
                    f"{run.name} shares {counted(len(piles[0][1] & indices), 'image')} with "
                    f"{' + '.join(part.name for part in piles[0][0])}, so the two are kept apart."
                )
            piles.append(([run], indices))
        for parts, _ in piles:
            found.append(_joined(parts) if len(parts) > 1 else parts[0])
            if len(parts) > 1:
                counts = "; ".join(f"{part.name}: {counted(len(part.records), 'image')}" for part in parts)
                notices.append(f"Runs of one model and setting on disjoint images are merged ({counts}).")
    return found, notices


def _identity(run: Run) -> Hashable:
    """Whatever decides a record. A log, or a run of format 1, does not tell enough to be merged with any other."""
    if "code" not in run.manifest:
        return id(run)
    settings = {key: value for key, value in run.settings.items() if key not in ("images", "images_sha256")}
    return json.dumps([facts(run), settings, run.manifest["code"], run.tested.get("split_sha256")], sort_keys=True)


def _joined(parts: list[Run]) -> Run:
    first = parts[0]
    records = sorted((record for part in parts for record in part.records), key=lambda record: record.index)
    hashes = " + ".join(sorted(part.settings["images_sha256"] for part in parts))
    environments = {json.dumps(found): found for part in parts for found in part.manifest["environments"]}
    manifest = first.manifest | {
        "settings": first.settings | {"images": len(records), "images_sha256": hashes},
        "environments": list(environments.values()),
        "notes": list(dict.fromkeys(note for part in parts for note in part.manifest.get("notes", ()))),
    }
    return replace(
        first,
        name=first.label or " + ".join(part.name for part in parts),
        records=records,
        manifest=manifest,
        gallery=[exhibit for part in parts for exhibit in part.gallery],
        parts=tuple(parts),
    )
