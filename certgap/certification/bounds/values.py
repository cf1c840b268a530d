"""Values that depend on the image, as nodes of a growing graph: how they are viewed, moved, joined and scaled."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.certification.bounds.graph import Builder
from certgap.certification.bounds.operations import (
    Gather,
    Operation,
    Reshape,
    Sum,
)
from certgap.certification.bounds.recording import Call, View, leaves

#: Tables of positions on a device, by their values on the host.
Uploads = dict[Any, Tensor]


class NoRuleError(Exception):
    def __init__(self, what: str, call: Call | None = None) -> None:
        self.what, self.call = what, call


class Value(NamedTuple):
    """A node, and the shape in which the network sees its output. That includes the batch of one, if it has any."""

    node: int
    shape: torch.Size


Operand = Any  # a `Value`, a constant tensor or a number


def node_shape(shape: Sequence[int]) -> torch.Size:
    """The shape of a node."""
    return torch.Size(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape or [1])


def positions(shape: torch.Size, first: int = 1) -> Tensor:
    """Flat positions, counted from 1. They are floats, which every operator takes."""
    return torch.arange(first, first + shape.numel(), dtype=torch.float64, device="cpu").view(shape)


class Values:
    """The result of each call so far, on a batch of one image."""

    def __init__(self, source: Call, image: Tensor, uploads: Uploads) -> None:
        self.builder, self.image, self.uploads = Builder(image.shape[1:]), image, uploads
        self.values, self.call = {source: Value(0, image.shape)}, source
        #: For the node of each `Gather`, the value that it reads, and its sources.
        self.gathered: dict[int, tuple[Value, Tensor]] = {}

    @property
    def shape(self) -> torch.Size:
        """That of the present call's result."""
        return self.call.result.shape

    def value(self, view: View) -> Value:
        whole, written, read = self.values[view.call], view.call.result, view.strided
        if read == written:
            return whole
        ends = (s.offset + sum((n - 1) * step for n, step in zip(*s[:2], strict=True)) for s in (written, read))
        memory = torch.zeros(max(ends) + 1, dtype=torch.float64, device="cpu")
        memory.as_strided(*written[:3]).copy_(positions(written.shape))
        sources = memory.as_strided(*read[:3])
        if read.dtype != written.dtype:
            raise NoRuleError(f"a view as {read.dtype}", view.call)
        if not sources.all():
            raise NoRuleError("a change in place of part of a tensor", view.call)
        return self.gather(whole, sources)

    def append(self, operation: Operation, *inputs: Value, shape: torch.Size | None = None) -> Value:
        shape = inputs[0].shape if shape is None else shape
        return Value(self.builder.add(operation, [x.node for x in inputs], node_shape(shape)), shape)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return Value(self.builder.reshape(x.node, node_shape(shape)), torch.Size(shape))

    def origin(self, x: Value) -> tuple[Value, Tensor]:
        """The value of which x is a rearrangement, and the positions there of x's values, in x's shape."""
        operation, inputs, _ = self.builder.nodes[x.node]
        node = inputs[0] if isinstance(operation, Reshape) else x.node
        root, sources = self.gathered.get(node) or (Value(node, self.builder.nodes[node].shape), positions(x.shape))
        return root, sources.reshape(x.shape)

    def gather(self, x: Value, sources: Tensor) -> Value:
        root, earlier = self.origin(x)
        if not torch.equal(earlier, positions(x.shape)) or x.shape.numel() != root.shape.numel():
            x, sources = root, F.pad(earlier.flatten(), (1, 0))[sources.long()]
        if torch.equal(sources.flatten(), positions(x.shape).flatten()):
            return self.reshape(x, sources.shape)
        places = sources.reshape(node_shape(sources.shape))
        whole = places.shape[1:].numel() == x.shape.numel()
        repeats = whole and bool((places.reshape(len(places), -1) == positions(x.shape).flatten()).all())
        moved = self.append(Gather(self.upload(places), repeats), x, shape=sources.shape)
        self.gathered[moved.node] = root, sources
        return moved

    def upload(self, sources: Tensor) -> Tensor:
        if (key := (sources.shape, sources.numpy().tobytes(), self.image.device)) not in self.uploads:
            self.uploads[key] = sources.long().contiguous().to(self.image.device)
        return self.uploads[key]

    def broadcast(self, x: Value) -> Value:
        return x if x.shape == self.shape else self.gather(x, positions(x.shape).expand(self.shape))

    def constant(self, value: Operand, shape: torch.Size) -> Tensor:
        """A number or a tensor that broadcasts to `shape`, in the dimensions of that shape's node."""
        if isinstance(value, Value):
            raise NoRuleError(f"`{self.call.operator.overloadpacket.__name__}` of two values that depend on the image")
        tensor = value.to(self.image) if isinstance(value, Tensor) else self.image.new_full((), value)
        dimensions = len(node_shape(shape))
        return tensor.reshape(([1] * dimensions + list(tensor.shape))[-dimensions:])

    def scale(self, x: Value, factor: Operand, bias: Operand = None) -> Value:
        shift = None if bias is None else self.constant(bias, x.shape)
        times = None if isinstance(factor, int | float) and factor == 1 else self.constant(factor, x.shape)
        return Value(self.builder.scale(x.node, times, shift), x.shape)

    def joined(self, parts: Sequence[Operand], join: Callable[..., Tensor], dim: int) -> Value:
        """The sum of the parts, each padded with zeros to its place. Parts of one value are a rearrangement of it."""
        origins = [self.origin(part) for part in parts if isinstance(part, Value)]
        if len(origins) == len(parts) and len({root for root, _ in origins}) == 1:
            return self.gather(origins[0][0], join([sources for _, sources in origins], dim))
        blanks = [0 * positions(part.shape) for part in parts]
        placed = [
            self.gather(part, join([*blanks[:number], positions(part.shape), *blanks[number + 1 :]], dim))
            for number, part in enumerate(parts)
            if isinstance(part, Value) and part.shape.numel()
        ]
        joined = reduce(lambda first, second: self.append(Sum(), first, second), placed)
        if not leaves(Tensor, parts):
            return joined
        constants = [self.image.new_zeros(part.shape) if isinstance(part, Value) else part for part in parts]
        return self.scale(joined, 1, join(constants, dim))
