"""The Certification Aware Attack of Cullen et al. (ICML 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import AnyNormAttack, IterativeAttack, Proposals, check_lengths
from certgap.attacks.closest import Closest
from certgap.certification.victim import Estimator, Observation, Victim
from certgap.errors import check_positive
from certgap.geometry import Norm, each
from certgap.logits import best_other, pick

#: The authors' shortest and longest step, in L2.
MIN_STEP, MAX_STEP = 0.01, 0.125
#: As in their code, the walk back ends below this L2 radius, or after this many of its steps without a closer point.
LEAST_RADIUS, PATIENCE = 0.01, 10


@dataclass(kw_only=True)
class CAA(IterativeAttack, AnyNormAttack):
    """Step out of every ball that is certified for the label, then walk back inside the adversarial certificates.

    E0 and E1 are the two largest class expectations at the point, and r is its certified radius.

    - The label leads: move along steepest(−∇(E0 − E1)), by (1 + delta) times the way out of all certified balls so far.
    - Another class leads without a certificate: move along steepest(∇(E0 − E1)), by 4 · min_step.
    - Another class is certified: move toward the image by 0.95 · r.

    It proposes the closest point that it has observed to be certified for another class.
    https://arxiv.org/abs/2302.04379

    Args:
        min_step: The shortest step toward the boundary, in the certifier's norm. By default 0.01 in L2.
        max_step: The longest step. By default 0.125 in L2. In other norms both defaults go through `Norm.from_l2`.
        delta: The share by which a step overshoots the certified balls.
    """

    estimator: Estimator = "gumbel"
    min_step: float | None = None
    max_step: float | None = None
    delta: float = 0.025

    def __post_init__(self) -> None:
        super().__post_init__()
        check_lengths(min_step=self.min_step, max_step=self.max_step)
        if self.min_step and self.max_step:
            check_positive("max_step - min_step", self.max_step - self.min_step, or_zero=True)
        check_positive("delta", self.delta, or_zero=True)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        norm, rows = victim.norm, closest.undecided_rows(radii)
        shortest, longest, least_radius = (
            norm.from_l2(n, images[0].numel()) for n in (MIN_STEP, MAX_STEP, LEAST_RADIUS)
        )
        longest = self.max_step or max(longest, self.min_step or 0)
        shortest = self.min_step or min(shortest, longest)
        points, stalled = images[rows], torch.zeros_like(labels)
        centres, sizes = points[:, None][:, :0], radii[rows, None][:, :0]
        for step in range(self.steps) if len(rows) else ():
            progress.report_step(step, self.steps, len(rows) / len(images))
            look = self.look(victim, points, rows)
            with progress.part(step / self.steps, (step + 1) / self.steps):  # a certifier may report its search
                radius, on_label = look.radius, look.prediction == labels[rows]
            certified = ~on_label & look.confident
            stalled[rows] += certified & ~closest.keep(rows, look, certified)
            centres = torch.cat([centres, points[:, None]], 1)
            sizes = torch.cat([sizes, (radius * on_label)[:, None]], 1)

            ascent = norm.steepest(look.gradient(_top_two_gap(look) * ~certified))
            home = images[rows] - points
            direction = torch.where(each(certified, points), norm.unit(home), ascent * each(1 - 2 * on_label, points))
            forward = ((1 + self.delta) * ball_exit(points, direction, centres, sizes, norm)).clamp(shortest, longest)
            back = torch.minimum((0.95 * radius).clamp(max=longest), norm.measure(home))
            length = torch.where(on_label, forward, torch.where(certified, back, min(4 * shortest, longest)))
            points = (points + each(length, points) * direction).clamp(0, 1)

            ended = (certified & (radius < least_radius)) | (stalled[rows] >= PATIENCE)
            going = (~ended & closest.undecided(radii)[rows]).nonzero()[:, 0]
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


def ball_exit(points: Tensor, directions: Tensor, centres: Tensor, radii: Tensor, norm: Norm) -> Tensor:
    """The shortest step along each unit direction whose end lies on no `Norm.chord` of that point's balls.

    `centres` is shaped (points, balls, ...), and `radii` (points, balls).
    """
    along, half_chord = norm.chord((centres - points[:, None]).flatten(2), radii, directions.flatten(1))
    enters, leaves = along - half_chord, along + half_chord
    # The answer is no step or some ball's exit: the first of those that no other ball covers.
    candidates = torch.cat([leaves.clamp_min(0), torch.zeros_like(leaves[:, :1])], 1)[..., None]
    covered = ((enters[:, None] < candidates) & (candidates < leaves[:, None])).any(2)
    return candidates[..., 0].masked_fill(covered, torch.inf).amin(1)
