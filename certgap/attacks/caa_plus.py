"""CAAPlus: certgap's own certification-aware attack."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from certgap.attacks.base import Attack, Proposals
from certgap.attacks.closest import search_ray
from certgap.attacks.geometry import at_distance, dots, each, norms, unit
from certgap.certification.victim import Victim
from certgap.errors import MAX_STEP_DRAWS, InputError, check_count, check_positive

#: The heats of the race between target classes: (targets, steps, share of a step's draws).
HEATS = ((9, 2, 0.25), (4, 4, 0.5), (2, 4, 1.0))
#: The winner's least and most further steps, and the loss of distance to gradient noise at which it stops.
FINAL_STEPS, MOST_FINAL_STEPS, TOLERANCE = 10, 120, 0.004
MEMORY = 2.5


@dataclass(kw_only=True)
class CAAPlus(Attack):
    """Race several target classes toward the boundary on few draws, then search the winner's ray with many.

    A candidate sits on a sphere around the image, along the average of its gradients. The sphere starts at the
    certified radius, and moves by a signed certificate: an estimate of the distance that is still to go.

    Args:
        effort: Scales the steps and the final search. More finds slightly closer examples, in more time.
        draws: Noisy copies of a point at each step. A deterministic model ignores it.
        sigma: The attack's own estimate of σ. The judge keeps the true one.
    """

    effort: float = 1.0
    draws: int = 32
    sigma: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.effort <= 400:
            raise InputError(f"effort must be above 0 and at most 400, not {self.effort}")
        check_count("draws", self.draws, MAX_STEP_DRAWS, least=2)
        if self.sigma is not None:
            check_positive("the attack's sigma", self.sigma)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        rows = torch.arange(len(images), device=images.device)
        targets = victim.observe(images, rows, 2 * self.draws).nearest_classes(labels)[:, : HEATS[0][0]]
        owners = rows.repeat_interleave(targets.shape[1])
        race = _Candidates(owners, targets.flatten(), torch.zeros_like(images[owners]), radii[owners], radii[owners] * 0)

        step = 0
        for width, steps, share in HEATS:
            race = race.nearest(len(images), width)
            for _ in range(math.ceil(steps * self.effort)):
                self._advance(victim, race, images, labels, radii, step, max(round(share * self.draws), 4))
                step += 1

        race = race.nearest(len(images), 1)
        winners = race.select(rows)
        for final in range(1, math.ceil(MOST_FINAL_STEPS * self.effort) + 1):
            self._advance(victim, race, images, labels, radii, step + final, max(self.draws, 4))
            winners.direction[race.owner], winners.distance[race.owner] = race.direction, race.distance
            if final >= FINAL_STEPS * self.effort:
                race = race.select(race.loss_to_noise() > TOLERANCE / self.effort)
                if not len(race.owner):
                    break
        return search_ray(victim, images, labels, unit(winners.direction), winners.distance, rows, self.effort)

    @staticmethod
    def _advance(
        victim: Victim, race: "_Candidates", images: Tensor, labels: Tensor, radii: Tensor, step: int, draws: int
    ) -> None:
        origins = images[race.owner]
        points = at_distance(origins, race.direction, race.distance).requires_grad_()
        gradient, to_go = victim.observe(points, race.owner, draws).toward(race.target, labels[race.owner])
        # Where the network is flat, any direction is better than none.
        gradient = unit(gradient)
        gradient = torch.where(each(norms(gradient) > 0, gradient), gradient, unit(torch.randn_like(gradient)))

        # Early gradients come from far away and are forgotten fast. Later ones are averaged, against their noise.
        rate = MEMORY / (step + MEMORY)
        race.direction = race.direction.lerp(gradient, rate)
        race.weight = (1 - rate) ** 2 * race.weight + rate**2

        offsets = points.detach() - origins
        # The box wastes a part of each step outward.
        progress = dots(unit(race.direction), unit(offsets)).clamp_min(0.5) if step else 0.8
        reached, stride = norms(offsets), max(rate, 0.3)
        distance = race.distance + stride * to_go / progress if step else to_go / progress
        if step:  # an estimate from one look can be wild
            distance = distance.clamp(reached / 2, 2 * race.distance + victim.sigma + 1e-3)
        race.distance = distance.clamp(max=math.sqrt(images[0].numel()) / (1 if step else 8)).maximum(radii[race.owner])


@dataclass
class _Candidates:
    """One row for each pair of an image and a target class, grouped by image."""

    owner: Tensor
    target: Tensor
    #: A moving average of unit gradients.
    direction: Tensor
    distance: Tensor
    #: The sum of the squared weights in that average.
    weight: Tensor

    def select(self, rows: Tensor) -> "_Candidates":
        return _Candidates(*(getattr(self, field.name)[rows] for field in fields(self)))

    def nearest(self, images: int, count: int) -> "_Candidates":
        """Each image's `count` nearest candidates."""
        order = self.distance.view(images, -1).argsort(dim=1, stable=True)
        first_rows = torch.arange(images, device=order.device)[:, None] * order.shape[1]
        return self.select((first_rows + order[:, :count]).flatten())

    def loss_to_noise(self) -> Tensor:
        """The share of distance lost to the noise left in the average: the less its terms agree, the shorter it is."""
        agreement = norms(self.direction).square()
        return self.weight * (1 - agreement) / (2 * (agreement - self.weight).clamp_min(1e-6))
