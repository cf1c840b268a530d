"""Reading weight files safely, and the conventions of other code bases' checkpoints."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from certgap.errors import InputError, one_line
from certgap.networks.keys import align
from certgap.networks.stand_ins import stand_ins

_ZIP_MAGIC = b"PK\x03\x04"
#: Where training scripts keep the weights. The first one found counts, and not an average kept beside it.
_ENTRIES = ("state_dict", "model_state_dict", "model", "net")
_REMEDY = "copy or download it again, or use an earlier one"
_SAVE_ALONE = "save the network's state_dict() alone"


@dataclass(frozen=True)
class Preset:
    """Where a code base keeps the state dict in its file, how it prefixes the keys, and how it normalises."""

    entry: str | None = None
    prefixes: tuple[str, ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


_COHEN = ("state_dict", ("1.",))
_CAA = (None, ("model.", "1."))
_CIFAR_MEAN, _IMAGENET_MEAN = (0.4914, 0.4822, 0.4465), (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
PRESETS = {
    "cohen-mnist": Preset(*_COHEN),
    "cohen-cifar10": Preset(*_COHEN, _CIFAR_MEAN, (0.2023, 0.1994, 0.2010)),
    "cohen-imagenet": Preset(*_COHEN, _IMAGENET_MEAN, _IMAGENET_STD),
    **dict.fromkeys(("smoothadv-cifar10", "smoothadv-early-cifar10"), Preset(*_COHEN, _CIFAR_MEAN)),
    **dict.fromkeys(("smoothadv-imagenet", "smoothadv-early-imagenet"), Preset(*_COHEN, _IMAGENET_MEAN)),
    "macer": Preset("net"),
    "caa-mnist": Preset(*_CAA, (0.1307,), (0.3081,)),
    "caa-cifar10": Preset(*_CAA, _CIFAR_MEAN, (0.247, 0.243, 0.261)),
    "caa-imagenet": Preset(*_CAA, _IMAGENET_MEAN, _IMAGENET_STD),
}


def check_intact(path: str | Path) -> None:
    """Refuse a local PyTorch file that fails the checksums of its zip archive, which `torch.load` does not check.

    Other formats have no checksums, nor has a file saved after `torch.serialization.set_crc32_options(False)`.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
                return
            with zipfile.ZipFile(file) as archive:
                damaged = archive.testzip() if any(entry.CRC for entry in archive.infolist()) else None
    except Exception as error:  # a damaged header can name any encoding, compression or offset
        raise InputError(f"checkpoint {path} is truncated or unreadable ({one_line(error, 120)}): {_REMEDY}") from error
    if damaged:
        raise InputError(f"checkpoint {path} is damaged ({damaged} fails its CRC checksum): {_REMEDY}")


def read_file(path: str | Path, *, skip_objects: bool = False) -> Mapping[str, Any]:
    """Read a PyTorch or safetensors file on to the CPU, without running any code that it holds.

    With `skip_objects`, settings such as an `argparse.Namespace` or a `Path` come back as empty objects.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"checkpoint {path} does not exist")
    check_intact(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with stand_ins(path) if skip_objects else nullcontext():
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        if isinstance(error, pickle.UnpicklingError) and re.search("GLOBAL|Can only", str(error)):
            raise InputError(
                f"checkpoint {path} holds Python objects that could run code when loaded: {_SAVE_ALONE}"
            ) from error
        raise InputError(f"checkpoint {path} is truncated or is no checkpoint: {one_line(error, 120)}") from error
    if not isinstance(content, Mapping):
        raise InputError(f"checkpoint {path} holds one object, not a dictionary of weights: {_SAVE_ALONE}")
    return content


@dataclass(frozen=True)
class Weights:
    """The state dict of a file, and the entry that holds it, which is None if it is the whole file."""

    path: str | Path
    state: Mapping[str, Tensor]
    entry: str | None

    @classmethod
    def read(cls, path: str | Path, preset: Preset) -> "Weights":
        """Find the state dict where the preset says, or else where training scripts put it."""
        content = read_file(path, skip_objects=True)
        if "certgap" in content:
            raise InputError(f"{path} is a certgap checkpoint, which holds more than weights: give it as --ckpt_path")
        if not preset.entry and _is_state_dict(content):
            return cls(path, content, None)
        found = [entry for entry, value in content.items() if _is_state_dict(value)]
        usual = [preset.entry] if preset.entry else [*_ENTRIES, *(found if len(found) == 1 else ())]
        if (entry := next((entry for entry in usual if entry in found), None)) is None:
            wanted = f"under {preset.entry!r}, as its preset says" if preset.entry else "that is clearly the network's"
            raise InputError(f"{path} has no state dict {wanted}: it holds {_few(list(content))}; {_SAVE_ALONE}")
        return cls(path, content[entry], entry)

    def load_into(self, network: nn.Module, *, normalised: bool = False) -> tuple[str, dict[str, Tensor]]:
        """Load strictly, and return the prefix of the network's keys.

        With `normalised`, the file may be of a whole `Network`. Its `mean` and `std` are then returned too.
        """
        prefix, state, beside = align(self.state, network)
        check_fits(network, state, str(self.path))
        keys = {name: f"{prefix.removesuffix('body.')}normalize.{name}" for name in ("mean", "std")}
        whole = normalised and prefix.endswith("body.") and all(key in beside for key in keys.values())
        stored = {name: beside.pop(key) for name, key in keys.items()} if whole else {}
        if beside:
            raise InputError(
                f"{self.path} has unexpected keys beside the network's ({_few(list(beside))}), which may change its "
                f"logits: give a network that has them too, or {_SAVE_ALONE}"
            )
        complete = network.state_dict()  # with the version of each layer, which MNASNet asks for
        complete.update(state)
        network.load_state_dict(complete)
        return prefix, stored


def _is_state_dict(value: object) -> bool:
    items = value.items() if isinstance(value, Mapping) else ()
    return bool(items) and all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in items)


def follows_a_layer(prefix: str) -> bool:
    """Whether a prefix such as `1.` shows that the network came after a layer without weights: a normalisation."""
    return any(part.isdecimal() and int(part) > 0 for part in prefix.split("."))


def load_weights(network: nn.Module, path: str | Path, preset: Preset) -> None:
    """Load the file at `path`, strictly, into a network that does its own normalisation."""
    prefix, _ = Weights.read(path, preset).load_into(network)
    if follows_a_layer(prefix) and prefix not in preset.prefixes:
        raise InputError(
            f"the keys of {path} start with {prefix!r}, so the network lacks a layer before it, such as a normalisation"
        )


def check_fits(network: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Refuse weights whose keys or shapes are not the network's."""
    own = network.state_dict()
    problems = {
        # Files from before PyTorch 0.4.1 lack this counter, which no prediction depends on.
        "missing keys": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected keys": [key for key in state if key not in own],
        "wrong shapes": [
            f"{key} is {list(state[key].shape)}, not {list(value.shape)}"
            for key, value in own.items()
            if key in state and isinstance(value, Tensor) and state[key].shape != value.shape
        ],
    }
    if found := [f"{kind} ({_few(items)})" for kind, items in problems.items() if items]:
        raise InputError(f"{source} does not fit the network: {'; '.join(found)}")


def _few(items: list[str]) -> str:
    return ", ".join(map(str, items[:3])) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
