"""Hashes of weights, and of the code that a network, a certifier or an attack would run.

The code is followed through live objects, so a class from a notebook counts like one from a file: from each function
to the functions, classes and constants that it names, and from each object to the attributes that this code reads.
Installed libraries are named, and not entered. Nothing here depends on the device or the process.
"""

import hashlib
import inspect
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from importlib import import_module
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certgap.attacks import Attack
from certgap.runs import bytecode
from certgap.runs.libraries import home_of, is_foundation, own_source, release

_DEVICE = re.compile(r"(cpu|cuda|mps)(:\d+)?")
_METHOD = re.compile(r"\w\.(?!__)\w+$")  # of a class, and not one that Python calls unnamed
_PRINTABLE = (Number, bytes, range, slice, Enum, PurePath, torch.dtype, np.dtype)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_EVERY_MODULE = frozenset(vars(nn.Module()))
#: An attribute's name, and the module whose code changes it.
_State = set[tuple[str, str]]


def hash_weights(network: nn.Module) -> str:
    """SHA-256 of the parameters, the buffers, and any other tensors of the state, such as quantised weights."""
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    seen = set(map(id, tensors.values()))
    for name, value in network.state_dict(keep_vars=True).items():
        for number, part in enumerate(value if isinstance(value, tuple) else [value]):
            if isinstance(part, Tensor) and id(part) not in seen:
                tensors[f"{name}.{number}"] = part
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(_bytes(tensor))
    return digest.hexdigest()


def hash_code(*roots: object) -> str:
    """SHA-256 of the code and values that `roots` reach. The weights of a root are left to `hash_weights`.

    What that code itself changes, such as a counter or a cache, is left out: it differs once the code has run.
    """
    walk = _Walk(roots, set())
    if state := walk.changed & walk.visited:
        walk = _Walk(roots, state)
    return hashlib.sha256("\n".join(walk.lines).encode(errors="backslashreplace")).hexdigest()


def _bytes(tensor: Tensor) -> memoryview:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


