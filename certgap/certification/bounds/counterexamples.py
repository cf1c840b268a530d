"""The upper end of a bracket: the nearest counterexample that the verifier has met."""

import math

import torch
from torch import Tensor, nn

from certgap.certification.victim import NOTHING
from certgap.geometry import Norm, dots, each
from certgap.logits import against_rival, pick

#: The leading rivals that a search aims at.
RIVALS = 9
#: A step is this share of the radius, at first and at last. Once it has met a counterexample, the radius itself moves
#: by at most `GROWTH` steps.
FIRST_STEP, LAST_STEP, GROWTH, MOMENTUM = 0.5, 0.004, 0.4, 0.6


class Counterexamples:
    """For a batch of one image, and a network in float32 whose margins are exact to `rounding`."""

    def __init__(self, network: nn.Module, image: Tensor, label: int, norm: Norm, rounding: float, seed: int) -> None:
        self.network, self.image, self.label, self.norm, self.rounding = network, image, label, norm, rounding
        self.point, self.rival, self.distance = image, NOTHING, math.inf
        self._generator = torch.Generator().manual_seed(seed)

    def attack(self, start: float, limit: float, steps: int, restarts: int) -> None:
        """Search toward each leading rival, from the image and from random points at the distance `start`."""
        logits = self.network(self.image.clone())[0].clone()
        logits[self.label] = -math.inf
        targets = logits.topk(min(RIVALS, len(logits) - 1)).indices
        noise = torch.randn(len(targets) * (1 + restarts), *self.image.shape[1:], generator=self._generator)
        noise[: len(targets)] = 0
        points = self.image + start * self.norm.steepest(noise.to(self.image))
        self.descend(points, targets.repeat(1 + restarts), start, limit, steps)

    def descend(
        self, points: Tensor, targets: Tensor, start: float, limit: float, steps: int, first_step: float = FIRST_STEP
    ) -> None:
        """Projected gradient descent on each target's margin, in a ball that follows the linearised boundary.

        The ball's radius starts at `start`, and stays within `limit`.
        """
        images, labels = self.image.expand_as(points), torch.full_like(targets, self.label)
        radii, momentum = points.new_full((len(points),), start), torch.zeros_like(points)
        limit *= 1 - 1e-5  # so that rounding takes no point past it
        points = self.norm.nearest(points, images, radii.clamp_max_(limit))
        best, distances = points, torch.full_like(radii, math.inf)
        for step in range(steps):
            size = first_step * (LAST_STEP / first_step) ** (step / max(steps - 1, 1))
            with torch.enable_grad():
                logits = self.network(points.requires_grad_().clone())
                margins = pick(logits, labels) - pick(logits, targets)
                (gradient,) = torch.autograd.grad(-margins.sum(), points)
            points, logits = points.detach(), logits.detach()
            slack = self.rounding + 1e-5 * logits.abs().amax(1)
            lengths = self.norm.measure(points - images)
            closer = (against_rival(logits, labels) < -slack) & (lengths < distances)
            best, distances = points.where(each(closer, points), best), lengths.where(closer, distances)
            free = gradient * torch.where(gradient > 0, points < 1, points > 0)
            slope = dots(free, self.norm.steepest(free))
            growth = ((margins.detach() + 4 * slack) / (slope * radii)).nan_to_num(1)
            most = torch.where(distances.isinf(), GROWTH * FIRST_STEP, GROWTH * size)
            grown = (radii * (1 + growth.clamp_min(-GROWTH * size).minimum(most))).clamp_max(limit)
            momentum = momentum.lerp(self.norm.unit(free), 1 - MOMENTUM)
            change = (points - images) / each(radii, points) + size * self.norm.steepest(momentum)
            points, radii = self.norm.nearest(images + change * each(grown, points), images, grown), grown
        least, row = distances.min(0)
        if least < self.distance:
            self.point = best[row][None]
            self.rival = int(self.network(self.point.clone()).argmax())
            self.distance = float(self.norm.measure(self.point.cpu().double() - self.image.cpu().double()))
