"""CROWN (Zhang et al., 2018, https://arxiv.org/abs/1811.00866).

A ReLU on [l, u] lies below its chord `u·(z − l) / (u − l)`, and above the line of slope 1 if u > −l, or else 0.
Substituting these backward bounds any neuron from below by `a·x + c`, whose least value on the ball of radius r
around x₀ is `a·x₀ + c − r·‖a‖_dual`. The rows a are shaped (rows, ...) like a layer's output, or are patches of it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification.bounds.intervals import input_box, interval_margins
from certgap.certification.bounds.layer_rules import Affine, Geometry, Layer, MaxPool, Relu, Weighted
from certgap.certification.bounds.patches import Layout, Patches, patches_apply, row_values
from certgap.execution.hardware import is_accelerator
from certgap.geometry import Norm, dots, each

#: The values in the coefficients of one backward pass: few enough to stay near a CPU's cache, or enough to fill a GPU.
PASS_VALUES, GPU_PASS_VALUES = 1 << 19, 1 << 26


def crown_margins(layers: Sequence[Layer], images: Tensor, radii: Tensor, norm: Norm, classes: Tensor) -> Tensor:
    """Lower bounds on `logit[class] − logit[j]`, never below the interval bounds at any layer."""
    relaxation = _Relaxation(layers, images, radii, norm)
    margins = interval_margins(layers, images, radii, norm, classes, relaxation.tighten)
    others = margins.shape[1] - 1
    pairs = torch.arange(len(classes) * others, device=classes.device)
    owners = pairs // others
    rivals = (classes[owners] + 1 + pairs % others) % margins.shape[1]
    bounds = relaxation.lower_bounds(len(layers), owners, classes[owners], margins.new_ones(len(owners)), rivals)
    margins[owners, rivals] = torch.maximum(margins[owners, rivals], bounds)
    return margins


class _Relaxation:
    """Linear bounds of the non-linear layers, gathered while interval bounds move forward through the network."""

    def __init__(self, layers: Sequence[Layer], images: Tensor, radii: Tensor, norm: Norm) -> None:
        self.layers, self.images, self.radii, self.norm = layers, images, radii, norm
        self.box = input_box(images, radii)
        self.lines: dict[int, tuple[Tensor, ...]] = {}
        self.shapes, self.biases = [images.shape[1:]], []
        for layer in layers:
            self.biases.append(layer.apply(images.new_zeros(1, *self.shapes[-1])))
            self.shapes.append(self.biases[-1].shape[1:])

    def tighten(self, position: int, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Improve the bounds on a non-linear layer's input, and relax that layer."""
        layer = self.layers[position]
        # Intervals are exact after one weighted layer, and substitution gains nothing straight after a non-linearity.
        if sum(isinstance(earlier, Weighted) for earlier in self.layers[:position]) > 1 and isinstance(
            self.layers[position - 1], Affine
        ):
            lower, upper = lower.contiguous(), upper.contiguous()
            pooled_next = any(isinstance(later, MaxPool) for later in self.layers[position : position + 2])
            # A ReLU whose sign is settled is linear already, whatever its bounds.
            open_ = (upper > lower) if pooled_next else (lower < 0) & (upper > 0)
            owners, neurons = open_.flatten(1).nonzero(as_tuple=True)
            lows, highs = lower.view(len(lower), -1), upper.view(len(upper), -1)
            if is_accelerator(lower.device):  # where one pass for both sides costs less than a wait and two
                signs = torch.cat([lower.new_ones(len(owners)), lower.new_full((len(owners),), -1)])
                below, above = self.lower_bounds(position, owners.repeat(2), neurons.repeat(2), signs).view(2, -1)
                highs[owners, neurons] = torch.minimum(highs[owners, neurons], -above)
            else:
                above = self.lower_bounds(position, owners, neurons, lower.new_full((len(owners),), -1))
                highs[owners, neurons] = torch.minimum(highs[owners, neurons], -above)
                if isinstance(layer, Relu):
                    alive = highs[owners, neurons] > 0
                    owners, neurons = owners[alive], neurons[alive]
                below = self.lower_bounds(position, owners, neurons, lower.new_ones(len(owners)))
            lows[owners, neurons] = torch.maximum(lows[owners, neurons], below)
        is_pool = isinstance(layer, MaxPool)
        self.lines[position] = _pool_lines(layer.apply, lower, upper) if is_pool else _relu_lines(lower, upper)  # type: ignore[arg-type]
        return lower, upper

    def lower_bounds(
        self, depth: int, owners: Tensor, neurons: Tensor, signs: Tensor, less: Tensor | None = None
    ) -> Tensor:
        """For each owner image, a lower bound on `sign · output[neuron] − output[less]`, after `depth` layers."""
        layers, shape = self.layers[:depth], self.shapes[depth]
        layouts = [Layout(owners, shape)]
        if less is None and patches_apply(layers, self.shapes):
            layouts.append(Patches.around(owners, shape, neurons))
        (_, most), layout = min(((row_values(f, layers, self.shapes), f) for f in layouts), key=lambda pair: pair[0])
        room = GPU_PASS_VALUES if is_accelerator(owners.device) else PASS_VALUES
        step = max(room // most, 1)
        bounds = self.images.new_empty(len(owners))
        for start in range(0, len(owners), step):
            part = slice(start, start + step)
            rows = layout.unit_rows(neurons[part], self.images)
            rows *= each(signs[part], rows)
            if less is not None:
                rows -= layout.unit_rows(less[part], self.images)
            bounds[part] = self._substitute(depth, layout[part], rows)
        return bounds

    def _substitute(self, depth: int, layout: Layout, rows: Tensor) -> Tensor:
        constant = rows.new_zeros(len(rows))
        for position in reversed(range(depth)):
            layer, after = self.layers[position], layout
            layout = after.before(layer, self.shapes[position])
            if isinstance(layer, Affine):
                if not isinstance(layer.apply, nn.Flatten):
                    constant += dots(rows, after.take(self.biases[position]))
                rows = layout.pull(layer, rows)
                continue
            # A positive coefficient takes the line below, and a negative one the line above.
            below, slope, intercept = map(after.take, self.lines[position])
            positive, negative = rows.clamp_min(0), rows.clamp_max(0)
            constant += dots(negative, intercept)
            if isinstance(layer, Relu):
                rows = (positive * below).addcmul_(negative, slope)
            else:
                spread = rows.new_zeros(len(rows), *layout.row_shape)
                places = layout.places(below).expand_as(rows).flatten(2)
                spread.flatten(2).scatter_add_(2, places, positive.addcmul_(negative, slope).flatten(2))
                rows = spread
        if self.norm.order == math.inf:
            return constant + dots(rows, layout.take(self.box[0])) - dots(rows.abs(), layout.take(self.box[1]))
        return constant + dots(rows, layout.take(self.images)) - self.radii[layout.owners] * self.norm.dual(rows)


def _relu_lines(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slope of the line below, and the slope and intercept of the chord above."""
    low, high = lower.clamp_max(0), upper.clamp_min(0)
    slope = high / (high - low).clamp_min(torch.finfo(low.dtype).tiny)
    return (high > -low).to(lower.dtype), slope, -low * slope


def _pool_lines(pool: nn.MaxPool2d, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Below: the input with the largest lower bound, by its index. Above: the chord of `max(that input, c)`.

    c is the largest upper bound of the window's other inputs, so the chord is exact when that input dominates.
    """
    slide = Geometry.of(pool)
    geometry = (*slide, pool.ceil_mode)
    low, leader = F.max_pool2d(lower, *geometry, return_indices=True)
    high = upper.flatten(2).gather(2, leader.flatten(2)).view_as(low)
    # Patches overlap, so a leader cannot be masked in place. No window holds two inputs of one colour.
    height, width = lower.shape[2:]
    period = slide.span(0), slide.span(1)
    cells = torch.arange(height * width, device=lower.device)
    colours = cells // width % period[0] * period[1] + cells % width % period[1]
    others, leading = low, colours[leader]
    for colour in range(period[0] * period[1]):
        masked = F.max_pool2d(upper.masked_fill((colours == colour).view(height, width), -math.inf), *geometry)
        others = torch.where(leading == colour, masked, others)
    others = torch.maximum(others, low)
    slope = (high - others).clamp_min(0) / (high - low).clamp_min(torch.finfo(low.dtype).tiny)
    return leader, slope, others - slope * low
