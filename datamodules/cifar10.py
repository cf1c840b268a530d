"""CIFAR-10, through torchvision."""

from pathlib import Path
from typing import Any

import torch

from certgap.datamodules.base import ImageDataModule
from certgap.datamodules.in_memory import TensorImages, from_torchvision, shift_and_flip


class CIFAR10DataModule(ImageDataModule):
    """CIFAR-10, with random shifts and mirror images for training.

    Args:
        root: The folder that holds, or will hold, `cifar-10-batches-py`.
        download: Fetch the files if they are missing.
    """

    def __init__(self, root: str | Path = "data", download: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root, self.download = Path(root).expanduser(), download

    def prepare_data(self) -> None:
        self.load(train=False)

    def load(self, train: bool) -> TensorImages:
        from torchvision.datasets import CIFAR10  # importing torchvision takes seconds

        data = from_torchvision(CIFAR10, self.root, train, self.download)
        pixels = torch.from_numpy(data.data).permute(0, 3, 1, 2).contiguous()
        return TensorImages(pixels, torch.tensor(data.targets), data.classes, shift_and_flip)
