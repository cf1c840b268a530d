"""Small images held as one tensor, and read and augmented a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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
        rows = torch.as_tensor(indices)
        pixels = self.pixels[rows]
        if self.augment and self.augmentation:
            pixels = self.augmentation(pixels)
        return Batch(pixels.contiguous() / 255, self.labels[rows].long())

    def select(self, indices: Tensor, *, augment: bool) -> "TensorImages":
        return replace(self, pixels=self.pixels[indices], labels=self.labels[indices], augment=augment)


def shift_and_flip(pixels: Tensor) -> Tensor:
    """The usual CIFAR augmentation: a crop from the image padded by 4, and a mirror image half of the time."""
    count, _, height, width = pixels.shape
    crops = F.pad(pixels, (4,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(9, (2, count))
    shifted = crops[torch.arange(count), :, top, left]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, shifted.flip(3), shifted)
