"""Proving one image robust at one radius, by ever dearer methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from certgap.certification.bounds.branching import Tree
from certgap.certification.bounds.budget import Budget
from certgap.certification.bounds.counterexamples import Counterexamples
from certgap.certification.bounds.crown import Relaxation
from certgap.certification.bounds.dual import Problems, Solution, bound, search
from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.reduced import Bounds, Reduced, reduce
from certgap.certification.bounds.sdp_crown import sdp_margins
from certgap.certification.bounds.tightening import tighten
from certgap.geometry import Norm

#: The margins that are optimised together, and their steps before any split.
RIVALS, ROOT_STEPS = 16, 20
#: Branching gets so many domains on a margin before the neurons' bounds are tightened for it.
FIRST_DOMAINS = 1000
#: That tightening is repeated while each round closes this share of the distance to a proof.
LEAST_GAIN = 0.08
#: Every so many batches, the minimisers start a descent of so many steps.
DESCENT_EVERY, DESCENT_STEPS = 16, 12


class _Root(NamedTuple):
    """Some margins before any split."""

    bounds: Bounds
    network: Reduced
    solution: Solution
    #: The classes whose margins are not proved, in the order of the solution's problems: the worst first.
    rivals: Tensor


@dataclass
class Verifier:
    """For a batch of one image in float64, and a graph whose only activation is the ReLU."""

    graph: Graph
    image: Tensor
    label: Tensor
    norm: Norm
    found: Counterexamples
    #: In L2, each node's Lipschitz constant.
    lipschitz: Sequence[float] | None = None
    _batches: "count[int]" = field(default_factory=count)

    def proves(self, radius: float, budget: Budget) -> bool:
        """Whether the label is proved to lead everywhere within the radius. Counterexamples go to `found`."""
        crown = Relaxation(self.graph, self.image, self.image.new_tensor([radius]), self.norm)
        margins = crown.margins(self.label)[0].nan_to_num(-torch.inf).index_fill(0, self.label, 1.0)
        rivals = margins.argsort(stable=True)[: int((margins <= 0).sum())]
        return all(self._proves_some(crown, part, budget) for part in rivals.split(RIVALS) if len(part))

    def _proves_some(self, crown: Relaxation, rivals: Tensor, budget: Budget) -> bool:
        if self.lipschitz and crown.bounds:
            rivals = rivals[sdp_margins(crown, self.lipschitz, self.label, rivals, budget) <= 0]
            if not len(rivals):
                return True
        if (root := self._root(crown.radii, crown.bounds, rivals, budget)) is None:
            budget.spend(max(budget.left, 0))
            return False
        if len(root.rivals) and len(root.network.blocks) > 2:
            root = self._tightened(root, budget, constrained=False)
        return all(self._proves_one(root, rival[None], budget) for rival in root.rivals)

    def _root(self, radius: Tensor, bounds: Bounds, rivals: Tensor, budget: Budget) -> _Root | None:
        if (network := reduce(self.graph, self.image, radius, self.norm, bounds, self.label, rivals)) is None:
            return None
        rows = network.size + torch.arange(len(rivals), device=rivals.device)
        solution = search(network, Problems.of(network, rows, torch.ones_like(rows), pace=2), ROOT_STEPS)
        budget.spend(len(rivals))
        proved = bound(network, solution.problems)
        left = proved.argsort(stable=True)[: int((proved <= 0).sum())]
        return _Root(bounds, network, solution.select(left), rivals[left])

    def _tightened(self, root: _Root, budget: Budget, constrained: bool) -> _Root:
        """A new root, without the neurons that have become stable. The old network is narrowed in place."""
        network = root.network
        tighten(network, root.solution, budget.part(budget.left / 2), constrained)
        if (network.lower > network.upper).any():
            return root._replace(rivals=root.rivals[:0])
        return self._root(network.radius, network.narrowed(root.bounds), root.rivals, budget) or root

    def _proves_one(self, shared: _Root, rival: Tensor, budget: Budget) -> bool:
        radius = float(shared.network.radius)

        def refutes(changes: Tensor, now: bool = False) -> bool:
            if now or next(self._batches) % DESCENT_EVERY == 0:
                points = self.found.image + changes.reshape(-1, *self.image.shape[1:]).to(self.found.image)
                targets = rival.to(points.device).expand(len(points))
                self.found.descend(points, targets, radius, radius, DESCENT_STEPS)
            return self.found.distance <= radius

        # The tightening below holds for this margin alone, and so must not reach the network that the others share.
        root = shared._replace(network=shared.network.copy(), rivals=rival)
        root = root._replace(solution=shared.solution.select((shared.rivals == rival).nonzero()[:, 0]))
        if refutes(root.solution.change.T, now=True) or not root.network.size or budget.left <= 0:
            return False
        tree = Tree(root.network, root.solution)
        proved = tree.grow(budget.part(FIRST_DOMAINS), refutes)
        while not proved and budget.left > 0 and tree.witness is None and self.found.distance > radius:
            before, root = root.solution.bounds, self._tightened(root, budget, constrained=True)
            if not len(root.rivals):
                return True
            if root.network.size and root.solution.bounds - before > LEAST_GAIN * before.abs():
                tree = Tree(root.network, root.solution)
            else:
                proved = tree.grow(budget, refutes)
                break
        if tree.witness is not None:
            refutes(tree.witness[None], now=True)
        return proved
