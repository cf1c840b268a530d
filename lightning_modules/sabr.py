"""SABR (Müller et al., 2023, https://arxiv.org/abs/2210.04871): IBP on a small ball around an attack's point."""

from typing import Any

from torch import Tensor, nn

from certgap.certification.bounds.graph import Graph
from certgap.errors import check_fraction
from certgap.geometry import as_norm
from certgap.lightning_modules.attacked_ibp import AttackedIBPModule


class SABRModule(AttackedIBPModule):
    """IBP's loss at radius λε around a PGD point, moved to fit inside the ε-ball. Other settings are `IBPModule`'s.

    Args:
        network: Maps images in [0, 1] to logits, through operations that have a bound rule.
        epsilon: The radius to verify.
        ratio: The paper's λ. At 1 this is IBP, and at 0 adversarial training.
    """

    def __init__(self, network: nn.Module, epsilon: float = 0.1, ratio: float = 0.4, **kwargs: Any) -> None:
        check_fraction("ratio", ratio)
        super().__init__(network, epsilon, **kwargs)
        self.ratio = ratio

    def robust_loss(
        self, graph: Graph, images: Tensor, labels: Tensor, epsilon: float, share: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        points = self.attack(graph, images, labels, epsilon)
        centres = as_norm(self.norm).project(points, images, (1 - self.ratio) * epsilon)
        return super().robust_loss(graph, centres, labels, self.ratio * epsilon, share)
