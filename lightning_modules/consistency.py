"""Consistency regularisation (Jeong and Shin, 2020, https://arxiv.org/abs/2006.04062): noisy copies should agree.

The loss is `mean CE(pᵢ, y) + λ · mean KL(p̄ ‖ pᵢ) + η · H(p̄)`, where pᵢ is the softmax of copy i, shaped (images,
classes), and p̄ the mean over the copies.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from certgap.errors import check_count, check_positive
from certgap.lightning_modules.gaussian import GaussianNoiseModule
from certgap.logits import log_mean_softmax


class ConsistencyModule(GaussianNoiseModule):
    """Cross-entropy, plus the KL divergence from the mean prediction to each copy's, plus the mean's entropy.

    Args:
        network: Maps images in [0, 1] to logits.
        sigma: The standard deviation of the noise.
        copies: Noisy copies of each image (m).
        weight: The weight of the divergence (λ).
        entropy_weight: The weight of the entropy (η).
    """

    soft_labels = False

    def __init__(
        self,
        network: nn.Module,
        sigma: float,
        copies: int = 2,
        weight: float = 5.0,
        entropy_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        check_count("copies", copies, 4096, least=2)
        check_positive("weight", weight, or_zero=True)
        check_positive("entropy_weight", entropy_weight, or_zero=True)
        super().__init__(network, sigma, **kwargs)
        self.copies, self.weight, self.entropy_weight = copies, weight, entropy_weight

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        logits = self.logits(images + self.noise(images, self.copies))
        each, mean = logits.log_softmax(-1), log_mean_softmax(logits)
        classification = F.nll_loss(each.mean(0), labels)
        divergence = (mean.exp() * (mean - each)).sum(-1).mean()
        entropy = -(mean.exp() * mean).sum(-1).mean()
        loss = classification + self.weight * divergence + self.entropy_weight * entropy
        return {"loss": loss, "classification": classification, "divergence": divergence, "entropy": entropy}
