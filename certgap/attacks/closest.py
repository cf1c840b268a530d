"""Keeping the closest adversarial point that an attack meets."""

import math

import torch
from torch import Tensor

from certgap.attacks.base import Proposals
from certgap.certification.victim import NOTHING, SAFETY, Observation, Victim
from certgap.geometry import at_distance, each, norms, unit


class Closest:
    """The closest adversarial point so far, for each image.

    With `refine`, a point need only seem adversarial, and a search along its ray then makes it so.
    """

    def __init__(self, victim: Victim, images: Tensor, labels: Tensor, refine: bool = False) -> None:
        self.victim, self.images, self.labels, self.refine = victim, images, labels, refine
        self.points, self.classes = images.clone(), torch.full_like(labels, NOTHING)
        self.distances = images.new_full((len(images),), math.inf)

    def offer(self, rows: Tensor, look: Observation) -> Tensor:
        """Keep the observed points that the judge should confirm, and tell which those are."""
        convincing = look.surplus(look.prediction, 0.0 if self.refine else SAFETY) > 0
        adversarial = convincing & (look.prediction != self.labels[rows])
        self.keep(rows, look, adversarial)
        return adversarial

    def keep(self, rows: Tensor, look: Observation, adversarial: Tensor) -> Tensor:
        """Keep the points that the caller finds adversarial, and tell which of them were the closest yet."""
        points = look.points.detach()
        distances = norms(points - self.images[rows])
        closer = adversarial & (distances < self.distances[rows])
        for kept, new in ((self.points, points), (self.classes, look.prediction), (self.distances, distances)):
            kept[rows] = torch.where(each(closer, new), new, kept[rows])  # a mask as an index would make a GPU wait
        return closer

    def proposals(self) -> Proposals:
        """The points to hand to the judge."""
        if not self.refine:
            return Proposals(self.points, self.classes)
        rows = (self.classes != NOTHING).nonzero()[:, 0]
        return search_ray(self.victim, self.images, self.labels, unit(self.points - self.images), self.distances, rows)


def search_ray(
    victim: Victim, images: Tensor, labels: Tensor, directions: Tensor, start: Tensor, rows: Tensor, effort: float = 1.0
) -> Proposals:
    """The nearest point along each direction that the judge will confirm, for the images in `rows`."""

    def ray(rows: Tensor, distances: Tensor) -> Tensor:
        return at_distance(images[rows], directions[rows], distances)

    points, classes = images.clone(), torch.full_like(labels, NOTHING)
    if len(rows):
        distances, classes[rows] = victim.settle(ray, rows, start[rows], labels[rows], effort)
        points[rows] = ray(rows, distances)
    return Proposals(points, classes)
