"""Training a denoiser in front of a frozen classifier (Salman et al., 2020, https://arxiv.org/abs/2003.01908).

As there, the denoiser D first learns `‖D(x + δ) − x‖²`, and then to make the classifier f right on `D(x + δ)`. That
second loss is `ConsistencyModule`'s, on f∘D.
"""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from certgap.errors import InputError, check_fraction
from certgap.execution.modes import eval_mode, frozen_copy
from certgap.lightning_modules.consistency import ConsistencyModule
from certgap.networks import Denoised, Denoiser, Network
from certgap.networks.outputs import restore_output


class DenoiserModule(ConsistencyModule):
    """Trains the denoiser alone. It works on a copy of the classifier, whose weights and statistics never change.

    Args:
        network: A `Denoised`; or a classifier, which then gets the default `Denoiser`.
        sigma: The standard deviation of the noise; by default the one that the denoiser is built for.
        warmup: The share of the training that only reconstructs the pixels, without running the classifier.
    """

    network: Denoised

    def __init__(self, network: nn.Module, sigma: float | None = None, warmup: float = 0.1, **kwargs: Any) -> None:
        check_fraction("warmup", warmup)
        if not isinstance(network, Denoised):
            network = Denoised(Denoiser(_channels(network)), network)
        if (sigma := network.sigma if sigma is None else sigma) is None:
            raise InputError("give the `sigma` of the noise that the denoiser is to remove")
        restore_output(classifier := frozen_copy(network.classifier))
        super().__init__(Denoised(network.denoiser, classifier), sigma, **kwargs)
        self.warmup = warmup

    def setup(self, stage: str) -> None:
        super().setup(stage)
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        if stage == "fit" and not any(parameter.requires_grad for parameter in self.network.denoiser.parameters()):
            raise InputError("the denoiser has no weights to train")

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        if self._scheduled(progress):
            return {"loss": F.mse_loss(self.network.denoiser(images + self.noise(images, 1)[0]).float(), images)}
        with eval_mode(self.network.classifier):
            return super().losses(images, labels, progress)

    def _scheduled(self, progress: float) -> bool:
        return progress < self.warmup


def _channels(classifier: nn.Module) -> int:
    """The channels of the images that a classifier reads."""
    if isinstance(classifier, Network):
        return classifier.spec["channels"] or len(classifier.spec["mean"])
    if first := next((layer for layer in classifier.modules() if isinstance(layer, nn.Conv2d)), None):
        return first.in_channels
    raise InputError("the classifier does not show its channels: give `Denoised(Denoiser(channels), classifier)`")
