"""Images that are decoded from their files as they are needed."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops, ImageOps, UnidentifiedImageError
from torch import Tensor

from certgap.datamodules.base import Images
from certgap.errors import InputError, one_line

#: An image that stays within this many of 255 levels of its background shows nothing.
BLANK_LEVELS = 8
Transform = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True, eq=False)
class FileImages(Images):
    """Pairs of a path and a label, read in the PIL `mode`, and then put through one of two transforms."""

    samples: Sequence[tuple[Path, int]]
    classes: Sequence[str]
    mode: str
    for_testing: Transform
    for_training: Transform
    #: The colour behind transparent pixels. None reads the stored pixels, whatever their alpha and EXIF orientation.
    background: str | None = None
    augment: bool = False
    #: Labels are only ranks among the folders at hand, so a missing folder would shift them. The evaluation checks.
    labels_by_rank: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        transform = self.for_training if self.augment else self.for_testing
        image = transform(read_image(path, self.mode, self.background))
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255, label

    def select(self, indices: Tensor, *, augment: bool) -> "FileImages":
        return replace(self, samples=[self.samples[i] for i in indices.tolist()], augment=augment)


def read_image(path: Path, mode: str, background: str | None) -> Image.Image:
    """Decode a file by its content, whatever its suffix says.

    With a `background`, the image is what a viewer shows: upright, and on that colour where it is transparent.
    Without one, it is the stored pixels, as torchvision reads them.
    """
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is stored on its side.
        with path.open("rb") as file, Image.open(file) as image:
            if image.mode.startswith(("I", "F")):  # PIL would clip these to 255, and so turn them white
                raise ValueError(f"its pixels have more than 8 bits (mode {image.mode})")
            if background is None:
                return image.convert(mode)
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode in ("RGBA", "LA", "PA", "P") or "transparency" in image.info:
                return _on_background(image.convert("RGBA"), mode, background)
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, RuntimeError, struct.error, Image.DecompressionBombError) as error:
        cause = "it is in no format that Pillow knows" if isinstance(error, UnidentifiedImageError) else one_line(error)
        cause = "the file is empty" if path.is_file() and not path.stat().st_size else cause
        raise InputError(f"cannot read the image {path}: {cause}") from error


def _on_background(image: Image.Image, mode: str, background: str) -> Image.Image:
    canvas = Image.new("RGBA", image.size, background)
    shown = Image.alpha_composite(canvas, image).convert(mode)
    transparent = np.min(np.asarray(image.getchannel("A"))) < 255
    if transparent and np.max(np.asarray(ImageChops.difference(shown, canvas.convert(mode)))) <= BLANK_LEVELS:
        other = "white" if background == "black" else "black"
        raise ValueError(f"it is transparent, and blank on a {background} background; try `background` {other}")
    return shown


def transforms(
    size: int | None, resize: int | None, augmentation: str, mirror: bool, own: tuple[int, int]
) -> tuple[Transform, Transform]:
    """The transforms for testing and training, to images of `size`, or of their `own` height and width."""
    from torchvision import transforms as T  # importing torchvision takes seconds

    testing = [T.Resize(resize or size), T.CenterCrop(size)] if size else []
    training = {
        "none": testing,
        "shift": [*testing, T.RandomCrop(size or own, padding=4)],
        "crop": [T.RandomResizedCrop(size or own)],
    }
    return T.Compose(testing), T.Compose(training[augmentation] + ([T.RandomHorizontalFlip()] if mirror else []))
