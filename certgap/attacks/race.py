"""CAAPlus's race between target classes. No step of it waits for the device."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from certgap.certification.victim import Victim
from certgap.execution.hardware import is_accelerator
from certgap.geometry import dots, each, inside_box, norms, unit

#: The share of the first step that the box is taken to leave, and the least that is assumed of a later one.
FIRST_USEFUL, LEAST_USEFUL = 0.8, 0.5
#: A step changes the distance by at least this share of the estimate of what is still to go.
LEAST_GAIN = 0.3
#: The share of the steps after which there is no jitter, so that the last gradients are the candidate's own.
JITTER_ENDS = 0.9
#: In the progress reports, a step that most races do not reach counts as this share of one.
RARE_STEP = 0.05


@dataclass(frozen=True)
class Schedule:
    """The length of a race, and how its candidates move."""

    #: The heats: (targets, steps, share of a step's draws).
    heats: tuple[tuple[int, int, float], ...]
    #: The winner's least and most further steps.
    final_steps: tuple[int, int]
    #: The newest gradient has a weight of `memory / (step + memory)` in the average, and at least `least_rate`.
    memory: float
    least_rate: float = 0.0
    #: The first and last projected step, over the distance. Without them, a candidate lies along its average.
    strides: tuple[float, float] | None = None
    #: The first gradients are taken under Gaussian noise, of this σ over a value's share of the distance (in L∞, all).
    jitter: float = 0.0

    @property
    def steps(self) -> int:
        return sum(steps for _, steps, _ in self.heats) + self.final_steps[1]

    def share_done(self, step: int) -> float:
        """The share of the draws spent after so many steps. The winner seldom takes more than its least steps."""
        least, most = self.final_steps
        spent = total = 0.0
        for width, steps, share in (*self.heats, (1, least, 1.0), (1, most - least, RARE_STEP)):
            spent, total = spent + width * share * min(max(step, 0), steps), total + width * share * steps
            step -= steps
        return spent / total

    def scaled(self, effort: float) -> "Schedule":
        """With so many times the steps."""
        heats = tuple((width, math.ceil(steps * effort), share) for width, steps, share in self.heats)
        least, most = (math.ceil(steps * effort) for steps in self.final_steps)
        return replace(self, heats=heats, final_steps=(least, most))


@dataclass
class Candidates:
    """One row for each pair of an image and a target class, grouped by image."""

    owner: Tensor
    target: Tensor
    #: A moving average of unit gradients.
    average: Tensor
    #: The sum of the squared weights in that average.
    weight: Tensor
    #: The candidate lies along this direction from its image, at this distance.
    heading: Tensor
    distance: Tensor

    def select(self, rows: Tensor) -> "Candidates":
        return Candidates(*(getattr(self, field.name)[rows] for field in fields(self)))

    def loss_to_noise(self) -> Tensor:
        """The share of distance lost to the noise left in the average: the less its terms agree, the shorter it is."""
        agreement = norms(self.average).square()
        return self.weight * (1 - agreement) / (2 * (agreement - self.weight).clamp_min(1e-6))


class Race:
    """Candidates for the images in `rows`, one for each of their `targets`, which are shaped (rows, targets)."""

    def __init__(
        self,
        victim: Victim,
        images: Tensor,
        labels: Tensor,
        radii: Tensor,
        schedule: Schedule,
        rows: Tensor,
        targets: Tensor,
    ) -> None:
        self.victim, self.images, self.labels, self.radii, self.schedule = victim, images, labels, radii, schedule
        self.width, self.step = targets.shape[1], 0
        owners = rows.repeat_interleave(self.width)
        still = torch.zeros_like(images[owners])
        self.field = Candidates(owners, targets.flatten(), still, 0 * radii[owners], still, radii[owners])

    def leaders(self, count: int = 1) -> Candidates:
        """Each image's `count` nearest candidates."""
        order = self.field.distance.view(-1, self.width).argsort(dim=1, stable=True)
        first_rows = torch.arange(len(order), device=order.device)[:, None] * self.width
        return self.field.select((first_rows + order[:, :count]).flatten())

    def narrow(self, width: int) -> None:
        """Go on with each image's nearest candidates."""
        self.field, self.width = self.leaders(width), min(width, self.width)

    def keep(self, wanted: Tensor) -> bool:
        """Go on with some images, by a flag for each of their candidates, and tell if there are any. This waits."""
        self.field = self.field.select(wanted.nonzero()[:, 0])
        return len(self.field.owner) > 0

    def advance(self, draws: int) -> None:
        """One step of every candidate. The first starts from the image itself."""
        field, schedule, norm = self.field, self.schedule, self.victim.norm
        origins, progress = self.images[field.owner], self.step / schedule.steps
        cosine = (1 + math.cos(math.pi * progress)) / 2
        if schedule.strides:
            points = (origins + each(field.distance, origins) * field.heading).clamp(0, 1)
        else:
            points = norm.at_distance(origins, field.heading, field.distance)
        jitter = schedule.jitter * cosine if progress < JITTER_ENDS and self.step else 0.0
        gradient, to_go = self._look(points, jitter, draws)

        # Early gradients come from far away and are soon forgotten. Later ones are averaged, against their noise.
        rate = max(schedule.memory / (self.step + schedule.memory), schedule.least_rate)
        field.average = field.average.lerp(gradient, rate)
        field.weight = (1 - rate) ** 2 * field.weight + rate**2
        field.distance = self._next_distance(points - origins, to_go, rate)
        if schedule.strides:
            first, last = schedule.strides
            stride = last + (first - last) * cosine if self.step else 1.0
            heading = field.heading + stride * norm.steepest(inside_box(field.average, points))
            distances = each(field.distance, origins).clamp_min(1e-12)
            field.heading = (norm.project(origins + distances * heading, origins, field.distance) - origins) / distances
        else:
            field.heading = norm.steepest(field.average)
        self.step += 1

    def _look(self, points: Tensor, jitter: float, draws: int) -> tuple[Tensor, Tensor]:
        """Unit gradients toward the targets, and the distances still to go."""
        field = self.field
        if jitter:
            spread = jitter / self.victim.norm.diameter(points[0].numel()) * field.distance
            points = points + each(spread, points) * torch.randn_like(points)
        look = self.victim.observe(points.detach().requires_grad_(), field.owner, max(draws, 4))
        gradient, to_go = look.toward(field.target, self.labels[field.owner])
        gradient = unit(gradient)
        # Where the network is flat, any direction is better than none. Asking whether it is would make a GPU wait.
        flat = norms(gradient) == 0
        if is_accelerator(points.device) or flat.any():
            gradient = torch.where(each(flat, gradient), unit(torch.randn_like(gradient)), gradient)
        return gradient, to_go

    def _next_distance(self, offsets: Tensor, to_go: Tensor, rate: float) -> Tensor:
        """The box wastes a part of each step outward, and an estimate from one look can be wild."""
        field, norm = self.field, self.victim.norm
        diameter = norm.diameter(offsets[0].numel())
        if not self.step:
            distance = (to_go / FIRST_USEFUL).clamp(max=diameter / 8)
        else:
            useful = dots(unit(field.average, norm.dual_order), norm.unit(offsets)).clamp_min(LEAST_USEFUL)
            distance = field.distance + max(rate, LEAST_GAIN) * to_go / useful
            most = (2 * field.distance + self.victim.sigma + 1e-3).clamp(max=diameter)
            distance = distance.clamp(norm.measure(offsets) / 2, most)
        return distance.maximum(self.radii[field.owner])  # the certificate rules out anything nearer
