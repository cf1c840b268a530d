"""CIFAR-10, through torchvision."""

import torch

from certgap.datamodules.in_memory import TensorImages, shift_and_flip
from certgap.datamodules.torchvision_sets import TorchvisionDataModule


class CIFAR10DataModule(TorchvisionDataModule):
    """CIFAR-10 from `root/cifar-10-batches-py`, with random shifts and mirror images for training."""

    def load(self, train: bool) -> TensorImages:
        data = self.open("CIFAR10", train)
        pixels = torch.from_numpy(data.data).permute(0, 3, 1, 2).contiguous()
        return TensorImages(pixels, torch.tensor(data.targets), data.classes, shift_and_flip)
