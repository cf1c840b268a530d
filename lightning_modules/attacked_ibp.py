"""What MTL-IBP and SABR share: an attack at each step, and a certifier that can verify what they train."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from certgap.certification import BranchAndBound
from certgap.certification.bounds.graph import Graph
from certgap.errors import MAX_STEPS, check_count, check_positive
from certgap.execution.layers import channels_last
from certgap.geometry import as_norm
from certgap.lightning_modules.ibp import IBPModule
from certgap.lightning_modules.pgd import pgd
from certgap.logits import log_odds

#: The steps of the attack on validation images, and their length as a share of ε.
VALIDATION_STEPS, VALIDATION_STEP_SIZE = 8, 0.25


class AttackedIBPModule(IBPModule):
    """IBP with a loss that is no bound, so that intervals may verify little of the result.

    Validation therefore also logs `val/attacked`, the accuracy under a short PGD at ε. The share of images that are
    robust lies between `val/verified` and that.

    Args:
        network: Maps images in [0, 1] to logits, through operations that have a bound rule.
        epsilon: The radius to verify.
        norm: 2 or infinity (`.inf` in YAML).
        kappa: The final weight of the clean loss.
        kappa_start: Its first weight.
        steps: The steps of PGD, which starts at random.
        step_size: Their length, as a share of the attack's radius. In L∞, 2 or more always lands on a corner.
    """

    monitor = "val/attacked"

    def __init__(
        self,
        network: nn.Module,
        epsilon: float = 0.1,
        norm: float = math.inf,
        kappa: float = 0.0,
        kappa_start: float = 0.0,
        steps: int = 1,
        step_size: float = 2.0,
        **kwargs: Any,
    ) -> None:
        check_count("steps", steps, MAX_STEPS)
        check_positive("step_size", step_size)
        super().__init__(network, epsilon, norm, kappa, kappa_start=kappa_start, **kwargs)
        self.steps, self.step_size = steps, step_size

    def attack(self, graph: Graph, images: Tensor, labels: Tensor, radius: float) -> Tensor:
        """Points within the radius and the box at which the graph's cross-entropy is high."""
        return self._pgd(graph, self.random_start(images, radius), images, labels, radius, self.steps, self.step_size)

    def random_start(self, images: Tensor, radius: float) -> Tensor:
        """Where the attack starts: uniform in the L∞ ball, and then projected."""
        return as_norm(self.norm).project(images + radius * (2 * torch.rand_like(images) - 1), images, radius)

    def _pgd(
        self, graph: Graph, start: Tensor, images: Tensor, labels: Tensor, radius: float, steps: int, size: float
    ) -> Tensor:
        def loss(points: Tensor) -> Tensor:  # it rises with the cross-entropy, whose gradient can round to 0
            return -log_odds(graph.values(channels_last(points))[-1], labels).sum()

        return channels_last(pgd(loss, start, images, radius, as_norm(self.norm), steps, size))

    def validation_metrics(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        metrics = super().validation_metrics(images, labels)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            graph, images, labels = self._graph(self.network, images := images.clone()), images, labels.clone()
            points = self._pgd(graph, images, images, labels, self.epsilon, VALIDATION_STEPS, VALIDATION_STEP_SIZE)
            before, after = (graph.values(x)[-1].argmax(1) == labels for x in (images, points))
        return metrics | {self.monitor: (before & after).float().mean()}

    def certifier(self) -> BranchAndBound:
        return BranchAndBound(norm=self.norm)
