"""Telling installed libraries from the code of the user and of certgap."""

import hashlib
import site
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import FunctionType

import certgap

#: A run may go on under another build of these, such as one for a GPU. Their versions are only recorded.
_FOUNDATIONS = frozenset({"torch", "numpy", "scipy", "lightning", "lightning_utilities", "torchmetrics"})


def versions() -> dict[str, str]:
    """The libraries that results can depend on."""
    libraries = ("torch", "torchvision", "lightning", "torchmetrics", "timm", "numpy", "scipy")
    return {"certgap": certgap.__version__} | {name: version(name) for name in libraries}


def is_foundation(module: str | None) -> bool:
    """Whether a module is part of Python, PyTorch or the like."""
    package = (module or "").partition(".")[0]
    return package in _FOUNDATIONS or (package in sys.stdlib_module_names and _file(package).startswith(_python()))


def release(module: str | None) -> str | None:
    """What identifies an installed library's module. None for the code of the user and of certgap."""
    if is_foundation(module):
        return ""
    package, file = (module or "").partition(".")[0], _file(module)
    if package == "certgap" or not file.startswith(_installed()):
        return None
    number = str(getattr(sys.modules.get(package), "__version__", "")).partition("+")[0]  # without `+cpu`
    return f"{number} {_hash_source(file)}"


def home_of(kind: type) -> str:
    """A class's module. One that `exec` or `type` made names a module of Python's, in which it is not."""
    module = kind.__module__
    made = module in ("builtins", "abc", "types") and any(isinstance(v, FunctionType) for v in vars(kind).values())
    return "" if made and getattr(sys.modules[module], kind.__name__, None) is not kind else module


def own_source(module: str) -> str:
    """A hash of one of certgap's modules, or of a package's, which is not imported for it: it may need a GPU."""
    path = Path(certgap.__file__).parent.joinpath(*module.split(".")[1:])
    return " ".join(_hash_source(str(file)) for file in (path.with_suffix(".py"), *sorted(path.glob("*.py"))))


def _file(module: str | None) -> str:
    """A module that is built in, or has no file, is placed with Python's own."""
    return getattr(sys.modules.get(module or ""), "__file__", None) or _python()


@cache
def _python() -> str:
    return str(Path(hashlib.__file__).parent)


@cache
def _installed() -> tuple[str, ...]:
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return tuple(folder for folder in folders if folder.endswith("-packages"))


@cache
def _hash_source(file: str) -> str:
    path = Path(file)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix == ".py" and path.is_file() else ""
