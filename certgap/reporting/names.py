"""Names for runs and for the rows of a study, from the user, from what differs between them, or from their paths."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from certgap.reporting.facts import SEED, Facts, grouped
from certgap.reporting.runs import Run

#: Facts that speak for themselves, and those that are named wherever they vary, even if nothing else would confuse.
BARE, ALWAYS = ("name", "method", "network", "data set", "certifier", "norm"), ("method", "data set", "σ", "ε")


def distinct(names: Sequence[str]) -> list[str]:
    """With a number added to any name that an earlier one has, in any letter case."""
    taken: dict[str, str] = {}
    for name in names:
        candidate, copy = name, 1
        while candidate.casefold() in taken:
            candidate = f"{name} ({(copy := copy + 1)})"
        taken[candidate.casefold()] = candidate
    return list(taken.values())


def distinctly_named(runs: Sequence[Run]) -> list[Run]:
    """Each under the user's name if it is its own; or else behind as many of its folders as tell the runs apart."""
    labels = Counter(run.label for run in runs)
    given = [run.label if labels[run.label] == 1 else None for run in runs]
    paths = [(*run.path.resolve().parent.parts[1:], run.name) for run in runs]
    others = {path for path, name in zip(paths, given, strict=True) if not name}
    depth = next(n for n in range(1, max(map(len, paths)) + 1) if len({path[-n:] for path in others}) == len(others))
    names = distinct([name or "/".join(path[-depth:]) for name, path in zip(given, paths, strict=True)])
    return [run if name == run.name else replace(run, name=name) for run, name in zip(runs, names, strict=True)]


def shared_name(runs: Sequence[Run]) -> str:
    """The runs' names, as one if they differ only by a seed."""
    masked = {re.sub(SEED, "seed*", run.name) for run in runs}
    return masked.pop() if len(masked) == 1 < len(runs) else " + ".join(run.name for run in runs)


def differences(rows: Sequence[Facts]) -> list[dict[str, str]]:
    """For each row, the user's name and the facts that tell it from the others, in the order of the facts."""
    told: list[dict[str, str]] = [{"name": row["name"]} if row.get("name") else {} for row in rows]
    # What a log's path says is in its name already.
    described = [number for number, row in enumerate(rows) if "_log" not in row or told[number]]
    for key in dict.fromkeys(key for row in rows for key in row if not key.startswith("_")):
        always = key in ALWAYS
        for alike in grouped(described, lambda n: rows[n].get("name") if always else tuple(told[n].items())):  # noqa: B023
            if len({rows[number].get(key) for number in alike}) > 1:
                for number in alike:
                    told[number] |= {key: rows[number][key]} if key in rows[number] else {}
    return told


def spelt(facts: Mapping[str, str]) -> str:
    return ", ".join(value if key in BARE else f"{key} = {value}" for key, value in facts.items())
