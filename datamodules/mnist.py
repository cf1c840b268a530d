"""MNIST, through torchvision."""

from certgap.datamodules.in_memory import TensorImages
from certgap.datamodules.torchvision_sets import TorchvisionDataModule

DIGITS = tuple("0123456789")


class MNISTDataModule(TorchvisionDataModule):
    """MNIST from `root/MNIST/raw`, without augmentation, as in published results."""

    def load(self, train: bool) -> TensorImages:
        data = self.open("MNIST", train)
        return TensorImages(data.data[:, None], data.targets, DIGITS)
