"""Interval bound propagation (Gowal et al., 2018, https://arxiv.org/abs/1810.12715).

Each value lies within `centre ± width`. An affine operation maps those to `W·centre + b` and `|W|·width`, and a
monotone one maps both ends. An L∞ ball is such a box. For another norm's ball of radius r, the first weighted layer's
width is r × the dual norm of each of its rows. All of it is differentiable, so training and certification share it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.operations import Activation, Affine, Average, Linear, Scale, Weighted
from certgap.geometry import Norm, box, each

#: Given an activation's position and the bounds on its input, returns bounds that are no looser.
Tighten = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
#: The most weights of margins that are held at once.
HEAD_VALUES = 1 << 24


def interval_margins(
    graph: Graph, images: Tensor, radii: Tensor, norm: Norm, classes: Tensor, tighten: Tighten | None = None
) -> Tensor:
    """Lower bounds on `logit[class] − logit[j]` over the ball of each image's radius, shaped (images, classes)."""
    # Except in L∞: a node that no weights have mixed yet changes by `stretch · u`, for some u within the radius.
    stretches: dict[int, Tensor] = {}
    if norm.order == math.inf:
        boxes = {0: box(images, radii)}
    else:
        boxes, stretches[0] = {0: (images, each(radii, images).expand_as(images))}, torch.ones_like(images[:1])

    for position, (operation, inputs, _) in graph.steps(boxes):
        (centre, width), stretch = boxes[inputs[0]], stretches.get(inputs[0])
        if isinstance(operation, Linear) and position == len(graph.nodes) - 1:
            ball = None if stretch is None else radii * stretch.max()
            return _head_margins(operation, classes, centre.flatten(1), width.flatten(1), ball, norm)
        if isinstance(operation, Weighted) and stretch is not None:
            lengths = operation.row_norms(stretch, norm.dual_order)
            reach = each(radii, lengths) * lengths
            # After a mean or a copy, the box may be tighter than the ball.
            reach = torch.minimum(reach, operation.absolute(width)) if inputs[0] else reach
            boxes[position] = operation.apply(centre), reach
        elif isinstance(operation, Affine):
            boxes[position] = operation.apply(centre), operation.absolute(width)
            if stretch is not None:
                stretches[position] = _stretched(operation, stretch, norm)
        elif isinstance(operation, Activation):
            lower, upper = centre - width, centre + width
            lower, upper = map(operation.apply, tighten(position, lower, upper) if tighten else (lower, upper))
            width = (upper - lower).mul_(0.5)
            boxes[position] = lower + width, width
        else:
            boxes[position] = centre + boxes[inputs[1]][0], width + boxes[inputs[1]][1]

    centre, width = boxes[len(graph.nodes) - 1]
    margins = (centre - width).gather(1, classes[:, None]) - (centre + width)
    return margins.scatter(1, classes[:, None], 0.0)


def _stretched(operation: Affine, stretch: Tensor, norm: Norm) -> Tensor:
    """Factors and moves act on each value's stretch. Copies and means lengthen u by at most their operator norm."""
    after = operation.absolute(stretch)
    if isinstance(operation, Scale):
        return after
    after = stretch.max().expand_as(after) if isinstance(operation, Average) else after
    return after * operation.lipschitz(torch.ones_like(stretch), norm.order)


def _head_margins(
    head: Linear, classes: Tensor, centre: Tensor, width: Tensor, ball: Tensor | None, norm: Norm
) -> Tensor:
    """Folding the last layer into the margins lets the common part of two logits cancel.

    Each image then has weights of its own, so a few go at a time.
    """
    parts, step = [], max(HEAD_VALUES // head.weight.numel(), 1)
    for rows in (slice(start, start + step) for start in range(0, len(classes), step)):
        weight = head.weight[classes[rows], None] - head.weight
        reach = (weight.abs() @ width[rows, :, None])[..., 0]
        if ball is not None:
            reach = torch.minimum(reach, ball[rows, None] * norm.dual(weight.flatten(0, 1)).view(len(weight), -1))
        parts.append((weight @ centre[rows, :, None])[..., 0] - reach)
    bias = centre.new_zeros(1) if head.bias is None else head.bias
    bias = bias.expand(len(head.weight))
    return torch.cat(parts) + (bias[classes, None] - bias)
