"""Architectures, input normalisation, denoisers and other people's checkpoints."""

from certgap.networks.architectures import cifar_resnet, ibp_small, lenet, lenet5
from certgap.networks.denoised import Denoised
from certgap.networks.denoisers import Denoiser, DiffusionDenoiser
from certgap.networks.network import Network
from certgap.networks.normalize import Normalize

__all__ = [
    "Denoised",
    "Denoiser",
    "DiffusionDenoiser",
    "Network",
    "Normalize",
    "cifar_resnet",
    "ibp_small",
    "lenet",
    "lenet5",
]
