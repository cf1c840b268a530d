"""Small images held as one tensor, and read and augmented a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.datamodules.base import Batch, Images


@dataclass(frozen=True, eq=False)
class TensorImages(Images):
    """uint8 `pixels` shaped (images, channels, height, width). `augmentation` applies only when `augment` is set."""

    pixels: Tensor
    labels: Tensor
    classes: Sequence[str]
    augmentation: Callable[[Tensor], Tensor] | None = None
    augment: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> Batch:
        # In NumPy, since waking PyTorch's threads for so little takes longer than a GPU's whole step.
        rows = np.asarray(indices)
        pixels, labels = self.pixels.numpy()[rows], self.labels.numpy()[rows].astype(np.int64)
        if self.augment and self.augmentation:
            pixels = self.augmentation(torch.from_numpy(pixels)).numpy()
        return Batch(torch.from_numpy(np.divide(pixels, 255, dtype=np.float32, order="C")), torch.from_numpy(labels))

    def select(self, indices: Tensor, *, augment: bool) -> "TensorImages":
        return replace(self, pixels=self.pixels[indices], labels=self.labels[indices], augment=augment)


def shifted(pixels: Tensor, most: int) -> Tensor:
    """A random crop of each image, after padding it with so many black pixels."""
    count, _, height, width = pixels.shape
    crops = F.pad(pixels, (most,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * most + 1, (2, count))
    return crops[torch.arange(count), :, top, left]


def shift_and_flip(pixels: Tensor) -> Tensor:
    """The usual CIFAR augmentation: a shift of up to 4 pixels, and a mirror image half of the time."""
    moved = shifted(pixels, 4)
    return torch.where(torch.rand(len(moved), 1, 1, 1) < 0.5, moved.flip(3), moved)
