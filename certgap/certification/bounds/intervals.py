"""Interval bound propagation (Gowal et al., 2018, https://arxiv.org/abs/1810.12715).

Each value lies within `centre ± width`. An affine layer maps those to `W·centre + b` and `|W|·width`, and a monotone
one maps both ends. An L∞ ball is such a box. For another norm's ball of radius r, the first weighted layer's width is
r × the dual norm of each of its rows. All of it is differentiable, so training and certification share it.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification.bounds.layer_rules import Affine, Elementwise, Layer, Weighted
from certgap.geometry import Norm, each

#: Given the number of layers passed and the bounds there, returns bounds that are no looser.
Tighten = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
#: The most weights of margins that are held at once.
HEAD_VALUES = 1 << 24


def input_box(images: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """Centre and half-width of the L∞ balls, clipped to [0, 1]."""
    radii = each(radii, images)
    lower, upper = (images - radii).clamp_min(0), (images + radii).clamp_max(1)
    return (lower + upper) / 2, (upper - lower) / 2


def interval_margins(
    layers: Sequence[Layer], images: Tensor, radii: Tensor, norm: Norm, classes: Tensor, tighten: Tighten | None = None
) -> Tensor:
    """Lower bounds on `logit[class] − logit[j]` over the ball of each image's radius, shaped (images, classes)."""
    last = layers[-1]
    # Folding the last layer into the margins lets the common part of two logits cancel.
    head = last.layer if isinstance(last, Weighted) and isinstance(last.layer, nn.Linear) else None
    body = layers[:-1] if head else layers

    if norm.order == math.inf:
        start, (centre, width) = 0, input_box(images, radii)
    else:
        start, centre, scale = _elementwise_start(body, images)
        copies = scale.numel() // images[0].numel()
        if head and start == len(body):

            def reach(weight: Tensor, rows: slice) -> Tensor:
                folded = (weight * scale).unflatten(2, (copies, -1)).sum(2)
                return radii[rows, None] * norm.dual(folded.flatten(0, 1)).view(len(folded), -1)

            return _head_margins(head, classes, centre, reach)
        if start < len(body) and isinstance(first := body[start], Weighted):
            start, centre, scale = start + 1, first.apply(centre), _row_norms(first, scale, copies, norm.dual_order)
        width = each(radii, centre) * scale.abs()

    for position in range(start, len(body)):
        layer = body[position]
        if isinstance(layer, Affine):
            centre, width = layer.apply(centre), layer.absolute(width)
            continue
        lower, upper = centre - width, centre + width
        if tighten:
            lower, upper = tighten(position, lower, upper)
        lower, upper = layer.apply(lower), layer.apply(upper)
        width = (upper - lower) / 2
        centre = lower + width

    if head:
        return _head_margins(head, classes, centre, lambda weight, rows: (weight.abs() @ width[rows, :, None])[..., 0])
    margins = (centre - width).gather(1, classes[:, None]) - (centre + width)
    return margins.scatter(1, classes[:, None], 0.0)


def _head_margins(head: nn.Linear, classes: Tensor, centre: Tensor, reach: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """The margins at the centre, less their `reach`. Each image has weights of its own, so a few go at a time."""
    parts, step = [], max(HEAD_VALUES // head.weight.numel(), 1)
    for rows in (slice(start, start + step) for start in range(0, len(classes), step)):
        weight = head.weight[classes[rows], None] - head.weight
        parts.append((weight @ centre[rows, :, None])[..., 0] - reach(weight, rows))
    return torch.cat(parts) + (0.0 if head.bias is None else head.bias[classes, None] - head.bias)


def _elementwise_start(layers: Sequence[Layer], images: Tensor) -> tuple[int, Tensor, Tensor]:
    """Pass the leading elementwise layers: their number, their output, and the signed factor on each pixel."""
    count, probes = 0, torch.stack([torch.zeros_like(images[0]), torch.ones_like(images[0])])
    scale = probes[1:]
    while count < len(layers) and isinstance(layer := layers[count], Elementwise):
        count, images, probes, scale = count + 1, layer.apply(images), layer.apply(probes), layer.absolute(scale)
    return count, images, scale.copysign(probes[1:] - probes[:1])


def _row_norms(first: Weighted, scale: Tensor, copies: int, order: float) -> Tensor:
    """At least the norm of each row of the map from pixels to the first weighted layer's outputs."""
    weight: Tensor = first.layer.weight
    # The copies of a repeated channel move together, so their weights add first.
    if copies > 1 and scale.ndim == 2:
        weight = (weight * scale).unflatten(1, (copies, -1)).sum(1)
        scale = torch.ones_like(weight[:1])
    elif copies > 1 and isinstance(first.layer, nn.Conv2d):
        groups = first.layer.groups
        factors = scale[0, :, 0, 0].view(groups, 1, -1, 1, 1)
        weight = (weight.unflatten(0, (groups, -1)) * factors).sum(2, keepdim=True).flatten(0, 1)
        scale = torch.ones_like(scale[:, :groups])
    if order == math.inf:
        largest = weight.flatten(1).abs().amax(1) * scale.abs().max()
        return largest.view(-1, *[1] * (weight.ndim - 2)).expand_as(first.product(scale, weight))
    powers = first.product(scale.abs() ** order, weight.abs() ** order)
    return F.threshold(powers, 1e-30, 1e-30) ** (1 / order)  # the root's gradient is infinite at zero
