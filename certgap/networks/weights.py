"""Reading weight files safely, and the conventions of other code bases' checkpoints."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from certgap.errors import InputError, one_line

_ZIP_MAGIC = b"PK\x03\x04"
_REMEDY = "copy or download it again, or use an earlier one"


@dataclass(frozen=True)
class Preset:
    """Where a code base keeps the state dict in its file, how it prefixes the keys, and how it normalises."""

    entry: str | None = None
    prefixes: tuple[str, ...] = ("module.",)
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


_COHEN = ("state_dict", ("1.module.", "1."))
_CAA = (None, ("module.model.", "model.", "1."))
_CIFAR_MEAN, _IMAGENET_MEAN = (0.4914, 0.4822, 0.4465), (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
PRESETS = {
    "cohen-mnist": Preset(*_COHEN),
    "cohen-cifar10": Preset(*_COHEN, _CIFAR_MEAN, (0.2023, 0.1994, 0.2010)),
    "cohen-imagenet": Preset(*_COHEN, _IMAGENET_MEAN, _IMAGENET_STD),
    "smoothadv-early-cifar10": Preset(*_COHEN, _CIFAR_MEAN),
    "smoothadv-early-imagenet": Preset(*_COHEN, _IMAGENET_MEAN),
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


def read_file(path: str | Path) -> Mapping[str, Any]:
    """Read a PyTorch or safetensors file on to the CPU, without running any code that it holds."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"checkpoint {path} does not exist")
    check_intact(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(f"checkpoint {path} holds Python objects that could run code when loaded") from error
        raise InputError(f"checkpoint {path} is truncated or is no checkpoint: {one_line(error, 120)}") from error
    if not isinstance(content, Mapping):
        raise InputError(f"checkpoint {path} holds a {type(content).__name__}, not a dictionary of weights")
    return content


def load_weights(network: nn.Module, path: str | Path, preset: Preset) -> None:
    """Load the file at `path` into `network`, strictly."""
    content = read_file(path)
    state = content.get(preset.entry) if preset.entry else content
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        wanted = f"a state dict under {preset.entry!r}" if preset.entry else "a plain state dict"
        raise InputError(
            f"{path} is not {wanted}: it holds {_few(list(content))}. Name the preset of the code that wrote it "
            f"({', '.join(PRESETS)}), or use --ckpt_path for a certgap checkpoint"
        )
    if state.keys() != network.state_dict().keys():
        prefix = next((p for p in preset.prefixes if all(key.startswith(p) for key in state)), "")
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    check_fits(network, state, str(path))
    network.load_state_dict(dict(state))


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
