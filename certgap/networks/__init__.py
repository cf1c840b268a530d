"""Architectures, input normalisation, denoisers and other people's checkpoints."""

from certgap.networks.architectures import cifar_resnet, cnn7, ibp_small, lenet, lenet5
from certgap.networks.denoised import Denoised
from certgap.networks.denoisers import Denoiser, DiffusionDenoiser
from certgap.networks.lipschitz_layers import AOLConv2d, AOLLinear, MaxMin, OrthogonalLinear
from certgap.networks.network import Network
from certgap.networks.normalize import Normalize

__all__ = [
    "AOLConv2d",
    "AOLLinear",
    "Denoised",
    "Denoiser",
    "DiffusionDenoiser",
    "MaxMin",
    "Network",
    "Normalize",
    "OrthogonalLinear",
    "cifar_resnet",
    "cnn7",
    "ibp_small",
    "lenet",
    "lenet5",
]