class _Walk:
    """Describes the roots in `lines`, without the names in `state`."""

    def __init__(self, roots: tuple[object, ...], state: _State) -> None:
        self.lines: list[str] = []
        self.changed: _State = set()
        self.visited: _State = set()
        self._state, self._read = state, {"forward", "propose", "bind"}
        #: What each method changes. This counts only if some code calls it, and so not for a setter of the user's.
        self._changed_by: list[tuple[str, _State]] = []
        self._seen: dict[int, tuple[int, object]] = {}  # holding an object keeps its id from being used again
        self._open: set[int] = set()
        self._weighed = {id(part) for root in roots if isinstance(root, nn.Module) for part in root.modules()}
        #: Members that count only once some code is seen to read them, with the modules that could change them.
        self._waiting: list[tuple[dict[str, Any], set[str]]] = []
        self._value(roots)
        done = -1
        while done < len(self.lines):
            done = len(self.lines)
            for number, (members, homes) in enumerate(self._waiting):
                for name in sorted(members.keys() & self._read):
                    self._member(name, members.pop(name), homes, f"{number}.")
        self.changed.update(*(changed for method, changed in self._changed_by if method in self._read))

    def _member(self, name: str, value: object, homes: set[str], owner: str = "") -> None:
        keys = {(name, home) for home in homes}
        self.visited |= keys
        if not keys & self._state:
            self.lines.append(f"{owner}{name} =")
            self._value(value)

    def _value(self, value: Any) -> None:
        if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
            self.lines.append("a device")
        elif value is None or isinstance(value, (str, *_PRINTABLE)):
            self.lines.append(repr(int(value) if isinstance(value, float) and value.is_integer() else value))
        elif isinstance(value, np.ndarray | np.generic):
            self._value(value.tolist() if value.dtype.hasobject else (value.shape, value.dtype, _sha(value.tobytes())))
        elif isinstance(value, Tensor):
            self.lines.append(f"{list(value.shape)} {value.dtype} {_sha(_bytes(value))}")
        elif isinstance(value, set | frozenset):
            self.lines += sorted(re.sub(r" at 0x\w+", "", repr(item)) for item in value)
        elif isinstance(value, list | tuple | Mapping):
            if id(value) not in self._open and value is not os.environ:
                self._open.add(id(value))
                self.lines.append(f"{len(value)} items")
                for item in value.items() if isinstance(value, Mapping) else value:
                    self._value(item)
                self._open.remove(id(value))
        elif id(value) in self._seen:
            self.lines.append(f"object {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._object(value)

    def _object(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, ModuleType):
            self.lines.append(f"module {value.__name__} {release(value.__name__)}")
            if not is_foundation(value.__name__):
                self._waiting.append((_without_dunders(vars(value)), {value.__name__}))
        elif isinstance(value, nn.Module):
            self._network(value)
        elif isinstance(value, SimpleNamespace | Namespace):  # a script's options, its devices among them
            self._waiting.append((dict(vars(value)), set()))
        elif (parts := _wrapped(value)) is not None:
            self._read |= {value.__name__} if isinstance(value, MethodType) else set()  # as a hook is called
            self._value(parts)
        elif is_foundation(home_of(type(value))):  # a built-in function; or a logger, a generator or a Trainer
            self.lines.append(value.__name__ if inspect.isroutine(value) else type(value).__qualname__)
        else:
            self._class(type(value))
            members, homes = _attributes(value), _homes(type(value))
            if not isinstance(value, Attack):
                self._waiting.append((members, homes))
                return
            for name in sorted(members):  # its settings, and any network or code that it holds
                if not name.startswith("_") or isinstance(members[name], nn.Module | Attack | FunctionType):
                    self._member(name, members[name], homes)

    def _function(self, function: FunctionType) -> None:
        home, code = function.__globals__.get("__name__", ""), function.__code__
        used = bytecode.names(code)
        self._read |= used.attributes
        changed = {(name, home) for name in used.changed}
        if _METHOD.search(code.co_qualname):
            self._changed_by.append((code.co_name, changed))
        elif code.co_name not in ("__init__", "__post_init__"):
            self.changed |= changed
        if (library := release(home)) is not None:
            self.lines.append(f"{function.__qualname__} {library}")
            self._value(getattr(function, "__wrapped__", None))  # as under `torch.no_grad()`
            return
        self.lines.append(bytecode.digest(code, function.__doc__))
        self._value((function.__defaults__, function.__kwdefaults__))
        variables = {name: function.__globals__[name] for name in used.variables if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[name] = cell.cell_contents
        for name in used.imports:
            if home.startswith("certgap."):
                variables[f"import {name}"] = own_source(name) if name.startswith("certgap.") else None
            elif not is_foundation(name):
                with suppress(ImportError):
                    variables[f"import {name}"] = import_module(name, function.__globals__.get("__package__"))
        for name, value in sorted(_without_dunders(variables).items()):
            self._member(name, value, {home})

    def _class(self, kind: type) -> None:
        """Of a network or a library's class, only what is called counts: not a `training_step`, for one."""
        is_network = issubclass(kind, nn.Module)
        for base in kind.__mro__:
            library = release(home := home_of(base))
            self.lines.append(f"class {base.__qualname__} {library}")
            is_layer = is_network and base is not nn.Module and home.startswith("torch.")
            if (id(base) in self._seen and base is not kind) or (is_foundation(home) and not is_layer):
                continue
            self._seen.setdefault(id(base), (len(self._seen), base))
            members, homes = _without_dunders(vars(base)), _homes(kind)
            special = {name: value for name, value in vars(base).items() if name not in members and name != "__repr__"}
            special = {name: value for name, value in special.items() if isinstance(value, FunctionType)}
            if is_network or library is not None:
                self._waiting.append((members, homes))
                now = {name: value for name, value in special.items() if name == "__call__"}
            else:
                now = members | special
            for name in sorted(now):
                self._member(name, now[name], homes)

    def _network(self, network: nn.Module) -> None:
        if any(home.startswith("torchmetrics.") for home in _homes(type(network))):
            return
        if id(network) not in self._weighed:
            self._weighed |= set(map(id, network.modules()))
            self.lines.append(hash_weights(network))
        if isinstance(network, torch.jit.ScriptModule):
            self._value(list(_script(network)))
        else:
            self._value(type(network))
            own = vars(network)
            self._value([list(own[hooks].values()) for hooks in _HOOKS])
            # Pruning and spectral normalisation keep a `weight` that each pass works out anew from `weight_orig`.
            derived = {name.rpartition("_")[0] for name in own["_parameters"] if name.endswith(("_orig", "_g"))}
            members = {name: own[name] for name in own.keys() - _EVERY_MODULE - derived}
            members |= {"hparams": own["_hparams"]} if "_hparams" in own else {}
            self._waiting.append((members, _homes(type(network))))
        self._value(dict(network._modules.items()))  # unlike `children`, with a layer that is used twice


def _script(network: Any) -> Iterator[object]:
    """TorchScript's code, without the numbers that it gives to classes, and the values that the code names."""
    with suppress(AttributeError, RuntimeError):  # a container has no code
        code, constants = network.code_with_constants
        yield re.sub(r"___torch_mangle_\d+\.|__torch__[\w.]*", "", code)
        yield constants.const_mapping
        values = {name: getattr(network, name, None) for name in sorted(set(re.findall(r"self\.(\w+)", code)))}
        yield {name: value for name, value in values.items() if name != "training" and not callable(value)}


def _wrapped(value: Any) -> object:
    """What a wrapper from Python's library holds, or None."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property | cached_property):
        return value.fget if isinstance(value, property) else value.func
    return getattr(value, "__wrapped__", None) if is_foundation(home_of(type(value))) else None


def _attributes(value: object) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    members = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return {k: v for k, v in members.items() if not isinstance(getattr(type(value), k, None), cached_property)}


def _without_dunders(members: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if not (name.startswith("__") and name.endswith("__"))}


def _homes(kind: type) -> set[str]:
    return set(map(home_of, kind.__mro__))


def _sha(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
