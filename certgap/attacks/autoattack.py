"""AutoAttack's version for randomised models (Croce and Hein, 2020): APGD on the cross-entropy, then on DLR."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import AnyNormAttack, IterativeAttack, Proposals, check_lengths
from certgap.attacks.closest import Closest
from certgap.certification.victim import Victim
from certgap.errors import check_count
from certgap.geometry import each
from certgap.logits import against_rival, log_odds

Loss = Callable[[Tensor, Tensor], Tensor]
#: The first budget over the certified radius, as in Cullen et al., and its least share of the box's diameter.
FIRST_BUDGET, LEAST_BUDGET = 6, 1 / 32


@dataclass(kw_only=True)
class AutoAttack(IterativeAttack, AnyNormAttack):
    """APGD has a fixed budget ε. This doubles ε until it succeeds, and then bisects, from the closest point so far.

    A step of APGD on the loss L is `z = P(x + η · steepest(∇L))` and `x ← P(x + 0.75 (z − x) + 0.25 (x − x_before))`,
    where P projects on to the ball and the box. η starts at 2ε, and halves where the loss has stalled. If radii are
    asked about, the budgets are those radii. The published ensemble's targeted runs, FAB and Square are not here.
    https://arxiv.org/abs/2003.01690

    Args:
        steps: The iterations of each APGD run.
        epsilon: The first budget. By default 6 times the certified radius.
        searches: The budgets to try after the first. With 0 this is the fixed-budget attack.
    """

    steps: int = 20
    epsilon: float | None = None
    searches: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("searches", self.searches, 100, least=0)
        check_lengths(epsilon=self.epsilon)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        limit = victim.norm.diameter(images[0].numel())
        # A loose certificate says little about the scale, and doubling up from it would use every search.
        budget = (FIRST_BUDGET * radii).clamp(LEAST_BUDGET * limit, limit)
        failed_at, rows = radii.clone(), closest.undecided_rows(radii)
        losses = (_cross_entropy, _dlr)[: 1 + (victim.classes > 2)]  # DLR needs three classes
        runs = (self.searches + 1) * len(losses)
        for search in range(self.searches + 1):
            if self.epsilon and not search:
                budget = torch.full_like(radii, self.epsilon)
            elif victim.radii:  # the middle one of those that are still open
                counts = closest.open_radii(failed_at).cumsum(1)
                budget, rows = closest.asked[(2 * counts < counts[:, -1:]).sum(1)], counts[:, -1].nonzero()[:, 0]
            left = rows
            for run, loss in enumerate(losses, search * len(losses)):
                with progress.part(run / runs, (run + 1) / runs):
                    left = self._apgd(closest, left, budget[left], loss) if len(left) else left
            failed_at[left] = budget[left]
            found = closest.distances.isfinite()
            budget = torch.where(found, (failed_at + closest.distances) / 2, (2 * budget).clamp(max=limit))
            rows = (failed_at < 0.99 * closest.distances.clamp(max=limit)).nonzero()[:, 0]
        return closest.proposals()

    def _apgd(self, closest: Closest, rows: Tensor, budget: Tensor, loss: Loss) -> Tensor:
        """One run. Returns the rows on which it failed."""
        norm, images = closest.victim.norm, closest.images[rows]

        def projected(points: Tensor) -> Tensor:
            return norm.nearest(points, images, budget)

        start = closest.points[rows]
        if loss is _dlr:  # the run on the cross-entropy has just failed from this very point
            start = start + each(budget, start) * norm.steepest(torch.randn_like(start))
        points = previous = best_points = projected(start)
        best_ascent, size = torch.zeros_like(points), 2 * budget
        best = best_at_check = last = torch.full_like(budget, -math.inf)
        rises, halved = torch.zeros_like(budget), torch.zeros_like(budget, dtype=torch.bool)
        window = max(round(0.22 * self.steps), 1)
        check = window
        for step in range(self.steps + 1):
            progress.report_step(step, self.steps + 1)
            look = self.look(closest.victim, points, rows)
            going = ~closest.offer(rows, look)
            left = going.nonzero()[:, 0]
            if step == self.steps or not len(left):
                return rows[left]
            value = loss(look.scores, closest.labels[rows])
            ascent, value = norm.steepest(look.gradient(value * going)), value.detach()
            better = each(value > best, points)
            best_points, best_ascent = points.where(better, best_points), ascent.where(better, best_ascent)
            best, rises, last = best.maximum(value), rises + (value > last), value

            if step == check:  # where progress has stalled, halve the step and return to the best point
                halved = (rises < 0.75 * window) | (~halved & (best <= best_at_check))
                size, back = size.where(~halved, size / 2), each(halved, points)
                points, ascent = best_points.where(back, points), best_ascent.where(back, ascent)
                window = max(window - round(0.03 * self.steps), round(0.06 * self.steps), 1)
                check, rises, best_at_check = check + window, torch.zeros_like(rises), best

            ahead, share = projected(points + each(size, points) * ascent), 0.75 if step else 1.0
            points, previous = projected(points + share * (ahead - points) + (1 - share) * (points - previous)), points
            rows, images, budget, size, points, previous = (
                t[left] for t in (rows, images, budget, size, points, previous)
            )
            best, best_points, best_ascent = best[left], best_points[left], best_ascent[left]
            best_at_check, last, rises, halved = best_at_check[left], last[left], rises[left], halved[left]
        return rows


def _cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    return -log_odds(scores, labels)


def _dlr(scores: Tensor, labels: Tensor) -> Tensor:
    """The difference of logits ratio, which does not depend on their scale."""
    top = scores.topk(3).values
    return -against_rival(scores, labels) / (top[:, 0] - top[:, 2] + 1e-12)
