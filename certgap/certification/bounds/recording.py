"""Recording the ATen operators that a network applies to one image.

Tensors are followed by their memory. So views need no rules, and a change in place reaches every alias.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from certgap.errors import InputError, one_line
from certgap.execution.hardware import is_out_of_memory

#: These read only their operand's shape and type.
_CONSTANTS = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
#: These hand values to Python without any operator.
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_"}
#: These read a list of tensors as numbers, and hide the operators by which they do so.
_LIST_READERS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}
_NUMBERS = {"item", "__float__", "__int__", "__index__", "__bool__"}
_PYTHON_VALUE = "a Python value that depends on the image"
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

    #: Or else the words for something that no rule can cover.
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    #: Its first result. No rule covers another.
    result: Strided
    place: Place

    @cached_property
    def views(self) -> list["View"]:
        return leaves(View, (*self.args, *self.kwargs.values()))


@dataclass(frozen=True)
class View:
    """A tensor in the memory that `call` wrote last."""

    call: Call
    strided: Strided


class Recording(NamedTuple):
    """The calls that a network made, in order."""

    network: nn.Module
    calls: list[Call]
    logits: View


def record(network: nn.Module, image: Tensor) -> Recording:
    """Run the network on a batch of one image."""
    # Compiled kernels would hide their operators. Nothing is compiled before the compiler's import, which is slow.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    try:
        # In inference mode, operators would arrive whole. Leaving it turns gradients on.
        with eager, torch.inference_mode(False):
            recorder = _Recorder(network, image := image.detach().clone(memory_format=torch.contiguous_format))
            with _ExportGuard(recorder), recorder:
                output = network(image)
    except (RuntimeError, ValueError, IndexError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"bounds run the network on one image in {image.dtype}, which a cast such as `float()` or a bare "
            f"`squeeze()` can break. It failed: {one_line(error)}"
        ) from error
    if not (isinstance(output, Tensor) and isinstance(logits := recorder.operand(output), View)):
        raise InputError("bounds need a network whose output is one tensor of logits that depend on the image")
    return Recording(network, recorder.calls, logits)


def leaves(kind: type, values: Iterable[Any]) -> list[Any]:
    """The values of one kind in nested lists. Training does this at each step, for which pytrees are too slow."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += leaves(kind, value)
    return found


def mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """A value, or nested lists of values, with the function applied to those of one kind."""
    if isinstance(value, kind):
        return function(value)
    return [mapped(kind, function, item) for item in value] if isinstance(value, list | tuple) else value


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


def memory(tensor: Tensor) -> int:
    """A number that a tensor shares with its views alone."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


class _Traits(NamedTuple):
    name: str
    is_random: bool
    #: The shape of its result may depend on values, and Python can read a shape.
    has_open_shape: bool
    #: It reads no values.
    is_blind: bool
    #: The position and the name of each argument that it changes.
    changes: list[tuple[int, str]]


@cache
def _traits(operator: Any) -> _Traits:
    name, tags, arguments = operator.overloadpacket.__name__, operator.tags, enumerate(operator._schema.arguments)
    return _Traits(
        name,
        is_random=torch.Tag.nondeterministic_seeded in tags,
        has_open_shape=torch.Tag.dynamic_output_shape in tags,
        is_blind=name in _CONSTANTS or torch.Tag.inplace_view in tags,
        changes=[(at, given.name) for at, given in arguments if given.alias_info and given.alias_info.is_write],
    )


class _Recorder(TorchDispatchMode):
    def __init__(self, network: nn.Module, image: Tensor) -> None:
        super().__init__()
        self.network, self.calls = network, [Call(None, [], {}, Strided.of(image), Place(None, None))]
        #: By memory, its last writer and a tensor that keeps it from being reused.
        self.written = {memory(image): (self.calls[0], image)}
        #: The memory of the constants that the calls hold. They are read later, and so must stay as they are.
        self.held: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler, which takes seconds

    def refusal(self, what: str) -> InputError:
        return _place().refusal(what, self.network)

    def follows(self, tensors: Iterable[Tensor]) -> bool:
        """Whether any of them depends on the image."""
        return any(memory(tensor) in self.written for tensor in tensors)

    def operand(self, tensor: Tensor) -> Tensor | View:
        found = self.written.get(memory(tensor))
        return View(found[0], Strided.of(tensor)) if found else tensor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, _traits(operator)
        if traits.is_random:
            raise self.refusal(f"the random operation `{traits.name}`")
        changed = leaves(Tensor, (args[at] if at < len(args) else kwargs.get(key) for at, key in traits.changes))
        if not self.held.isdisjoint(map(memory, changed)):
            raise self.refusal(f"`{traits.name}`, which changes a constant after its use")
        if traits.is_blind or not self.follows(leaves(Tensor, (*args, *kwargs.values()))):
            return operator(*args, **kwargs)
        if traits.has_open_shape and (traits.name != "index" or self.follows(leaves(Tensor, args[1]))):
            raise self.refusal(f"`{traits.name}`, whose choice of values depends on the image")

        operands = mapped(Tensor, self.operand, args)
        outputs = [key for _, key in traits.changes]
        keywords = {key: mapped(Tensor, self.operand, value) for key, value in kwargs.items() if key not in outputs}
        label, constants = operator, leaves(Tensor, operands)
        if changed and isinstance(first := operands[0], Tensor) and first is changed[0]:
            operands[0] = constants[0] = first.clone()  # which autograd does not see from here
            label = (
                "a change in place of a value that is made of trained weights alone" if first.requires_grad else label
            )
        if not torch.is_grad_enabled() and any(constant.requires_grad for constant in constants):
            label = "weights that take gradients, used while gradients are off"
        self.held.update(map(memory, constants))

        result = operator(*args, **kwargs)
        if not (tensors := leaves(Tensor, [result])):
            raise self.refusal(_PYTHON_VALUE if traits.name == "_local_scalar_dense" else f"`{traits.name}`")
        for tensor in tensors:
            if changed or memory(tensor) not in self.written:
                self.calls.append(Call(label, operands, keywords, Strided.of(tensor), _place()))
                self.written[memory(tensor)] = self.calls[-1], tensor
            label = f"a further result of `{traits.name}`"
        return result


class _ExportGuard(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _EXPORTS and self.recorder.follows(leaves(Tensor, args)):
            raise self.recorder.refusal(f"`{name}`")
        if name in _NUMBERS and self.recorder.follows(args[:1]):
            raise self.recorder.refusal(_PYTHON_VALUE)
        if name in _LIST_READERS:
            lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)]
            if self.recorder.follows(leaves(Tensor, lists)):
                raise self.recorder.refusal(_PYTHON_VALUE)
        return function(*args, **kwargs)
