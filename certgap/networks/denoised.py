"""Denoised smoothing (Salman et al., 2020, https://arxiv.org/abs/2003.01908), for a classifier that never saw noise."""

from torch import nn


class Denoised(nn.Sequential):
    """`classifier(denoiser(x))`. It is a network like any other, so a certificate holds whatever the denoiser does.

    Args:
        denoiser: Maps noisy images to images in [0, 1], such as a `Denoiser` or a `DiffusionDenoiser`.
        classifier: Maps images in [0, 1] to logits.
    """

    denoiser: nn.Module
    classifier: nn.Module

    def __init__(self, denoiser: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.denoiser, self.classifier = denoiser, classifier

    @property
    def sigma(self) -> float | None:
        """The noise that the denoiser is built for, if it says."""
        return getattr(self.denoiser, "sigma", None)


def classifier_of(network: nn.Module) -> nn.Module:
    """A network without its denoiser, if it has one."""
    return network.classifier if isinstance(network, Denoised) else network
