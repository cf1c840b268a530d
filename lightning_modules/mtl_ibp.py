"""MTL-IBP (De Palma et al., 2024, https://arxiv.org/abs/2305.13991): a mix of an attack's loss and IBP's."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification.bounds.graph import Graph
from certgap.errors import check_fraction, check_positive
from certgap.lightning_modules.attacked_ibp import AttackedIBPModule


class MTLIBPModule(AttackedIBPModule):
    """`(1 − α) · CE(logits at a PGD point) + α · CE(worst-case logits)`. Other settings are `IBPModule`'s.

    Args:
        network: Maps images in [0, 1] to logits, through operations that have a bound rule.
        epsilon: The radius to verify.
        alpha: The weight of IBP's loss. A smaller one gives a more accurate network, which is harder to verify.
        attack_overshoot: Attack within this multiple of the bounds' radius.
    """

    def __init__(
        self, network: nn.Module, epsilon: float = 0.1, alpha: float = 0.1, attack_overshoot: float = 1.0, **kwargs: Any
    ) -> None:
        check_fraction("alpha", alpha)
        check_positive("attack_overshoot", attack_overshoot)
        super().__init__(network, epsilon, **kwargs)
        self.alpha, self.attack_overshoot = alpha, attack_overshoot

    def robust_loss(
        self, graph: Graph, images: Tensor, labels: Tensor, epsilon: float, share: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        points = self.attack(graph, images, labels, self.attack_overshoot * epsilon)
        attacked = F.cross_entropy(graph.values(points)[-1], labels)
        worst, terms = super().robust_loss(graph, images, labels, epsilon, share)
        return attacked.lerp(worst, self.alpha), terms | {"attacked": attacked}
