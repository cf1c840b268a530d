"""SmoothAdv (Salman et al., 2019, https://arxiv.org/abs/1906.04584): adversarial training under noise.

PGD finds the x′ within ε of x with the largest `−log mean softmax_y f(x′ + δᵢ)`, for noise δ shaped (copies, images,
...). The loss is `mean CE(f(x′ + δᵢ), y)` on the same noise.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from certgap.errors import MAX_STEPS, check_count, check_fraction, check_positive
from certgap.execution.modes import eval_mode
from certgap.geometry import L2
from certgap.lightning_modules.base import ramp
from certgap.lightning_modules.gaussian import GaussianNoiseModule
from certgap.lightning_modules.pgd import pgd
from certgap.logits import log_mean_softmax


class SmoothAdvModule(GaussianNoiseModule):
    """Attack the mean softmax over fixed noises, then train on the same noisy copies of the attacked image.

    Args:
        network: Maps images in [0, 1] to logits.
        sigma: The standard deviation of the noise.
        epsilon: The L2 radius of the attack.
        steps: The attack's steps, each of length 2ε / steps.
        copies: Noisy copies of each image (m).
        warmup: The share of training over which ε rises from 0.
    """

    soft_labels = False

    def __init__(
        self,
        network: nn.Module,
        sigma: float,
        epsilon: float = 1.0,
        steps: int = 10,
        copies: int = 4,
        warmup: float = 1 / 9,
        **kwargs: Any,
    ) -> None:
        check_positive("epsilon", epsilon)
        check_count("steps", steps, MAX_STEPS)
        check_count("copies", copies, 4096)
        check_fraction("warmup", warmup)
        super().__init__(network, sigma, **kwargs)
        self.epsilon, self.steps, self.copies, self.warmup = epsilon, steps, copies, warmup

    def _scheduled(self, progress: float) -> float:
        return self.epsilon * ramp(progress, 0, self.warmup)

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        epsilon = self._scheduled(progress)
        noise = self.noise(images, self.copies)
        logits = self.logits(self.attack(images, labels, noise, epsilon) + noise)
        loss = F.nll_loss(logits.log_softmax(-1).mean(0), labels)
        return {"loss": loss, "epsilon": loss.new_full((), epsilon)}

    def attack(self, images: Tensor, labels: Tensor, noise: Tensor, epsilon: float) -> Tensor:
        """Points in the box, within `epsilon` of the images, at which the label's mean softmax is low."""

        def loss(points: Tensor) -> Tensor:
            return F.nll_loss(log_mean_softmax(self.logits(points + noise)), labels, reduction="sum")

        with eval_mode(self.network):
            return pgd(loss, images, images, epsilon, L2(), self.steps, 2 / self.steps)
