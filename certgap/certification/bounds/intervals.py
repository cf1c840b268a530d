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
from certgap.certification.bounds.operations import Activation, Affine, Linear, Weighted
from certgap.geometry import Norm, each, room

#: Given an activation's position and the bounds on its input, returns bounds that are no looser.
Tighten = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
#: The most weights of margins that are held at once.
HEAD_VALUES = 1 << 24


def interval_margins(
    graph: Graph, images: Tensor, radii: Tensor, norm: Norm, classes: Tensor, tighten: Tighten | None = None
) -> Tensor:
    """Lower bounds on `logit[class] − logit[j]` over the ball of each image's radius, shaped (images, classes)."""
    balls: dict[int, Tensor] = {}  # the radii of the nodes that no weights have mixed yet, except in L∞
    if norm.order == math.inf:
        down, up = room(images, radii)
        boxes = {0: (images + (up + down) / 2, (up - down) / 2)}
    else:
        boxes, balls[0] = {0: (images, each(radii, images).expand_as(images))}, radii

    for position, (operation, inputs, _) in graph.steps(boxes):
        (centre, width), ball = boxes[inputs[0]], balls.get(inputs[0])
        if isinstance(operation, Linear) and position == len(graph.nodes) - 1:
            return _head_margins(operation, classes, centre.flatten(1), width.flatten(1), ball, norm)
        if isinstance(operation, Weighted) and ball is not None:
            lengths = operation.row_norms(torch.ones_like(centre[:1]), norm.dual_order)
            boxes[position] = operation.apply(centre), each(ball, lengths) * lengths
        elif isinstance(operation, Affine):
            boxes[position] = operation.apply(centre), operation.absolute(width)
            if ball is not None:
                balls[position] = ball * operation.lipschitz(torch.ones_like(centre[:1]), norm.order)
        elif isinstance(operation, Activation):
            lower, upper = centre - width, centre + width
            lower, upper = map(operation.apply, tighten(position, lower, upper) if tighten else (lower, upper))
            width = (upper - lower) / 2
            boxes[position] = lower + width, width
        else:
            boxes[position] = centre + boxes[inputs[1]][0], width + boxes[inputs[1]][1]

    centre, width = boxes[len(graph.nodes) - 1]
    margins = (centre - width).gather(1, classes[:, None]) - (centre + width)
    return margins.scatter(1, classes[:, None], 0.0)


def _head_margins(
    head: Linear, classes: Tensor, centre: Tensor, width: Tensor, ball: Tensor | None, norm: Norm
) -> Tensor:
    """Folding the last layer into the margins lets the common part of two logits cancel.

    Each image then has weights of its own, so a few go at a time.
    """
    parts, step = [], max(HEAD_VALUES // head.weight.numel(), 1)
    for rows in (slice(start, start + step) for start in range(0, len(classes), step)):
        weight = head.weight[classes[rows], None] - head.weight
        if ball is None:
            reach = (weight.abs() @ width[rows, :, None])[..., 0]
        else:
            reach = ball[rows, None] * norm.dual(weight.flatten(0, 1)).view(len(weight), -1)
        parts.append((weight @ centre[rows, :, None])[..., 0] - reach)
    bias = centre.new_zeros(1) if head.bias is None else head.bias
    bias = bias.expand(len(head.weight))
    return torch.cat(parts) + (bias[classes, None] - bias)
