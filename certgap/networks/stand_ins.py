"""Reading past the settings that a checkpoint holds beside its weights, without importing or running any of them."""

import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

#: Pickle rebuilds these by a call, which a stand-in can ignore: paths, NumPy scores, durations and the like.
_VALUES = ("pathlib.", "numpy.", "datetime.", "collections.", "functools.partial", "types.SimpleNamespace")


class _Object:
    """Takes the place of an instance that pickle fills with attributes. A file that calls its class is refused."""

    def __new__(cls, *_: Any) -> "_Object":
        return super().__new__(cls)

    def __init__(self, *_: Any) -> None:
        raise UnpicklingError("the file calls a GLOBAL")

    def __setstate__(self, _: Any) -> None:
        pass


class _Value(_Object):
    def __init__(self, *_: Any) -> None:
        pass


def stand_ins(path: Path) -> torch.serialization.safe_globals:
    """A context in which `torch.load(path, weights_only=True)` puts an empty object for each that it would refuse."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    return torch.serialization.safe_globals([(_Value if name.startswith(_VALUES) else _Object, name) for name in names])
