"""Recording the ATen operators that a network applies to one image.

Tensors are followed by their memory. So views need no rules, and a change in place reaches every alias.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from certgap.errors import InputError

#: These read only their operand's shape and type.
_CONSTANTS = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
#: These hand values to Python without any operator.
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__"}
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]


class Strided(NamedTuple):
    """Where a tensor's values lie in its memory."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Strided":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


class Place(NamedTuple):
    """The innermost layer that was running, and the innermost line outside PyTorch."""

    layer: nn.Module | None
    line: str | None

    def refusal(self, what: str, network: nn.Module) -> InputError:
        names = [f"network.{name}".rstrip(".") for name, layer in network.named_modules() if layer is self.layer]
        where = [f" in {name} ({type(self.layer).__name__})" for name in names[:1]]
        where += [f" at {self.line}"] if self.line else []
        return InputError(f"bounds cannot pass through {what}{','.join(where)}")


@dataclass(frozen=True, eq=False)
class Call:
    """An operator whose operands depend on the image, as `View`s. The image itself is a call without an operator."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Its first result. No rule covers another.
    result: Strided
    place: Place


@dataclass(frozen=True)
class View:
    """A tensor in the memory that `call` wrote last."""

    call: Call
    strided: Strided


def record(network: nn.Module, image: Tensor) -> tuple[list[Call], Any]:
    """Run the network on a batch of one image. Gives the calls in order, and its output, as a `View` if it is one."""
    recorder = _Recorder(network, image := image.detach().clone(memory_format=torch.contiguous_format))
    with _ExportGuard(recorder), recorder:
        output = network(image)
    return recorder.calls, recorder.operand(output) if isinstance(output, Tensor) else output


def _place() -> Place:
    layer, line, frame = None, None, sys._getframe()
    while frame.f_code is not record.__code__ and frame.f_back and not (layer is not None and line):
        file = frame.f_code.co_filename
        if not line and file != __file__ and not file.startswith(_TORCH):
            line = f"{file}:{frame.f_lineno}"
        if layer is None and frame.f_code.co_name == "_call_impl":
            layer = frame.f_locals["self"]
        frame = frame.f_back
    return Place(layer, line)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


class _Recorder(TorchDispatchMode):
    def __init__(self, network: nn.Module, image: Tensor) -> None:
        super().__init__()
        self.network, self.calls = network, [Call(None, (), {}, Strided.of(image), Place(None, None))]
        #: By memory, its last writer and a tensor that keeps it from being reused.
        self.written = {_memory(image): (self.calls[0], image)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler, which takes seconds

    def operand(self, tensor: Tensor) -> Tensor | View:
        found = self.written.get(_memory(tensor))
        return View(found[0], Strided.of(tensor)) if found else tensor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise _place().refusal(f"the random operation `{name}`", self.network)
        operands, keywords = tree_map_only(Tensor, self.operand, (args, kwargs))
        follows = any(isinstance(leaf, View) for leaf in tree_leaves((operands, keywords)))
        if not follows or name in _CONSTANTS or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        writes = operator._schema.is_mutable
        if writes and isinstance(operands[0], Tensor):
            operands = (operands[0].clone(), *operands[1:])
        result = operator(*args, **kwargs)
        if not (tensors := [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]):
            what = "a Python value that depends on the image" if name == "_local_scalar_dense" else f"`{name}`"
            raise _place().refusal(what, self.network)
        for number, tensor in enumerate(tensors):
            if writes or _memory(tensor) not in self.written:
                label = f"a further result of `{name}`" if number else operator
                self.calls.append(Call(label, operands, keywords, Strided.of(tensor), _place()))
                self.written[_memory(tensor)] = self.calls[-1], tensor
        return result


class _ExportGuard(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _EXPORTS and isinstance(self.recorder.operand(args[0]), View):
            raise _place().refusal(f"`{name}`", self.recorder.network)
        return function(*args, **kwargs or {})
