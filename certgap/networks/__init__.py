"""Architectures, input normalisation and other people's checkpoints."""

from certgap.networks.architectures import cifar_resnet, ibp_small, lenet, lenet5
from certgap.networks.network import Network
from certgap.networks.normalize import Normalize

__all__ = ["Network", "Normalize", "cifar_resnet", "ibp_small", "lenet", "lenet5"]
