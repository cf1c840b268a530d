"""Images that are decoded from their files as they are needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from certgap.datamodules.base import Images
from certgap.errors import InputError, one_line

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
Transform = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True, eq=False)
class FileImages(Images):
    """Pairs of a path and a label, read in the PIL `mode`, and then put through one of two transforms."""

    samples: Sequence[tuple[Path, int]]
    classes: Sequence[str]
    mode: str
    for_testing: Transform
    for_training: Transform
    augment: bool = False
    #: Labels are only ranks among the folders at hand, so a missing folder would shift them. The evaluation checks.
    labels_by_rank: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        image = (self.for_training if self.augment else self.for_testing)(read_image(path, self.mode))
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255, label

    def select(self, indices: Tensor, *, augment: bool) -> "FileImages":
        return replace(self, samples=[self.samples[i] for i in indices.tolist()], augment=augment)


def read_image(path: Path, mode: str) -> Image.Image:
    """Decode a file by its content, whatever its suffix says."""
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):  # PIL would clip these to 255, and so turn them white
                raise ValueError(f"its pixels have more than 8 bits (mode {image.mode})")
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "the file is empty" if path.is_file() and not path.stat().st_size else one_line(error)
        raise InputError(f"cannot read the image {path}: {cause}") from error


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX"))


def image_files(folder: Path) -> list[Path]:
    """The images directly inside a folder, by name, without hidden and stray files."""
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and _is_visible(path))


def subfolders(folder: Path) -> list[Path]:
    """The visible folders directly inside a folder, by name."""
    return sorted(path for path in folder.iterdir() if _is_visible(path) and path.is_dir())


def class_folders(folder: Path) -> dict[str, list[Path]]:
    """The images of each class folder inside `folder`."""
    found = {child.name: image_files(child) for child in subfolders(folder)}
    if not found:
        inside = "images, but no class folders" if image_files(folder) else "no class folders and no images"
        raise InputError(f"{folder} holds {inside}; expected {folder}/CLASS/IMAGE")
    for name, files in found.items():
        if not files:
            cause = "is nested too deep: it holds folders, not images" if subfolders(folder / name) else "is empty"
            raise InputError(f"class folder {folder / name} {cause}; expected {folder}/CLASS/IMAGE")
    return found


def transforms(
    size: int | None, resize: int | None, augmentation: str, own: tuple[int, int]
) -> tuple[Transform, Transform]:
    """The transforms for testing and training, to images of `size`, or of their `own` height and width."""
    from torchvision import transforms as T  # importing torchvision takes seconds

    testing = [T.Resize(resize or size), T.CenterCrop(size)] if size else []
    training = {
        "none": testing,
        "shift": [*testing, T.RandomCrop(size or own, padding=4), T.RandomHorizontalFlip()],
        "crop": [T.RandomResizedCrop(size or own), T.RandomHorizontalFlip()],
    }
    return T.Compose(testing), T.Compose(training[augmentation])
