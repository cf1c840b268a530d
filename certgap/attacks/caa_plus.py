"""CAAPlus: certgap's own certification-aware attack."""

import itertools
import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from certgap.attacks.base import Attack, Proposals, check_noise
from certgap.attacks.closest import search_ray
from certgap.certification.victim import Victim
from certgap.errors import InputError
from certgap.execution.hardware import is_accelerator
from certgap.geometry import at_distance, dots, each, norms, unit


@dataclass(frozen=True)
class _Schedule:
    #: The heats of the race between target classes: (targets, steps, share of a step's draws).
    heats: tuple[tuple[int, int, float], ...]
    #: The winner's least and most further steps.
    final_steps: tuple[int, int]
    #: The newest gradient has a weight of `memory / (step + memory)` in the average.
    memory: float


_NOISY = _Schedule(((9, 3, 0.125), (4, 10, 0.25), (2, 16, 0.25)), (20, 120), 2.5)
# Without noise a step costs one pass, and the boundary has many local minima, so the race is longer.
_EXACT = _Schedule(((9, 20, 1.0), (4, 20, 1.0), (2, 20, 1.0)), (30, 30), 6.0)
#: The winner stops once the noise in its direction costs less than this share of its distance.
TOLERANCE = 0.004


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
        check_noise(self.draws, self.sigma)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        schedule, rows = _NOISY if victim.sigma else _EXACT, torch.arange(len(images), device=images.device)
        targets = victim.observe(images, rows, 2 * self.draws).nearest_classes(labels)[:, : schedule.heats[0][0]]
        owners = rows.repeat_interleave(targets.shape[1])
        race = _Candidates(
            owners, targets.flatten(), torch.zeros_like(images[owners]), radii[owners], 0 * radii[owners]
        )
        rates = (schedule.memory / (step + schedule.memory) for step in itertools.count())

        for width, steps, share in schedule.heats:
            race = race.nearest(len(images), width)
            for _ in range(math.ceil(steps * self.effort)):
                _advance(victim, race, images, labels, radii, next(rates), round(share * self.draws))

        race = race.nearest(len(images), 1)
        winners, (least, most) = race.select(rows), (math.ceil(n * self.effort) for n in schedule.final_steps)
        for step in range(1, most + 1):
            _advance(victim, race, images, labels, radii, next(rates), self.draws)
            winners.direction[race.owner], winners.distance[race.owner] = race.direction, race.distance
            # Large images and deep networks have noisier gradients, and so go on for longer.
            if step >= least:
                race = race.select((race.loss_to_noise() > TOLERANCE / self.effort).nonzero()[:, 0])
                if not len(race.owner):
                    break
        return search_ray(victim, images, labels, unit(winners.direction), winners.distance, rows, self.effort)


def _advance(
    victim: Victim, race: "_Candidates", images: Tensor, labels: Tensor, radii: Tensor, rate: float, draws: int
) -> None:
    """One step of every candidate. The first, from the image itself, has a `rate` of 1."""
    origins, diagonal = images[race.owner], math.sqrt(images[0].numel())
    points = at_distance(origins, race.direction, race.distance).requires_grad_()
    gradient, to_go = victim.observe(points, race.owner, max(draws, 4)).toward(race.target, labels[race.owner])
    gradient = unit(gradient)
    # Where the network is flat, any direction is better than none. Asking whether it is would make a GPU wait.
    flat = norms(gradient) == 0
    if is_accelerator(images.device) or flat.any():
        gradient = torch.where(each(flat, gradient), unit(torch.randn_like(gradient)), gradient)
    # Early gradients come from far away and are soon forgotten. Later ones are averaged, against their noise.
    race.direction = race.direction.lerp(gradient, rate)
    race.weight = (1 - rate) ** 2 * race.weight + rate**2

    # The box wastes a part of each step outward, and an estimate from one look can be wild.
    if rate == 1:
        distance = (to_go / 0.8).clamp(max=diagonal / 8)
    else:
        offsets = points.detach() - origins
        useful = dots(unit(race.direction), unit(offsets)).clamp_min(0.5)
        distance = race.distance + max(rate, 0.3) * to_go / useful
        distance = distance.clamp(norms(offsets) / 2, (2 * race.distance + victim.sigma + 1e-3).clamp(max=diagonal))
    race.distance = distance.maximum(radii[race.owner])  # the certificate rules out anything nearer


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
