"""MNIST, through torchvision."""

from pathlib import Path
from typing import Any

from certgap.datamodules.base import ImageDataModule
from certgap.datamodules.in_memory import TensorImages, from_torchvision

DIGITS = tuple("0123456789")


class MNISTDataModule(ImageDataModule):
    """MNIST without augmentation, as in published results.

    Args:
        root: The folder that holds, or will hold, `MNIST/raw`.
        download: Fetch the files if they are missing.
    """

    def __init__(self, root: str | Path = "data", download: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root, self.download = Path(root).expanduser(), download

    def prepare_data(self) -> None:
        self.load(train=False)

    def load(self, train: bool) -> TensorImages:
        from torchvision.datasets import MNIST  # importing torchvision takes seconds

        data = from_torchvision(MNIST, self.root, train, self.download)
        return TensorImages(data.data[:, None], data.targets, DIGITS)
