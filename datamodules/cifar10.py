"""CIFAR-10, through torchvision."""

from pathlib import Path

import torch

from certgap.datamodules.in_memory import TensorImages, shift_and_flip
from certgap.datamodules.torchvision_sets import TorchvisionDataModule


class CIFAR10DataModule(TorchvisionDataModule):
    """CIFAR-10 from `root/cifar-10-batches-py`, with random shifts and mirror images for training."""

    def load(self, train: bool) -> TensorImages:
        data = self.open("CIFAR10", train)
        pixels = torch.from_numpy(data.data).permute(0, 3, 1, 2).contiguous()
        return TensorImages(pixels, torch.tensor(data.targets), data.classes, shift_and_flip)

    def damaged_files(self, train: bool) -> list[Path]:
        from torchvision.datasets.cifar import CIFAR10, check_integrity

        # torchvision checks every file, whichever images are asked for.
        files = [*CIFAR10.train_list, *CIFAR10.test_list, (CIFAR10.meta["filename"], CIFAR10.meta["md5"])]
        hashes = {self.root / CIFAR10.base_folder / name: md5 for name, md5 in files}
        return [path for path, md5 in hashes.items() if path.is_file() and not check_integrity(path, md5)]
