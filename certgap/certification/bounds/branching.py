"""Branch and bound on one margin of a reduced network."""

from collections.abc import Callable

import torch
from torch import Tensor

from certgap.certification.bounds.dual import Problems, Solution, bound, search
from certgap.certification.bounds.operations import Relu
from certgap.certification.bounds.reduced import Reduced
from certgap.execution.hardware import is_accelerator

#: The values in one batch of domains, on a CPU and on a GPU.
BATCH_VALUES, GPU_BATCH_VALUES = 1 << 17, 1 << 24
#: The most slopes and terms of the open domains together: 1 GiB.
MAX_OPEN_VALUES = 1 << 28
STEPS, CANDIDATES, MODE, TRIAL = 12, 0, 0, 0.3
TIGHTEN_STEPS, CUT_SCALE = 12, 0.3


class Budget:
    """The domains that are left. Each problem that is bounded counts as one."""

    def __init__(self, domains: int, on_spend: Callable[[int], None]) -> None:
        self.left, self._on_spend = domains, on_spend

    def spend(self, domains: int) -> None:
        self.left -= domains
        self._on_spend(domains)

    def part(self, domains: float) -> "Budget":
        """At most so many of these domains."""
        return Budget(int(min(domains, self.left)), self.spend)


def batch_size(network: Reduced) -> int:
    room = GPU_BATCH_VALUES if is_accelerator(network.bias.device) else BATCH_VALUES
    return min(max(room // (network.size + network.pixels) // 32, 2) * 32, 1 << 14)


def tighten(network: Reduced, chosen: Tensor, budget: Budget, root: Solution | None = None) -> None:
    """Optimise the bounds on the chosen neurons, layer by layer.

    With the `root` of one margin, they need hold only where that margin is not positive (Kotha et al., 2023,
    https://arxiv.org/abs/2302.01404), and so serve for no other margin.
    """
    for depth, block in enumerate(network.blocks[:-1], 1):
        rows = block.rows.start + chosen[block.rows].nonzero()[:, 0]
        for part in rows.split(batch_size(network) // 2) if len(rows) and (root or depth > 1) else ():
            signs = torch.cat([torch.ones_like(part), -torch.ones_like(part)])
            problems = Problems.of(network, part.repeat(2), signs)
            if root:
                widths = (network.upper - network.lower)[problems.rows[0], 0]
                margin, scales = root.problems.rows[0].expand_as(signs), CUT_SCALE * widths / root.bounds.abs()
                problems = problems.constrained(margin, -torch.ones_like(signs), scales)
            limit = None if root else depth
            lower, negated = bound(network, search(network, problems, TIGHTEN_STEPS, limit).problems, limit).view(2, -1)
            network.tighten(part, lower, -negated)
            budget.spend(problems.width)


def prove(network: Reduced, root: Solution, budget: Budget, suspect: Callable[[Tensor], bool]) -> float:
    """Split ReLUs, depth first, until every domain's bound is positive in float64.

    Returns the share of the tree that is closed: 1 for a proof. It stops short when the budget or the memory runs
    out, or when `suspect` finds a counterexample from the minimisers δ that it is shown, shaped (points, pixels).
    """
    waiting, size, closed = [_children(network, root)], batch_size(network), 0.0
    while waiting:
        if budget.left <= 0 or sum(part.slopes.numel() + 5 * part.rows.numel() for part in waiting) > MAX_OPEN_VALUES:
            return min(closed, 1 - 1e-9)
        solution = search(network, _take(waiting, size), STEPS)
        budget.spend(solution.problems.width)
        proved = solution.bounds > 0
        if len(likely := proved.nonzero()[:, 0]):
            proved[likely] = bound(network, solution.problems.select(likely)) > 0
        closed += float((proved * 0.5 ** (solution.problems.signs[1:] != 0).sum(0).double()).sum())
        if len(open_ := (~proved).nonzero()[:, 0]):
            open_ = open_[solution.bounds[open_].argsort(descending=True, stable=True)]
            rest = Solution(solution.problems.select(open_), *(x.index_select(-1, open_) for x in solution[1:]))
            if suspect(rest.change[:, -4:].T):
                return 0.0
            waiting.append(_children(network, rest))
    return 1.0


def _take(waiting: list[Problems], size: int) -> Problems:
    """The last problems, with the padding of their terms cut to what they need."""
    parts: list[Problems] = []
    while waiting and (room := size - sum(part.width for part in parts)):
        last = waiting.pop()
        if last.width > room:
            waiting.append(Problems(*(tensor[:, :-room].clone() for tensor in last)))
        parts.append(Problems(*(tensor[:, -room:] for tensor in last)))
    rows, signs, multipliers, scales, slopes = Problems.join(parts)
    order = (signs == 0).byte().argsort(dim=0, stable=True)[: int((signs != 0).sum(0).max())]
    return Problems(*(terms.gather(0, order) for terms in (rows, signs, multipliers, scales)), slopes.contiguous())


def importance(network: Reduced, solution: Solution) -> Tensor:
    """What each ReLU's chord costs each bound."""
    lines = Relu().lines(network.rough.lower, network.rough.upper)
    if MODE == 0:
        return -solution.negative * lines.ceiling
    gap = (lines.above * solution.inputs + lines.ceiling - solution.inputs.relu()).clamp_min(0)
    return -solution.negative * (gap + MODE * lines.ceiling)


def _split(parents: Problems, neurons: Tensor, scales: Tensor) -> Problems:
    """Both children of each parent, side by side."""
    columns = torch.arange(2 * parents.width, device=neurons.device)
    signs, neurons = (columns % 2).float(), neurons[columns // 2]
    children = parents.select(columns // 2).constrained(neurons, 2 * signs - 1, scales[columns // 2])
    children.slopes.scatter_(0, neurons[None], signs[None])
    return children


def _children(network: Reduced, solution: Solution) -> Problems:
    parents = solution.problems
    scores = importance(network, solution) + 1e-12 * (network.rough.upper - network.rough.lower)
    scores = torch.cat([scores, scores.new_full((len(network.bias) - network.size, parents.width), -1)])
    scores.scatter_(0, parents.rows.where(parents.signs != 0, network.size), -1.0)
    values, candidates = scores.topk(min(max(CANDIDATES, 1), len(scores)), dim=0)
    sizes = solution.negative.abs().gather(0, candidates.clamp_max(network.size - 1))
    sizes = sizes + 0.1 * solution.negative.abs().amax(0)
    choice = torch.zeros_like(candidates[:1])
    if len(candidates) > 1:
        gains = []
        for neurons, scales in zip(candidates, sizes, strict=True):
            trial = _split(parents, neurons.clamp_max(network.size - 1), scales)
            trial.multipliers[-1] = TRIAL * trial.scales[-1]
            gain = (bound(network.rough, trial).view(-1, 2) - solution.bounds[:, None])
            gains.append(gain.sum(1))
        choice = torch.stack(gains).where(values >= 0, -torch.inf).argmax(0, keepdim=True)
    return _split(parents, candidates.gather(0, choice)[0], sizes.gather(0, choice)[0])
