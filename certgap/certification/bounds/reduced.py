"""A ReLU network on one ball, reduced to its unstable neurons.

A ReLU whose sign is settled is linear. So the input z of each other one is an affine function of the change δ of the
image, and of the outputs h of earlier unstable ReLUs. Robust networks have few of those.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from certgap.certification.bounds.backward import passes, substitute
from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.matrices import Matrix, both_ways, in_float32
from certgap.certification.bounds.operations import Relu
from certgap.certification.bounds.patches import Layout
from certgap.execution.hardware import is_accelerator
from certgap.geometry import Norm, room

#: The most weights of a reduced network. Each takes 12 bytes in its two precisions, and up to 20 while it is built. A
#: search holds two networks while it builds a third, which makes about 2.3 GiB.
MAX_WEIGHTS = 3 << 24
#: The values in one vector for each problem of a batch, on a CPU and on a GPU.
BATCH_VALUES, GPU_BATCH_VALUES = 1 << 17, 1 << 24
#: By the position of each ReLU, the bounds on its input for a batch of one image.
Bounds = dict[int, tuple[Tensor, Tensor]]


class Block(NamedTuple):
    """The rows of z that one layer holds, as the product of `matrix` with δ and the h of all earlier rows."""

    rows: slice
    matrix: Matrix
    transposed: Matrix


@dataclass(frozen=True, eq=False)
class Reduced:
    """z holds the unstable neurons in order, and then the margins. Vectors are columns, shaped (values, 1)."""

    blocks: Sequence[Block]
    #: The same in float32. Every copy shares both.
    rough_blocks: Sequence[Block]
    bias: Tensor
    #: The bounds on the unstable neurons.
    lower: Tensor
    upper: Tensor
    norm: Norm
    radius: Tensor
    #: The least and the largest δ.
    down: Tensor
    up: Tensor
    #: By the position of each ReLU, the flat positions of its unstable neurons.
    neurons: dict[int, Tensor]

    @property
    def pixels(self) -> int:
        return len(self.down)

    @property
    def size(self) -> int:
        """The number of unstable neurons."""
        return len(self.lower)

    @property
    def batch(self) -> int:
        """The problems that are searched at once."""
        values = GPU_BATCH_VALUES if is_accelerator(self.bias.device) else BATCH_VALUES
        return 32 * min(max(values // (self.size + self.pixels) // 32, 2), 256)

    def copy(self) -> "Reduced":
        """The same network, with bounds of its own."""
        return replace(self, lower=self.lower.clone(), upper=self.upper.clone())

    @cached_property
    def rough(self) -> "Reduced":
        """The same in float32, for searching. `tighten` keeps it up to date."""
        vectors = {name: getattr(self, name).float() for name in ("bias", "lower", "upper", "radius", "down", "up")}
        return replace(self, blocks=self.rough_blocks, **vectors)

    def tighten(self, rows: Tensor, lower: Tensor, upper: Tensor) -> None:
        """Narrow the bounds on some neurons, in place."""
        self.lower[rows, 0] = torch.maximum(self.lower[rows, 0], lower)
        self.upper[rows, 0] = torch.minimum(self.upper[rows, 0], upper)
        self.rough.lower.copy_(self.lower)
        self.rough.upper.copy_(self.upper)

    def narrowed(self, bounds: Bounds) -> Bounds:
        """The bounds that this network was made from, with what `tighten` has gained."""
        narrowed, first = dict(bounds), 0
        for position, neurons in self.neurons.items():
            rows, first = slice(first, first + len(neurons)), first + len(neurons)
            lower, upper = (side.clone(memory_format=torch.contiguous_format) for side in bounds[position])
            lower.view(-1)[neurons], upper.view(-1)[neurons] = self.lower[rows, 0], self.upper[rows, 0]
            narrowed[position] = lower, upper
        return narrowed


def reduce(
    graph: Graph, image: Tensor, radius: Tensor, norm: Norm, bounds: Bounds, label: Tensor, rivals: Tensor
) -> Reduced | None:
    """The margins of `label` over `rivals`, around a batch of one image; or None if that takes over `MAX_WEIGHTS`."""
    assert all(isinstance(graph.nodes[position].operation, Relu) for position in bounds)
    # A bound that is NaN settles nothing.
    neurons = {at: (~((lower >= 0) | (upper <= 0))).flatten().nonzero()[:, 0] for at, (lower, upper) in bounds.items()}
    pixels, size = image.numel(), sum(map(len, neurons.values()))
    if (size + len(rivals)) * pixels + size * (size / 2 + len(rivals)) > MAX_WEIGHTS:
        return None
    # The column of each value in a matrix. Column 0 takes the coefficients that have none, and is dropped.
    columns, first = {0: 1 + torch.arange(pixels, device=image.device).view_as(image)}, 1 + pixels
    for position, chosen in neurons.items():
        columns[position] = torch.zeros(bounds[position][0].shape, dtype=torch.long, device=image.device)
        columns[position].view(-1)[chosen] = first + torch.arange(len(chosen), device=image.device)
        first += len(chosen)
    active = {position: (lower >= 0).to(image.dtype) for position, (lower, _) in bounds.items()}
    blocks: list[Block] = []
    biases: list[Tensor] = []

    def add_block(node: int, chosen: Tensor, less: Tensor | None = None) -> None:
        first = blocks[-1].rows.stop if blocks else 0
        matrix = image.new_zeros(len(chosen), 1 + pixels + first)

        def collect(position: int, rows: Tensor, layout: Layout) -> None:
            matrix[part].scatter_add_(1, layout.take(columns[position]).expand_as(rows).flatten(1), rows.flatten(1))

        def through(position: int, rows: Tensor, after: Layout, before: Layout) -> tuple[Tensor, None]:
            collect(position, rows, after)
            return rows * after.take(active[position]), None

        for part in passes(graph, node, len(chosen), image.device):
            picked = torch.zeros_like(chosen[part]), chosen[part], image.new_ones(len(chosen[part]))
            rows, layout, constant = substitute(graph, node, *picked, through, None if less is None else less[part])
            collect(0, rows, layout)
            biases.append(constant + matrix[part, 1 : 1 + pixels] @ image.flatten())
        blocks.append(Block(slice(first, first + len(chosen)), *both_ways(matrix[:, 1:])))

    for position, chosen in neurons.items():
        if len(chosen):
            add_block(graph.nodes[position].inputs[0], chosen)
    add_block(len(graph.nodes) - 1, label.expand(len(rivals)), rivals)
    lower, upper = (
        torch.cat([image.new_zeros(0), *(bounds[at][side].flatten()[chosen] for at, chosen in neurons.items())])
        for side in (0, 1)
    )
    down, up = (side.reshape(-1, 1) for side in room(image, radius))
    rough, bias = [Block(rows, *in_float32(*matrices)) for rows, *matrices in blocks], torch.cat(biases)
    return Reduced(blocks, rough, bias[:, None], lower[:, None], upper[:, None], norm, radius, down, up, neurons)
