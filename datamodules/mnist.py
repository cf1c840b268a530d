"""MNIST, through torchvision."""

from functools import partial
from pathlib import Path
from typing import Any

from certgap.datamodules.in_memory import TensorImages, shifted
from certgap.datamodules.torchvision_sets import REMEDY, TorchvisionDataModule
from certgap.errors import InputError, check_count

DIGITS = tuple("0123456789")


class MNISTDataModule(TorchvisionDataModule):
    """MNIST from `root/MNIST/raw`.

    Args:
        shift: Move each training image by up to so many pixels. Published results have no augmentation.
    """

    def __init__(self, *args: Any, shift: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_count("shift", shift, 27, least=0)
        self.shift = shift

    def load(self, train: bool) -> TensorImages:
        data = self.open("MNIST", train)
        if len(data.targets) != len(data.data):
            images, labels = self._files(train)
            raise InputError(
                f"{labels} has {len(data.targets)} labels for the {len(data.data)} images of {images.name}, "
                f"so one of them is the wrong file: {REMEDY}"
            )
        return TensorImages(
            data.data[:, None], data.targets, DIGITS, partial(shifted, most=self.shift) if self.shift else None
        )

    def damaged_files(self, train: bool) -> list[Path]:
        from torchvision.datasets.mnist import read_image_file, read_label_file

        damaged = []
        for path, read in zip(self._files(train), (read_image_file, read_label_file), strict=True):
            try:
                read(path)
            except OSError:
                continue
            except (RuntimeError, ValueError, TypeError, KeyError, AssertionError):
                damaged.append(path)
        return damaged

    def _files(self, train: bool) -> tuple[Path, Path]:
        raw, split = self.root / "MNIST" / "raw", "train" if train else "t10k"
        return raw / f"{split}-images-idx3-ubyte", raw / f"{split}-labels-idx1-ubyte"
