"""Optimised bounds on the unstable neurons, which narrow every later relaxation."""

import torch
from torch import Tensor

from certgap.certification.bounds.budget import Budget
from certgap.certification.bounds.dual import Problems, Solution, bound, search
from certgap.certification.bounds.reduced import Reduced

STEPS = 10
#: Under a margin's constraint, only the costliest chords are worth the work: those with this share of the whole cost.
COSTLIEST = 0.9
#: That constraint's multiplier is about this × the neuron's range over the margin's bound.
SCALE = 0.2


def tighten(network: Reduced, root: Solution, budget: Budget, constrained: bool) -> None:
    """Narrow the network's bounds in place, layer by layer, on as many neurons as the budget allows.

    If `constrained`, the root has one margin, and the bounds need hold only where that is not positive (Kotha et al.,
    2023, https://arxiv.org/abs/2302.01404). They then serve for no other margin, and may cross if it is positive
    everywhere.
    """
    costs = root.costs(network).amax(1)
    if not constrained:  # the first layer's bounds are exact
        costs[network.blocks[0].rows] = -1
    costs, order = costs.sort(descending=True, stable=True)
    worth = costs.cumsum(0) - costs < COSTLIEST * costs.sum() if constrained else costs >= 0
    chosen = order[worth][: max(budget.left, 0) // 2].sort().values
    for depth, block in enumerate(network.blocks[:-1], 1):
        rows = chosen[(chosen >= block.rows.start) & (chosen < block.rows.stop)]
        for part in rows.split(network.batch // 2) if len(rows) else ():
            signs = torch.cat([torch.ones_like(part), -torch.ones_like(part)])
            problems, limit = Problems.of(network, part.repeat(2), signs, pace=1.5), None if constrained else depth
            if constrained:
                problems = problems.constrained(*_margin_is_not_positive(network, root, problems.rows[0]))
            lower, negated = bound(network, search(network, problems, STEPS, limit).problems, limit).view(2, -1)
            network.tighten(part, lower, -negated)
            budget.spend(problems.width)


def _margin_is_not_positive(network: Reduced, root: Solution, neurons: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = SCALE * (network.upper - network.lower)[neurons, 0] / root.bounds.abs().clamp_min(1e-3)
    return root.problems.rows[0].expand_as(neurons), -torch.ones_like(neurons), scales
