"""The attack inside a training step. It confirms nothing, and never waits for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from certgap.geometry import Norm


def pgd(
    loss: Callable[[Tensor], Tensor], start: Tensor, images: Tensor, radius: float, norm: Norm, steps: int, size: float
) -> Tensor:
    """Projected steepest ascent on `loss`, within the radius and the box. Each step is `size` times the radius long."""
    points = start
    with torch.enable_grad():
        for _ in range(steps):
            (gradient,) = torch.autograd.grad(loss(points := points.detach().requires_grad_()), points)
            points = norm.project(points.detach() + size * radius * norm.steepest(gradient), images, radius)
    return points
