"""Geometry on batches of images in the box [0, 1]: one class a norm, and L2's own functions."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from certgap.errors import InputError


class Norm(ABC):
    """A p-norm on images. Vectors are shaped (images, ...), and their lengths (images,).

    A subclass gives `order`, and the two methods that have no formula for every order.
    """

    #: The p of ‖x‖ₚ.
    order: float

    @property
    def name(self) -> str:
        return "L∞" if self.order == math.inf else f"L{self.order:g}"

    @property
    def dual_order(self) -> float:
        """The q with 1/p + 1/q = 1."""
        return math.inf if self.order == 1 else 1 / (1 - 1 / self.order)

    def measure(self, vectors: Tensor) -> Tensor:
        """‖v‖ₚ."""
        return torch.linalg.vector_norm(vectors.flatten(1), self.order, dim=1)

    def dual(self, vectors: Tensor) -> Tensor:
        """‖v‖_q, which is the most that v · δ reaches on the unit ball."""
        return torch.linalg.vector_norm(vectors.flatten(1), self.dual_order, dim=1)

    def diameter(self, values: int) -> float:
        """The distance between opposite corners of the box, for images of so many values."""
        return values ** (1 / self.order)

    @abstractmethod
    def steepest(self, gradients: Tensor) -> Tensor:
        """The δ of length 1 with the largest gradient · δ. A gradient that is zero or not finite gives zero."""

    @abstractmethod
    def project(self, points: Tensor, images: Tensor, radius: Tensor | float) -> Tensor:
        """Pull points into the ball around each image, and into the box."""


@dataclass(frozen=True)
class L2(Norm):
    order = 2.0

    def steepest(self, gradients: Tensor) -> Tensor:
        return unit(gradients)

    def project(self, points: Tensor, images: Tensor, radius: Tensor | float) -> Tensor:
        return project(points, images, radius)


@dataclass(frozen=True)
class LInf(Norm):
    order = math.inf

    def steepest(self, gradients: Tensor) -> Tensor:
        return gradients.nan_to_num(0.0).sign()

    def project(self, points: Tensor, images: Tensor, radius: Tensor | float) -> Tensor:
        reach = each(radius, images) if isinstance(radius, Tensor) else radius
        return points.clamp(images - reach, images + reach).clamp(0, 1)


def as_norm(norm: Norm | float) -> Norm:
    """The norm that a setting names: 2, infinity, or a `Norm`."""
    if isinstance(norm, Norm):
        return norm
    if norm not in (2, math.inf):
        raise InputError(f"norm must be 2, infinity or a certgap.geometry.Norm, not {norm!r}")
    return L2() if norm == 2 else LInf()


def norms(vectors: Tensor) -> Tensor:
    """The L2 norm of each image."""
    return torch.linalg.vector_norm(vectors.flatten(1), dim=1)


def dots(first: Tensor, second: Tensor) -> Tensor:
    """The inner product of each pair of images."""
    return (first * second).flatten(1).sum(1)


def each(values: Tensor, like: Tensor) -> Tensor:
    """One value an image, shaped to broadcast over `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def unit(vectors: Tensor) -> Tensor:
    """Each image scaled to norm 1, however small or large it is. One that is zero or not finite gives zero."""
    scaled = vectors / each(vectors.flatten(1).abs().amax(1), vectors)
    return (scaled / each(norms(scaled), vectors)).nan_to_num(0.0, 0.0, 0.0)


def project(points: Tensor, images: Tensor, radius: Tensor | float) -> Tensor:
    """Pull points into the ball around each image, and then into the box."""
    offsets = points - images
    shrink = (radius / norms(offsets).clamp_min(1e-30)).clamp(max=1)
    return (images + offsets * each(shrink, offsets)).clamp(0, 1)


def at_distance(images: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
    """`clip(image + λ · direction)`, with λ such that the clipped point lies at the distance, or as far as it can.

    Of all points in the box at that distance, this one goes furthest along the direction.
    """
    speed = directions.flatten(1).square()
    room = torch.where(directions > 0, 1 - images, images).flatten(1).square()
    wanted = distances.to(images.dtype).square()[:, None]
    # The squared distance is concave and piecewise linear in λ², so Newton's method climbs to it from below.
    scale = torch.zeros_like(wanted)
    for _ in range(8):
        reach = scale * speed
        slope = (speed * (reach < room)).sum(1, keepdim=True)
        scale += torch.where(slope > 1e-20, (wanted - torch.minimum(reach, room).sum(1, keepdim=True)) / slope, 0)
    return (images + each(scale.clamp_min(0).sqrt(), images) * directions).clamp(0, 1)


def inside_box(directions: Tensor, points: Tensor) -> Tensor:
    """Directions without the parts that would only push a pixel against the box."""
    return directions * ~(((points <= 0) & (directions < 0)) | ((points >= 1) & (directions > 0)))
