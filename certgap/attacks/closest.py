"""Keeping the closest adversarial point that an attack meets."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from certgap.attacks.base import Proposals
from certgap.attacks.line_search import search_ray
from certgap.certification.victim import NOTHING, SAFETY, Observation, Victim
from certgap.geometry import each

#: Above float32's error in a distance, as a share of it and in itself. The judge measures in float64.
RELATIVE_ROUNDING, ROUNDING = 5e-6, 1e-7
Length = TypeVar("Length", Tensor, float)


class Closest:
    """The closest adversarial point so far, for each image.

    With `refine`, a point need only seem adversarial, and a search along its ray then makes it so.
    `asked` holds the victim's radii, each less enough that the judge finds a point at that distance within the radius.
    """

    def __init__(self, victim: Victim, images: Tensor, labels: Tensor, refine: bool = False) -> None:
        self.victim, self.images, self.labels, self.refine = victim, images, labels, refine
        self.points, self.classes = images.clone(), torch.full_like(labels, NOTHING)
        self.distances = images.new_full((len(images),), math.inf)
        self.asked = just_inside(just_inside(images.new_tensor(victim.radii)))

    def offer(self, rows: Tensor, look: Observation) -> Tensor:
        """Keep the observed points that the judge should confirm, and tell which those are."""
        convincing = look.surplus(look.prediction, 0.0 if self.refine else SAFETY) > 0
        adversarial = convincing & (look.prediction != self.labels[rows])
        self.keep(rows, look, adversarial)
        return adversarial

    def keep(self, rows: Tensor, look: Observation, adversarial: Tensor) -> Tensor:
        """Keep the points that the caller finds adversarial, and tell which of them were the closest yet."""
        return self._keep(rows, Proposals(look.points.detach(), look.prediction), adversarial)

    def merge(self, rows: Tensor, proposals: Proposals) -> None:
        """Keep the closer ones of the proposals in `rows`. There is a proposal for every image."""
        found = Proposals(proposals.points[rows], proposals.classes[rows])
        self._keep(rows, found, found.classes != NOTHING)

    def _keep(self, rows: Tensor, found: Proposals, adversarial: Tensor) -> Tensor:
        distances = self.victim.norm.measure(found.points - self.images[rows])
        closer = adversarial & (distances < self.distances[rows])
        for kept, new in ((self.points, found.points), (self.classes, found.classes), (self.distances, distances)):
            kept[rows] = torch.where(each(closer, new), new, kept[rows])  # a mask as an index would make a GPU wait
        return closer

    def open_radii(self, above: Tensor) -> Tensor:
        """Which of `asked` lie above each image's bound, and have no example within them. Shaped (images, radii)."""
        beyond = just_inside(self.distances)[:, None] > self.asked
        if self.refine and self.victim.sigma:  # the line search may yet move the point outward
            beyond = torch.ones_like(beyond)
        return beyond & (self.asked > above[:, None])

    def undecided(self, certified: Tensor) -> Tensor:
        """Whether a closer example of each image would tell the user anything, given its certified radius."""
        if not self.victim.radii:
            return torch.ones_like(certified, dtype=torch.bool)
        return self.open_radii(certified).any(1)

    def undecided_rows(self, certified: Tensor) -> Tensor:
        """The positions of the undecided images."""
        return self.undecided(certified).nonzero()[:, 0]

    def proposals(self) -> Proposals:
        """The points to hand to the judge."""
        if not self.refine:
            return Proposals(self.points, self.classes)
        rows = (self.classes != NOTHING).nonzero()[:, 0]
        directions = self.victim.norm.unit(self.points - self.images)
        return search_ray(self.victim, self.images, self.labels, directions, self.distances, rows)


def just_inside(distances: Length) -> Length:
    """So much less that rounding cannot take a point at that distance past the given one."""
    return distances * (1 - RELATIVE_ROUNDING) - ROUNDING
