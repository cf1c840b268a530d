"""The upper end of a bracket: the nearest counterexample that the verifier has met."""

import math

import torch
from torch import Tensor, nn

from certgap import progress
from certgap.certification.victim import NOTHING
from certgap.execution.profiling import logits_of
from certgap.geometry import Norm, dots, each, inside_box, unit
from certgap.logits import against_rival, pick

#: The leading rivals that a search aims at, and those that are left of them after a third of its steps.
RIVALS, FINALISTS = 9, 3
#: A step is this share of the radius, at first and at last.
FIRST_STEP, LAST_STEP = 0.5, 0.01
#: The radius moves by at most this share of a step, and the newest gradient has this weight in the direction.
GROWTH, NEWEST = 0.4, 0.3
#: The first gradients are taken under noise of this share of the radius, which smooths local optima away. A ball
#: without corners takes twice as much. All of these were tuned on training images, on Wong and Kolter's network.
JITTER = 1.0


class Counterexamples:
    """For a batch of one image, and a network in float32 whose margins are exact to `rounding`."""

    def __init__(self, network: nn.Module, image: Tensor, label: int, norm: Norm, rounding: float, seed: int) -> None:
        self.network, self.image, self.label, self.norm, self.rounding = network, image, label, norm, rounding
        self.point, self.rival, self.distance = image, NOTHING, math.inf
        self._generator = torch.Generator(image.device).manual_seed(seed)

    def attack(self, start: float, limit: float, steps: int) -> None:
        """Search toward the leading rivals, from the image. `start` and `limit` are as for `descend`."""
        logits = logits_of(self.network, self.image)[0].clone()
        logits[self.label] = -math.inf
        targets = logits.topk(min(RIVALS, len(logits) - 1)).indices
        points = self.image.expand(len(targets), *self.image.shape[1:])
        jitter = JITTER * (1 if self.norm.has_corners else 2)
        points, estimates = self.descend(points, targets, start, limit, steps // 3, jitter)
        nearest = estimates.argsort(stable=True)[:FINALISTS]
        start = min(max(start, float(estimates.min())), limit)
        self.descend(points[nearest], targets[nearest], start, limit, steps - steps // 3, jitter)

    def descend(
        self, points: Tensor, targets: Tensor, start: float, limit: float, steps: int, jitter: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Projected gradient descent on each target's margin, in a ball that follows the linearised boundary.

        The ball's radius starts at `start`, and stays within `limit`. Without `jitter` the search is local.

        Returns:
            The last points, and an estimate of each target's distance.
        """
        images, labels = self.image.expand_as(points), torch.full_like(targets, self.label)
        limit, first = limit * (1 - 1e-5), FIRST_STEP / (1 if jitter else 4)  # rounding must take no point past it
        radii, direction = points.new_full((len(points),), min(start, limit)), torch.zeros_like(points)
        best = points = self.norm.nearest(points, images, radii)
        distances = torch.full_like(radii, math.inf)
        for step in range(steps):
            progress.report(0)  # no share of the budget, but a listener may stop the search
            share = (1 + math.cos(math.pi * min(step / (0.8 * steps), 1))) / 2
            size, seen = max(first * share, LAST_STEP * (1 - step / steps)), points
            if jitter and share:
                noise = torch.randn(points.shape, generator=self._generator, device=points.device)
                seen = points + noise * each(radii * (jitter * share / self.norm.diameter(self.image.numel())), points)
            with torch.enable_grad():
                logits = logits_of(self.network, seen := seen.detach().requires_grad_())
                lead = (pick(logits, targets) - pick(logits, labels)).sum()
                (gradient,) = torch.autograd.grad(lead + 0 * seen.sum(), seen)  # zero if the network detaches its input
            logits = logits_of(self.network, points) if jitter and share else logits.detach()
            slack = self.rounding + 1e-5 * logits.abs().amax(1)
            lengths = self.norm.measure(points - images)
            closer = (against_rival(logits, labels) < -slack) & (lengths < distances)
            best, distances = points.where(each(closer, points), best), lengths.where(closer, distances)

            free = inside_box(gradient, points)
            to_go = (pick(logits, labels) - pick(logits, targets) + 2 * slack) / dots(free, self.norm.steepest(free))
            most = max(GROWTH * size, LAST_STEP)
            grown = (radii * (1 + (to_go / radii).nan_to_num(1).clamp(-most, most))).clamp_max(limit)
            direction = direction.lerp(unit(gradient), NEWEST)
            change = (points - images) / each(radii, points) + size * self.norm.steepest(inside_box(direction, points))
            points, radii = self.norm.nearest(images + change * each(grown, points), images, grown), grown
        self._keep(best, distances)
        return points, radii + to_go.nan_to_num(math.inf)

    def _keep(self, points: Tensor, distances: Tensor) -> None:
        least, row = distances.min(0)
        if least < self.distance:
            self.point = points[row][None]
            self.rival = int(logits_of(self.network, self.point).argmax())
            self.distance = float(self.norm.measure(self.point.cpu().double() - self.image.cpu().double()))
