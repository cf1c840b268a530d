"""A network as a graph of operations on one image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certgap.certification.bounds.operations import (
    Activation,
    Affine,
    Conv,
    Gather,
    Linear,
    MaxPool,
    Operation,
    Relu,
    Reshape,
    Scale,
    Sum,
    Weighted,
)

#: From an operation's position, the operation and one input of ones, to its norm in L2.
OperatorNorm = Callable[[int, Affine, Tensor], Tensor | float]


def upper_bound(position: int, operation: Affine, ones: Tensor) -> float:
    """The `OperatorNorm` of a certificate."""
    return float(operation.lipschitz(ones, 2))


class Node(NamedTuple):
    """An operation, the positions of the nodes that it reads, and the shape of its output for one image."""

    operation: Operation | None
    inputs: tuple[int, ...]
    shape: torch.Size


@dataclass(frozen=True, eq=False)
class Graph:
    """Each node reads earlier ones. The first is the image, without an operation, and the last gives the logits."""

    nodes: Sequence[Node]
    #: What the walks over this graph have worked out about its shapes.
    cache: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each node, the rising positions of the nodes that read it."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for position, node in enumerate(self.nodes):
            for source in node.inputs:
                readers[source].append(position)
        return readers

    def steps(self, *held: dict[int, Any]) -> Iterator[tuple[int, Node]]:
        """Each operation in turn. Afterwards, the entries of `held` that no later one reads are dropped."""
        for position, node in enumerate(self.nodes[1:], 1):
            yield position, node
            for source in node.inputs:
                for values in held if self.readers[source][-1] == position else ():
                    values.pop(source, None)

    def values(self, images: Tensor) -> list[Tensor]:
        """The output of each node."""
        values = [images]
        for _, (operation, inputs, _) in self.steps():
            x = values[inputs[0]]
            assert operation is not None
            values.append(x + values[inputs[1]] if isinstance(operation, Sum) else operation.apply(x))
        return values

    def lipschitz(self, image: Tensor, norm_of: OperatorNorm = upper_bound) -> list[Any]:
        """For each node, at least its Lipschitz constant in L2, if `norm_of` bounds each operator's from above.

        `image` gives only the type and the device.
        """
        constants: list[Any] = [1.0]
        for position, (operation, inputs, _) in self.steps():
            constant = sum(constants[source] for source in inputs)
            if isinstance(operation, Affine):
                constant = constant * norm_of(position, operation, image.new_ones(1, *self.nodes[inputs[0]].shape))
            constants.append(constant * (operation.lipschitz if isinstance(operation, Activation) else 1))
        return constants

    def float(self) -> "Graph":
        """The same graph in float32."""

        def cast(operation: Any) -> Any:
            tensors = {name: value for name, value in vars(operation).items() if isinstance(value, Tensor)}
            return replace(operation, **{name: t.float() for name, t in tensors.items() if t.is_floating_point()})

        return Graph([self.nodes[0], *(node._replace(operation=cast(node.operation)) for node in self.nodes[1:])])


class Builder:
    """Makes a graph, node by node. Constant factors and rearrangements fold into the weights beside them."""

    def __init__(self, shape: torch.Size) -> None:
        self.nodes = [Node(None, (), shape)]

    def add(self, operation: Operation, inputs: Sequence[int], shape: Sequence[int]) -> int:
        """Append a node as it is, and give its position."""
        self.nodes.append(Node(operation, tuple(inputs), torch.Size(shape)))
        return len(self.nodes) - 1

    def reshape(self, source: int, shape: Sequence[int]) -> int:
        if isinstance(self.nodes[source].operation, Reshape):
            source = self.nodes[source].inputs[0]
        shape = torch.Size(shape)
        return source if self.nodes[source].shape == shape else self.add(Reshape(shape), [source], shape)

    def scale(self, source: int, factor: Tensor | None, bias: Tensor | None) -> int:
        """`factor · source + bias`. Either may be None."""
        earlier, inputs, shape = self.nodes[source]
        if factor is None:
            if bias is None:
                return source
            if isinstance(earlier, Scale | Weighted):
                return self.add(replace(earlier, bias=_plus(earlier.bias, bias)), inputs, shape)
            factor = bias.new_ones([1] * len(shape))
        if isinstance(earlier, Scale):
            folded: Affine = replace(earlier, factor=earlier.factor * factor)
        elif isinstance(earlier, Weighted) and factor.shape[1:].numel() == 1:
            folded = replace(earlier, weight=earlier.weight * factor.view(-1, *[1] * (earlier.weight.ndim - 1)))
        else:
            return self.add(Scale(factor, bias=bias), [source], shape)
        moved = None if earlier.bias is None else earlier.bias * factor
        return self.add(replace(folded, bias=_plus(moved, bias)), inputs, shape)

    def linear(self, source: int, weight: Tensor) -> int:
        bias = None
        while isinstance(earlier := (node := self.nodes[source]).operation, Scale | Reshape | Gather):
            if earlier.bias is not None:
                bias = _plus(bias, weight @ earlier.bias.expand(node.shape).flatten())
            source = node.inputs[0]
            weight = earlier.pull(weight.unflatten(1, node.shape), self.nodes[source].shape).flatten(1)
        return self.add(Linear(weight, bias=bias), [source], weight.shape[:1])

    def conv(self, source: int, conv: Conv, shape: Sequence[int]) -> int:
        earlier, inputs, before = self.nodes[source]
        if isinstance(earlier, Scale) and earlier.factor.shape[1:].numel() == 1:
            # Padding is not shifted, so the bias becomes a whole map.
            moved = None if earlier.bias is None else conv.linear(earlier.bias.expand(1, *before))[0]
            factors = earlier.factor.expand(before[0], 1, 1).reshape(conv.groups, 1, -1, 1, 1)
            weight = (conv.weight.unflatten(0, (conv.groups, -1)) * factors).flatten(0, 1)
            return self.conv(inputs[0], replace(conv, weight=weight, bias=_plus(moved, conv.bias)), shape)
        if isinstance(earlier, Gather) and earlier.repeats and self.nodes[inputs[0]].shape == (1, *before[1:]):
            # Copies of one channel move together.
            return self.conv(inputs[0], replace(conv, weight=conv.weight.sum(1, keepdim=True), groups=1), shape)
        return self.add(conv, [source], shape)

    def graph(self, output: int) -> Graph:
        """The nodes that lead to `output`."""
        needed = {0, output}
        for position in range(output, 0, -1):
            needed.update(self.nodes[position].inputs if position in needed else ())
        places = {old: new for new, old in enumerate(sorted(needed))}
        kept = (self.nodes[old] for old in places)
        return Graph([node._replace(inputs=tuple(places[source] for source in node.inputs)) for node in kept])


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def pooling_as_relus(graph: Graph, image: Tensor) -> Graph:
    """The same function with `max(a, b) = a + relu(b − a)`, for branching to split. `image` gives type and device."""
    builder, places = Builder(graph.nodes[0].shape), [0]
    for _, (operation, inputs, shape) in graph.steps():
        assert operation is not None
        if not isinstance(operation, MaxPool):
            places.append(builder.add(operation, [places[source] for source in inputs], shape))
            continue
        source = places[inputs[0]]
        # ReLU commutes with the maximum, and has fewer inputs after it.
        rectified = isinstance(builder.nodes[source].operation, Relu)
        source = builder.nodes[source].inputs[0] if rectified else source
        taps = _taps(operation, builder.nodes[source].shape, shape, image.device)
        terms = [builder.add(Gather(tap), [source], shape) for tap in taps]
        while len(terms) > 1:
            first, second, *terms = terms
            negated = builder.add(Scale(image.new_full((1, 1, 1), -1)), [first], shape)
            excess = builder.add(Relu(), [builder.add(Sum(), [second, negated], shape)], shape)
            terms.append(builder.add(Sum(), [first, excess], shape))
        places.append(builder.add(Relu(), terms, shape) if rectified else terms[0])
    return builder.graph(places[-1])


def _taps(pool: MaxPool, before: torch.Size, after: torch.Size, device: torch.device) -> list[Tensor]:
    """`Gather`'s sources for each tap of the kernel. One that lies in the padding repeats a tap of its window."""
    places = []
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*pool.slide, strict=True)):
        taps = dilation * torch.arange(kernel, device=device)[:, None]
        taps = taps + stride * torch.arange(after[axis + 1], device=device) - padding
        inside = (taps >= 0) & (taps < before[axis + 1])
        places.append(taps.where(inside, (taps * inside).amax(0)))
    channels = 1 + before[1:].numel() * torch.arange(before[0], device=device).view(-1, 1, 1)
    return [channels + down[:, None] * before[2] + across for down in places[0] for across in places[1]]
