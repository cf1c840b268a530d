"""What determines a run's results, and whether a folder was made with the same."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from certgap.errors import InputError

#: The share of the largest logit by which two devices' probes may differ.
PROBE_TOLERANCE = 1e-3


def describe(component: object) -> dict[str, Any]:
    """A certifier or attack as JSON values: its class and its public attributes."""
    public = {key: value for key, value in vars(component).items() if not key.startswith("_")}
    return {"class": type(component).__name__} | {key: _plain(value) for key, value in public.items()}


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__") and depth < 3:
        return {"class": type(value).__name__} | _plain(vars(value), depth + 1)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # an address differs from run to run


def folder_name(identity: Mapping[str, Any]) -> str:
    """The default name of a run's folder, from its settings and the hashes of its code."""
    return "certgap-" + hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def conflicts(stored: Mapping[str, Any], wanted: Mapping[str, Any], started: set[str]) -> list[str]:
    """Why a folder's certificates, and its results of the attacks in `started`, are not those of the wanted run."""
    new, (kept, code) = wanted["settings"], _of_started(stored, wanted, started)
    shared = {name: new["attacks"].get(name, settings) for name, settings in kept.items()}
    found = _differences(stored["settings"] | {"attacks": kept}, new | {"attacks": shared})
    return found or _other_logits(stored, wanted) or _other_code(code, wanted["code"])


def merge(stored: Mapping[str, Any], wanted: Mapping[str, Any], started: set[str], where: str) -> dict[str, Any]:
    """The manifest with which to go on in a folder that has results, those of the attacks in `started` among them."""
    if found := conflicts(stored, wanted, started):
        raise InputError(f"{where} holds a run with other settings ({'; '.join(found)}); use another output_dir")
    new, (kept, code) = wanted["settings"], _of_started(stored, wanted, started)
    return {
        **stored,
        "settings": new | {"attacks": kept | new["attacks"]},
        "tested": stored["tested"] | {key: value for key, value in wanted["tested"].items() if value is not None},
        "code": code | {"attacks": code["attacks"] | wanted["code"]["attacks"]},
        "environments": stored["environments"] + [e for e in wanted["environments"] if e not in stored["environments"]],
    }


def _of_started(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], started: set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stored settings of the attacks in `started`, and the stored hashes of code without those of other attacks."""
    kept = {name: settings for name, settings in stored["settings"]["attacks"].items() if name in started}
    code = stored.get("code", wanted["code"] | {"attacks": {}})
    return kept, code | {"attacks": {name: value for name, value in code["attacks"].items() if name in started}}


def _other_logits(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    clean = np.abs(stored["probe"]).max()
    rows = [
        (stored["probe"], wanted["probe"]),
        *zip(stored.get("noisy_probe", ()), wanted["noisy_probe"], strict=False),
    ]
    same = all(
        len(old) == len(new) and np.allclose(old, new, rtol=0, atol=PROBE_TOLERANCE * max(np.abs(old).max(), clean))
        for old, new in rows
    )
    return [] if same else ["the network gives other logits, though its weights are the same"]


def _other_code(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changed = [f"the {part}" for part in ("network", "certifier") if old[part] != new[part]]
    changed += [f"attack {name!r}" for name, code in old["attacks"].items() if new["attacks"].get(name, code) != code]
    return [f"the code of {part}, or a value or network that it uses, has changed" for part in changed]


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = ["class"] if old.get("class") != new.get("class") else old | new
        return [line for key in keys for line in _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))]
    if old == new:
        return []
    return [
        f"other {name.removesuffix('_sha256')}" if name.endswith("_sha256") else f"{name} was {old}, and is now {new}"
    ]
