"""What a run tested and how, as named lines, so that a reader can find its images and repeat it."""

from typing import Any

from certgap.reporting import sentences
from certgap.reporting.formats import radius_name
from certgap.reporting.runs import Run
from certgap.runs.redaction import redacted

NOT_RECORDED = "not recorded"
#: The most indices that are listed in full.
LISTED = 12


def tested(run: Run) -> list[tuple[str, str]]:
    """The data, the model and the command."""
    if not run.manifest:
        return [("log", redacted(str(run.path))), ("images", _images(run))]
    known, parts = run.tested, run.parts or (run,)
    method = known["method"] and known["method"] + (
        f", ε = {radius_name(known['epsilon'])}" if known["epsilon"] else ""
    )
    lines = [
        ("data set", known["dataset"]),
        ("split", known["split"]),
        ("images", _images(run)),
        ("network", known["network"]),
        ("method", method),
        ("training seed", known["training_seed"]),
        ("checkpoint", known["checkpoint"]),
        ("certifier", sentences.certifier(run)),
        *(("folder", redacted(str(part.path))) for part in parts),
        *(("command", part.tested["command"]) for part in parts),
    ]
    return [(name, NOT_RECORDED if value is None else str(value)) for name, value in lines]


def _images(run: Run) -> str:
    indices = [str(record.index) for record in run.records]
    listed = indices if len(indices) <= LISTED else [*indices[:3], "…", indices[-1]]
    return f"{len(indices):,}, at index {', '.join(listed)}. An index is the position in the split, from 0."


def settings(run: Run) -> list[tuple[str, str]]:
    """One line for each setting, attack and environment."""

    def text(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key}: {text(item)}" for key, item in value.items() if item is not None)
        return str(value)

    known = {name: value for name, value in run.settings.items() if value is not None and name != "images"}
    attacks = [(f"attack {name}", values) for name, values in known.pop("attacks", {}).items()]
    if not (run.noisy and attacks):
        known.pop("judge_samples", None)
    if run.scale.asked:
        known["radii"] = ", ".join(radius_name(at, name) for name, at in run.scale.radii().items())
    environments = [("ran with", environment) for environment in run.manifest.get("environments", ())]
    return [(name, text(value)) for name, value in (*known.items(), *attacks, *environments)]
