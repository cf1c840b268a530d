"""What determines a run's results, and whether a folder was made with the same."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import certgap
from certgap.errors import InputError
from certgap.execution.modes import frozen_copy, true_float32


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


def hash_weights(network: nn.Module) -> str:
    """SHA-256 of the parameters and buffers."""
    digest = hashlib.sha256()
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def probe(network: nn.Module, images: Tensor) -> list[float]:
    """A few logits. They tell apart networks of equal weights whose code differs, as in a normalisation."""
    with true_float32(images.device):
        return frozen_copy(network)(images[:2].clone())[:, :10].flatten().tolist()


def versions() -> dict[str, str]:
    """The libraries that results can depend on."""
    libraries = ("torch", "torchvision", "lightning", "torchmetrics", "timm", "numpy", "scipy")
    return {"certgap": certgap.__version__} | {name: version(name) for name in libraries}


def folder_name(settings: Mapping[str, Any]) -> str:
    """The default name of a run's folder."""
    return "certgap-" + hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def merge(stored: Mapping[str, Any], wanted: Mapping[str, Any], started: set[str], where: str) -> dict[str, Any]:
    """The manifest with which to go on in a folder that has results, those of the attacks in `started` among them."""
    old, new = stored["settings"], wanted["settings"]
    kept = {name: settings for name, settings in old["attacks"].items() if name in started}
    shared = {name: new["attacks"].get(name, settings) for name, settings in kept.items()}
    found = _differences(old | {"attacks": kept}, new | {"attacks": shared})
    if not found and not np.allclose(
        stored["probe"], wanted["probe"], rtol=0, atol=1e-3 * np.abs(stored["probe"]).max()
    ):
        found = ["the network gives other logits, though its weights are the same"]
    if found:
        raise InputError(f"{where} holds a run with other settings ({'; '.join(found)}); use another output_dir")
    return {
        **stored,
        "settings": new | {"attacks": kept | new["attacks"]},
        "environments": stored["environments"] + [e for e in wanted["environments"] if e not in stored["environments"]],
    }


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = ["class"] if old.get("class") != new.get("class") else old | new
        return [line for key in keys for line in _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))]
    if old == new:
        return []
    return [
        f"other {name.removesuffix('_sha256')}" if name.endswith("_sha256") else f"{name} was {old}, and is now {new}"
    ]
