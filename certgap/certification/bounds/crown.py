"""CROWN (Zhang et al., 2018, https://arxiv.org/abs/1811.00866).

Between the bounds on its input, each activation lies between two lines. Substituting these backward bounds any neuron
from below by a linear function of the image, whose least value on the ball within [0, 1] the norm bounds in turn.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from certgap.certification.bounds.backward import Substituted, passes, substitute
from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.operations import Activation, Lines, MaxPool, Relu, Weighted
from certgap.certification.bounds.patches import Layout
from certgap.execution.hardware import is_accelerator
from certgap.geometry import Norm, box, dots, room


def crown_margins(graph: Graph, images: Tensor, radii: Tensor, norm: Norm, classes: Tensor) -> Tensor:
    """Lower bounds on `logit[class] − logit[j]`, never below the interval bounds at any layer."""
    return Relaxation(graph, images, radii, norm).margins(classes)


class Relaxation:
    """Linear bounds of the activations, gathered while interval bounds move forward through the network."""

    def __init__(self, graph: Graph, images: Tensor, radii: Tensor, norm: Norm) -> None:
        self.graph, self.images, self.radii, self.norm = graph, images, radii, norm
        self.room = room(images, radii)
        #: By the position of each activation: the bounds on its input, and its lines between them.
        self.bounds: dict[int, tuple[Tensor, Tensor]] = {}
        self.lines: dict[int, Lines] = {}

    def margins(self, classes: Tensor) -> Tensor:
        """Relax every activation, and bound the margins of each image's class. Shaped (images, classes)."""
        margins = interval_margins(self.graph, self.images, self.radii, self.norm, classes, self._tighten)
        return torch.maximum(margins, self.backward(classes))

    def backward(self, classes: Tensor) -> Tensor:
        """The margins' bounds from one backward pass, once every activation is relaxed."""
        margins = self.images.new_zeros(len(classes), self.graph.nodes[-1].shape.numel())
        others = margins.shape[1] - 1
        pairs = torch.arange(len(classes) * others, device=classes.device)
        owners = pairs // others
        rivals = (classes[owners] + 1 + pairs % others) % margins.shape[1]
        bounds = self._lower(len(self.graph.nodes) - 1, owners, classes[owners], margins.new_ones(len(owners)), rivals)
        margins[owners, rivals] = bounds
        return margins

    def least(self, function: Substituted) -> Tensor:
        """A lower bound on each linear function of the image."""
        rows, layout, constant = function
        if self.norm.order == math.inf:  # the same, in fewer passes over the rows
            centre, width = map(layout.take, self._box)
            return constant + dots(rows, centre) - dots(rows.abs(), width)
        down, up = map(layout.take, self.room)
        reach = self.norm.lowest(rows, down, up, self.radii[layout.owners])[0]
        return constant + dots(rows, layout.take(self.images)) + reach

    def _tighten(self, position: int, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Improve the bounds on an activation's input, and relax it."""
        nodes = self.graph.nodes
        activation, (source,), _ = nodes[position]
        # L∞ intervals are exact after one weighted layer, and substitution gains nothing straight after an activation.
        first = source == 0 or (isinstance(nodes[source].operation, Weighted) and nodes[source].inputs == (0,))
        if not (first and self.norm.order == math.inf) and not isinstance(nodes[source].operation, Activation):
            lower, upper = lower.contiguous(), upper.contiguous()
            lows, highs = lower.view(len(lower), -1), upper.view(len(upper), -1)
            # A ReLU whose sign is settled is linear already, and only a pooling after it has use for its bounds.
            pooled = any(isinstance(nodes[reader].operation, MaxPool) for reader in self.graph.readers[position])
            rectifies = isinstance(activation, Relu)
            open_ = (highs > 0) & (lows < (highs if pooled else 0)) if rectifies else highs > lows
            owners, neurons = open_.nonzero(as_tuple=True)
            if rectifies and not pooled and not is_accelerator(lower.device):
                # Only the sign at the image can be proved, and then the other side is not needed.
                signs = self.clean[source].flatten(1)[owners, neurons].sign().add_(0.5).sign_()
                unsettled = self._narrow(source, lows, highs, owners, neurons, signs) < 0
                self._narrow(source, lows, highs, owners[unsettled], neurons[unsettled], -signs[unsettled])
            else:  # on a GPU, one pass for both sides costs less than a wait and two
                signs = torch.cat([lower.new_ones(len(owners)), lower.new_full((len(owners),), -1)])
                self._narrow(source, lows, highs, owners.repeat(2), neurons.repeat(2), signs)
        return self.relax(position, lower, upper)

    def relax(self, position: int, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Choose an activation's lines between these bounds on its input, which are given back."""
        activation, (source,), _ = self.graph.nodes[position]
        assert isinstance(activation, Activation)
        lines = activation.lines(lower, upper)
        if isinstance(activation, Relu) and self.norm.order != math.inf:
            # The box makes intervals lopsided, though few neurons can reach their far ends at once within such a ball.
            # The line below that is exact at the image then gives radii up to 1.7 times as large on MNIST.
            lines = lines._replace(below=(self.clean[source] > 0).to(lower.dtype).maximum(lines.above.floor()))
        self.bounds[position], self.lines[position] = (lower, upper), lines
        return lower, upper

    @cached_property
    def _box(self) -> tuple[Tensor, Tensor]:
        return box(self.images, self.radii)

    @cached_property
    def clean(self) -> list[Tensor]:
        """Each node's output at the images."""
        return self.graph.values(self.images)

    def _narrow(self, node: int, lows: Tensor, highs: Tensor, owners: Tensor, neurons: Tensor, signs: Tensor) -> Tensor:
        """Raise `lows` where the sign is 1, and lower `highs` where it is −1. Gives the bounds on `sign · neuron`."""
        bounds, places = self._lower(node, owners, neurons, signs), owners * lows.shape[1] + neurons
        lows.view(-1).scatter_reduce_(0, places, bounds.where(signs > 0, -math.inf), "amax")
        highs.view(-1).scatter_reduce_(0, places, (-bounds).where(signs < 0, math.inf), "amin")
        return bounds

    def _lower(self, node: int, owners: Tensor, neurons: Tensor, signs: Tensor, less: Tensor | None = None) -> Tensor:
        """For each owner image, a lower bound on `sign · output[neuron] − output[less]` of this node."""
        bounds = torch.empty_like(signs)
        for part in passes(self.graph, node, len(owners), owners.device):
            rows = owners[part], neurons[part], signs[part]
            bounds[part] = self.least(
                substitute(self.graph, node, *rows, self._through, None if less is None else less[part])
            )
        return bounds

    def _through(self, position: int, rows: Tensor, after: Layout, before: Layout) -> tuple[Tensor, Tensor]:
        """A positive coefficient takes the line below, and a negative one the line above."""
        lines = self.lines[position]
        below, above, ceiling = map(after.take, lines[:3])
        positive, negative = rows.clamp_min(0), rows.clamp_max(0)
        constant = dots(negative, ceiling)
        if lines.floor is not None:
            constant += dots(positive, after.take(lines.floor))
        if not isinstance(self.graph.nodes[position].operation, MaxPool):
            return positive.mul_(below).addcmul_(negative, above), constant
        spread = rows.new_zeros(len(rows), *before.row_shape)
        places = before.places(below).expand_as(rows).flatten(2)
        spread.flatten(2).scatter_add_(2, places, positive.addcmul_(negative, above).flatten(2))
        return spread, constant
