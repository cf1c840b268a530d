"""Branch and bound on one margin of a reduced network.

A domain fixes the signs of some ReLUs. It is closed once its bound is positive in float64, or else split on the ReLU
whose chord costs it most. Taking the newest domains first keeps few of them open.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.certification.bounds.budget import Budget
from certgap.certification.bounds.dual import Problems, Solution, bound, search
from certgap.certification.bounds.leaves import solve_leaf
from certgap.certification.bounds.reduced import Reduced

#: The most float32 values of the open domains together: 1 GiB.
MAX_OPEN_VALUES = 1 << 28
#: A child starts from its parent's α and β, and so needs few steps.
STEPS = 8
#: The minimisers of a batch's worst domains that are shown to the caller.
SUSPECTS = 4
#: Solving a domain outright counts as so many.
LEAF_DOMAINS = 16


class Tree:
    """The open domains of one margin. The network's bounds may be narrowed between two calls of `grow`."""

    def __init__(self, network: Reduced, root: Solution) -> None:
        self.network = network
        self.open = [self._children(root)]
        self.open[0].pace.fill_(1)
        #: The minimiser δ of a domain that has nothing left to split and is not closed. The tree then proves nothing.
        self.witness: Tensor | None = None

    def grow(self, budget: Budget, refutes: Callable[[Tensor], bool]) -> bool:
        """Go on until the margin is proved, which gives True, or the budget or the memory runs out.

        It also stops at a `witness`, or if `refutes` finds a counterexample from some δ, shaped (points, pixels).
        """
        while self.open and self.witness is None:
            held = sum(part.slopes.numel() + 5 * part.rows.numel() for part in self.open)
            if budget.left <= 0 or held > MAX_OPEN_VALUES:
                return False
            solution = search(self.network, self._take(min(self.network.batch, budget.left)), STEPS)
            closed = solution.bounds > 0
            if len(likely := closed.nonzero()[:, 0]):
                closed[likely] = bound(self.network, solution.problems.select(likely)) > 0
            budget.spend(len(closed))
            leaves = ~closed & ((solution.problems.signs[1:] != 0).sum(0) == self.network.size)
            for column in leaves.nonzero():
                proved, change = solve_leaf(self.network, solution.problems.select(column))
                budget.spend(LEAF_DOMAINS)
                if not proved:
                    self.witness = change
                    return False
            if len(left := (~closed & ~leaves).nonzero()[:, 0]):
                solution = solution.select(left[solution.bounds[left].argsort(descending=True, stable=True)])
                self.open.append(self._children(solution))
                if refutes(solution.change[:, -SUSPECTS:].T):
                    return False
        return self.witness is None

    def _take(self, size: int) -> Problems:
        """The newest domains, with no more padding of their terms than they need."""
        parts: list[Problems] = []
        while self.open and (room := size - sum(part.width for part in parts)):
            last = self.open.pop()
            if last.width > room:
                self.open.append(Problems(*(tensor[:, :-room].clone() for tensor in last)))
            parts.append(Problems(*(tensor[:, -room:] for tensor in last)))
        joined = Problems.join(parts)
        order = (joined.signs == 0).byte().argsort(dim=0, stable=True)[: int((joined.signs != 0).sum(0).max())]
        return Problems._make([*(terms.gather(0, order) for terms in joined[:4]), *joined[4:]])

    def _children(self, solution: Solution) -> Problems:
        """Both halves of each domain, side by side."""
        network, parents, sizes = self.network, solution.problems, solution.negative.abs()
        # The widest neuron breaks a tie. One that is split already scores −1, as does a spare row for the other terms.
        scores = solution.costs(network) + 1e-12 * (network.rough.upper - network.rough.lower).clamp_min(0)
        scores = F.pad(scores.nan_to_num(0), (0, 0, 0, 1))
        scores.scatter_(0, parents.rows.where(parents.signs != 0, network.size).clamp_max(network.size), -1.0)
        neurons = scores.argmax(0)
        # β is expected to be about as large as the coefficient on the neuron's output.
        scales = sizes.gather(0, neurons[None])[0] + 0.1 * sizes.amax(0) + 1e-3
        halves = torch.arange(2 * parents.width, device=neurons.device)
        columns, active = halves // 2, (halves % 2).float()
        children = parents.select(columns).constrained(neurons[columns], 2 * active - 1, scales[columns])
        children.slopes.scatter_(0, children.rows[-1:], active[None])
        return children
