"""The Certification Aware Attack of Cullen et al. (ICML 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certgap.attacks.base import IterativeAttack, Proposals
from certgap.attacks.closest import Closest
from certgap.certification.victim import Estimator, Observation, Victim
from certgap.errors import check_positive
from certgap.geometry import each, norms, unit
from certgap.logits import best_other, pick

#: The walk back ends below this radius, or after this many of its steps without a closer point.
LEAST_RADIUS, PATIENCE = 0.01, 10


@dataclass(kw_only=True)
class CAA(IterativeAttack):
    """Step out of every ball that is certified for the label, then walk back inside the adversarial certificates.

    It proposes the closest point that it has observed to be certified for another class.

    Args:
        min_step: The shortest step toward the boundary.
        max_step: The longest step.
        delta: The share by which a step overshoots the certified balls.
    """

    estimator: Estimator = "gumbel"
    min_step: float = 0.01
    max_step: float = 0.125
    delta: float = 0.025

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("min_step", self.min_step)
        check_positive("max_step - min_step", self.max_step - self.min_step, or_zero=True)
        check_positive("delta", self.delta, or_zero=True)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        rows, points = torch.arange(len(images), device=images.device), images
        centres, sizes = images[:, None][:, :0], radii[:, None][:, :0]
        stalled = torch.zeros_like(labels)
        for _ in range(self.steps):
            look = self.look(victim, points, rows)
            radius, on_label = look.radius, look.prediction == labels[rows]
            certified = ~on_label & (radius > 0)
            stalled[rows] += certified & ~closest.keep(rows, look, certified)
            centres = torch.cat([centres, points[:, None]], 1)
            sizes = torch.cat([sizes, (radius * on_label)[:, None]], 1)

            ascent = unit(look.gradient(_top_two_gap(look) * ~certified))
            home = images[rows] - points
            direction = torch.where(each(certified, points), unit(home), ascent * each(1 - 2 * on_label, points))
            forward = ((1 + self.delta) * ball_exit(points, direction, centres, sizes)).clamp(
                self.min_step, self.max_step
            )
            back = torch.minimum((0.95 * radius).clamp(max=self.max_step), norms(home))
            length = torch.where(on_label, forward, torch.where(certified, back, min(4 * self.min_step, self.max_step)))
            points = (points + each(length, points) * direction).clamp(0, 1)

            going = (~(certified & (radius < LEAST_RADIUS)) & (stalled[rows] < PATIENCE)).nonzero()[:, 0]
            rows, points, centres, sizes = rows[going], points[going], centres[going], sizes[going]
            if not len(rows):
                break
        return closest.proposals()


def _top_two_gap(look: Observation) -> Tensor:
    """E0 − E1, or the difference of their logarithms where E1 is too small to give a gradient."""
    runner_up = best_other(look.scores, look.prediction).indices
    expectations = look.scores.softmax(1)
    first, second = pick(expectations, look.prediction), pick(expectations, runner_up)
    return torch.where(second > 1e-4, first - second, pick(look.scores, look.prediction) - pick(look.scores, runner_up))


def ball_exit(points: Tensor, directions: Tensor, centres: Tensor, radii: Tensor) -> Tensor:
    """The shortest step along each unit direction whose end lies in none of that point's balls.

    `centres` is shaped (points, balls, ...), and `radii` (points, balls).
    """
    offsets = (centres - points[:, None]).flatten(2)
    along = (offsets @ directions.flatten(1)[..., None])[..., 0]
    half_chord = (radii.square() - offsets.square().sum(2) + along.square()).clamp_min(0).sqrt()
    enters, leaves = along - half_chord, along + half_chord
    # The answer is no step or some ball's exit: the first of those that no other ball covers.
    candidates = torch.cat([leaves.clamp_min(0), torch.zeros_like(leaves[:, :1])], 1)[..., None]
    covered = ((enters[:, None] < candidates) & (candidates < leaves[:, None])).any(2)
    return candidates[..., 0].masked_fill(covered, torch.inf).amin(1)
