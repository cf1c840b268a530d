"""What a run is a run of, but for its seeds and weights. A study puts runs together only if their facts agree."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from certgap.reporting.formats import radius_name
from certgap.reporting.runs import Run

#: Values as text, by name, with those that best describe a run first. One whose name starts with `_` is never shown.
Facts = dict[str, str]
#: What a path says of a seed and of σ, as in `seed0` and Cohen's `noise_0.25/test/sigma_0.25`.
SEED, SIGMA = r"(?i)seed[-_= ]?(\d+)", r"(?i)(?<![a-z])(?:sigma|noise)[-_= ]?(\d+(?:\.\d+)?)"
_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The items with equal keys, in the order of their first appearance."""
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def layout(run: Run) -> str:
    """Its path, without a seed, σ, or the hash in a folder's default name."""
    return re.sub(SEED, "*", re.sub(SIGMA, "*", re.sub(r"certgap-[0-9a-f]{12}$", "*", str(run.path.resolve()))))


def facts(run: Run) -> Facts:
    """All but the images. A log has only its path to go by."""
    if not run.manifest:
        sigmas = [str(float(found)) for found in re.findall(SIGMA, str(run.path.resolve()))]
        # A folder may name the σ of the training, and the file another that the network was certified with.
        known = {"σ": sigmas[-1] if sigmas else None, "_log": f"{layout(run)} {set(sigmas) - set(sigmas[-1:])}"}
        return _present({"name": run.label, "norm": run.norm, **known})
    tested, certifier = dict(run.tested), dict(run.certifier)
    for key in ("training_seed", "checkpoint", "command", "split_sha256", "hyperparameters"):
        tested.pop(key, None)
    if run.noisy and certifier.get("precision") in ("auto", "float32", "screened"):  # which give the same votes
        del certifier["precision"]
    certifier.pop("norm", None)
    epsilon, attacks = tested.pop("epsilon"), run.settings["attacks"]
    radii = list(map(radius_name, run.scale.asked))
    return _present(
        {
            "name": run.label,
            "method": re.sub(r"(?<=.)Module$", "", tested.pop("method") or "") or None,
            "data set": re.sub(r"(?<=.)DataModule$", "", tested.pop("dataset") or "") or None,
            "σ": run.sigma and float(certifier.pop("sigma")),
            "ε": epsilon and radius_name(epsilon),
            "_epsilon": epsilon,
            **tested,
            **training_facts(run),
            "norm": run.norm,
            "certifier": certifier.pop("class"),
            **certifier,
            "attacks": " + ".join(sorted(attacks)) or "none",
            "radii": " ".join(radii if len(radii) <= 4 else [*radii[:2], "…", radii[-1]]),
            "_radii": run.scale.asked,
            "_attacks": json.dumps([attacks, bool(attacks) and run.settings["judge_samples"]], sort_keys=True),
            "_classes": (run.manifest["classes"], run.manifest["class_names"]),
            "_code": run.manifest.get("code", {}).get("network"),
            "_incomplete": None if run.complete else run.path.resolve(),
        }
    )


def training_facts(run: Run) -> Facts:
    """The settings of its training method."""
    return _present({f"model.{name}": value for name, value in (run.tested.get("hyperparameters") or {}).items()})


def _present(values: Mapping[str, object]) -> Facts:
    return {key: str(value) for key, value in values.items() if value not in (None, "")}
