"""MACER (Zhai et al., 2020, https://arxiv.org/abs/2001.02378): maximise a differentiable certified radius.

The loss is `−log z_y + λ · σ/2 · [ẑ's top class is y] · max(γ − Φ⁻¹(ẑ_y) + Φ⁻¹(ẑ_runner-up), 0)`, where z is the mean
softmax over the noisy copies, shaped (images, classes), and ẑ the same of β × the logits.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from certgap.errors import check_count, check_fraction, check_positive
from certgap.lightning_modules.gaussian import GaussianNoiseModule
from certgap.logits import log_mean_softmax, normal_quantile


class MACERModule(GaussianNoiseModule):
    """Cross-entropy of the mean softmax, plus a hinge on the soft radius of each correctly classified image.

    Args:
        network: Maps images in [0, 1] to logits.
        sigma: The standard deviation of the noise.
        copies: Noisy copies of each image (k).
        weight: The weight of the hinge (λ).
        gamma: The hinge's threshold on `Φ⁻¹(top) − Φ⁻¹(runner-up)`.
        beta: The inverse temperature of the softmax behind the soft radius.
        start: The share of training that passes before the hinge counts.
        early_copies: Copies until then. By default `copies`; 1 makes that phase plain Gaussian training.
    """

    soft_labels = False

    def __init__(
        self,
        network: nn.Module,
        sigma: float,
        copies: int = 16,
        weight: float = 16.0,
        gamma: float = 8.0,
        beta: float = 16.0,
        start: float = 1 / 3,
        early_copies: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_count("copies", copies, 4096)
        check_count("early_copies", early_copies or copies, 4096)
        check_positive("weight", weight, or_zero=True)
        check_positive("gamma", gamma)
        check_positive("beta", beta)
        check_fraction("start", start)
        super().__init__(network, sigma, **kwargs)
        self.copies, self.early_copies = copies, early_copies or copies
        self.weight, self.gamma, self.beta, self.start = weight, gamma, beta, start

    def _scheduled(self, progress: float) -> bool:
        return progress >= self.start

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        started = self._scheduled(progress)
        logits = self.logits(images + self.noise(images, self.copies if started else self.early_copies))
        classification = F.nll_loss(log_mean_softmax(logits), labels)

        top, classes = (self.beta * logits).softmax(-1).mean(0).topk(2)
        # The clamp lies beyond Φ(−γ/2) for γ up to 9.5, so that a unanimous vote pays nothing.
        quantiles = normal_quantile(top.clamp(1e-6, 1 - 1e-6))
        hinge = (self.gamma - (quantiles[:, 0] - quantiles[:, 1])).relu() * (classes[:, 0] == labels)
        robustness = self.sigma / 2 * hinge.mean()
        loss = classification + self.weight * robustness if started else classification
        return {"loss": loss, "classification": classification, "robustness": robustness}
