"""A stand-in for a GPU: tensors that say they are on the meta device, and keep their values on the CPU.

It counts the operators that run on it and the times that the host waits for it, and refuses to mix devices.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from certgap.certification.bounds.recording import leaves, mapped

DEVICE, CPU, aten = torch.device("meta"), torch.device("cpu"), torch.ops.aten
READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = cls._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("the stand-in device is used outside its context")

    def __repr__(self):
        return f"Remote({self.held})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def tolist(self):
        return self.cpu().tolist()


@dataclass
class Usage:
    operators: Counter = field(default_factory=Counter)
    waits: int = 0


class _Operators(TorchDispatchMode):
    def __init__(self, usage, float64):
        super().__init__()
        self.usage, self.float64 = usage, float64

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would cost more than the operators

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operator.overloadpacket
        tensors = leaves(torch.Tensor, (args, *kwargs.values()))
        remote = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, Remote)}
        stays = kwargs["device"] == DEVICE if kwargs.get("device") else bool(remote)
        if not (remote or stays):
            return operator(*args, **kwargs)
        crosses = stays != bool(remote) and name is aten._to_copy
        from_host = any(tensor.ndim and not isinstance(tensor, Remote) for tensor in tensors)
        if from_host and not crosses and name is not aten.copy_ and not (name in INDEXING and args[0].is_meta):
            raise RuntimeError(f"{operator} got tensors on two devices")
        masked = name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.usage.waits += crosses or from_host or masked or name in READS
        self.usage.operators[operator] += 1

        if kwargs.get("device"):
            kwargs["device"] = CPU
        args, values = mapped(Remote, attrgetter("held"), (args, list(kwargs.values())))
        result = operator(*args, **dict(zip(kwargs, values, strict=True)))

        def send(value):
            if value.dtype == torch.float64 and not self.float64:
                raise TypeError(f"{operator} gives float64, which this device does not have")
            if operator._schema.is_mutable and id(value) in remote:
                return remote[id(value)]
            sent = Remote(value)
            for given in remote.values():
                if torch._C._is_alias_of(value, given.held):  # a view shares its memory, as on a real device
                    torch._functionalize_unsafe_set(sent, given)
            return sent

        return mapped(torch.Tensor, send, result) if stays else result


class _Uploads(TorchFunctionMode):
    """Python's values would be dropped on their way to the meta device, before any operator sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if function is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if function is torch.Tensor.__setitem__ and args[0].is_meta and not isinstance(args[2], torch.Tensor):
            return function(*args[:2], args[0].new_full((), args[2]))
        if function is torch.Tensor.__getitem__ and isinstance(args[1], list):
            return function(args[0], torch.tensor(args[1]))
        return function(*args, **kwargs)


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)

    def __init__(self, device=None):
        pass


@contextmanager
def stand_in(float64=True):
    """Make `DEVICE` work, and give its `Usage`. Without `float64` it refuses that type, as MPS does."""
    usage, autocast = Usage(), torch.autocast
    with (
        patch("torch.Generator", _Generator),
        patch("torch.autocast", lambda _, **options: autocast("cpu", **options)),
        patch("torch.__future__._overwrite_module_params_on_conversion", True),
        _Operators(usage, float64),
        _Uploads(),
    ):
        yield usage
