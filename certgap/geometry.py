"""Geometry on batches of images in the box [0, 1]: one class a norm, and L2's own functions."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from certgap.errors import InputError

#: `Norm.at_distance` bisects log₂(λ / distance) between 0 and this, so many times: to about 1e-6 of the distance.
LOG_STRETCH, BISECTIONS = 16.0, 24
#: `L2.lowest` improves its multiplier so many times.
STRETCHINGS = 2
#: The share of an image's values that an adversarial example changes, going by L2 and L∞ distances on MNIST.
CHANGED_SHARE = 0.25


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

    @property
    def has_corners(self) -> bool:
        """Whether the ball is a polytope, so that `steepest` jumps from corner to corner as the gradient turns."""
        return self.order in (1, math.inf)

    def measure(self, vectors: Tensor) -> Tensor:
        """‖v‖ₚ."""
        return torch.linalg.vector_norm(vectors.flatten(1), self.order, dim=1)

    def dual(self, vectors: Tensor) -> Tensor:
        """‖v‖_q, which is the most that v · δ reaches on the unit ball."""
        return torch.linalg.vector_norm(vectors.flatten(1), self.dual_order, dim=1)

    def diameter(self, values: int) -> float:
        """The distance between opposite corners of the box, for images of so many values."""
        return values ** (1 / self.order)

    def from_l2(self, length: float, values: int) -> float:
        """The length of a typical step whose L2 length is given: one spread evenly over a share of the values."""
        return length * max(CHANGED_SHARE * values, 1) ** (1 / self.order - 1 / 2)

    def unit(self, vectors: Tensor) -> Tensor:
        """v / ‖v‖ₚ, or zero."""
        return unit(vectors, self.order)

    def at_distance(self, images: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
        """`clip(image + λ · direction)`, with λ such that this lies at the distance, or as far as it can."""
        offsets, power = self.unit(directions) * each(distances, images), torch.zeros_like(distances)

        def point(power: Tensor) -> Tensor:
            return (images + each(2**power, images) * offsets).clamp(0, 1)

        for halving in range(1, BISECTIONS + 1):
            trial = power + LOG_STRETCH / 2**halving
            power = trial.where(self.measure(point(trial) - images) <= distances, power)
        return point(power)

    def nearest(self, points: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        """The nearest point that is in both the ball and the box, where that is known. By default it is `project`."""
        return self.project(points, images, radius)

    def chord(self, centres: Tensor, radii: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The middle and half the length of a range of t in which t · direction lies in a ball.

        `centres` is shaped (lines, balls, values), `radii` and the results (lines, balls), and the unit `directions`
        (lines, values). By default the range is what the triangle inequality gives, and is whole if the line passes
        through the centre.
        """
        middle = (centres @ directions[..., None])[..., 0] / dots(directions, directions)[:, None].clamp_min(1e-30)
        aside = self.measure((centres - middle[..., None] * directions[:, None]).flatten(0, 1))
        return middle, (radii - aside.view_as(radii)).clamp_min(0)

    def lowest(self, rows: Tensor, down: Tensor, up: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """A lower bound on `row · δ` where ‖δ‖ ≤ radius and down ≤ δ ≤ up, and a δ that about attains it.

        `down` and `up` come from `room`, and broadcast to the rows. By default the ball and the box are taken apart.
        """
        in_box, corner = LInf().lowest(rows, down, up, radii)
        in_ball, pole = -radii * self.dual(rows), -each(radii, rows) * self.steepest(rows)
        return torch.maximum(in_box, in_ball), corner.where(each(in_box > in_ball, rows), pole)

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

    def at_distance(self, images: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
        return at_distance(images, directions, distances)

    def nearest(self, points: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        clipped = points.clamp(0, 1)
        inside = norms(clipped - images) <= radius
        return torch.where(each(inside, points), clipped, at_distance(images, unit(points - images), radius))

    def lowest(self, rows: Tensor, down: Tensor, up: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """For any t > 0, `δ = clip(−t · row)` minimises the Lagrangian `row · δ + (‖δ‖² − radius²) / 2t` in the box.

        The best t puts δ on the sphere. The first one tried gives at least the ball's bound, and each next one more.
        """
        wanted, tiny = radii.square(), torch.finfo(rows.dtype).tiny
        minus_t = -radii / (lengths := norms(rows)).clamp_min(tiny**0.25)
        for _ in range(STRETCHINGS):
            step = (rows * each(minus_t, rows)).clamp_(down, up)
            minus_t = minus_t * (wanted / dots(step, step).clamp_min(tiny)).sqrt().clamp(1, 100)
        step = (rows * each(minus_t, rows)).clamp_(down, up)
        least = dots(rows, step).addcdiv(wanted - dots(step, step), minus_t.clamp_max(-tiny), value=0.5)
        return least.masked_fill(lengths == 0, 0), step  # or a ReLU whose input is always 0 would seem unstable

    def chord(self, centres: Tensor, radii: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        middle = (centres @ directions[..., None])[..., 0]
        return middle, (radii.square() - centres.square().sum(2) + middle.square()).clamp_min(0).sqrt()


@dataclass(frozen=True)
class LInf(Norm):
    order = math.inf

    def steepest(self, gradients: Tensor) -> Tensor:
        return gradients.nan_to_num(0.0).sign()

    def project(self, points: Tensor, images: Tensor, radius: Tensor | float) -> Tensor:
        reach = each(radius, images) if isinstance(radius, Tensor) else radius
        return points.clamp(images - reach, images + reach).clamp(0, 1)

    def lowest(self, rows: Tensor, down: Tensor, up: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        corner = torch.addcmul((down + up) / 2, rows.sign(), (down - up) / 2)
        return dots(rows, corner), corner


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
    return (first * second).sum(tuple(range(1, max(first.ndim, second.ndim))))


def each(values: Tensor, like: Tensor) -> Tensor:
    """One value an image, shaped to broadcast over `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def unit(vectors: Tensor, order: float = 2) -> Tensor:
    """Each image scaled to norm 1, however small or large it is. One that is zero or not finite gives zero."""
    scaled = vectors / each(vectors.flatten(1).abs().amax(1), vectors)
    lengths = torch.linalg.vector_norm(scaled.flatten(1), order, dim=1)
    return (scaled / each(lengths, vectors)).nan_to_num(0.0, 0.0, 0.0)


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


def room(images: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the largest change of each value that the box and any p-norm's ball allow.

    They hold 0 between them, even for a value that has been rounded just past the box.
    """
    reach = each(radii, images)
    return torch.maximum(-images, -reach).clamp_max(0), torch.minimum(1 - images, reach).clamp_min(0)


def box(images: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and the half-width of each image's `room`."""
    down, up = room(images, radii)
    return images + (up + down) / 2, (up - down) / 2


def inside_box(directions: Tensor, points: Tensor) -> Tensor:
    """Directions without the parts that would only push a pixel against the box."""
    return directions * ~(((points <= 0) & (directions < 0)) | ((points >= 1) & (directions > 0)))
