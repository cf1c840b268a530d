"""Any folder of class folders."""

from pathlib import Path
from typing import Any, Literal

from certgap.datamodules.base import ImageDataModule, existing_folder
from certgap.datamodules.files import FileImages, class_folders, read_image, transforms
from certgap.errors import InputError, check_choice, check_count


class ImageFolderDataModule(ImageDataModule):
    """`root/train/CLASS/IMAGE` beside `root/test` or `root/val`, or `root/CLASS/IMAGE` for testing alone.

    A label is the rank of its folder's name among the training folders, or among the test folders without them.

    Args:
        root: The folder.
        size: Resize and crop the centre to this many pixels a side. By default images keep their size.
        resize: The shorter side before that crop; by default `size`.
        channels: 3 for colour, 1 for grey.
        augmentation: For training: `shift` as on CIFAR, `crop` as on ImageNet (both also mirror), or `none`.
    """

    def __init__(
        self,
        root: str | Path,
        size: int | None = None,
        resize: int | None = None,
        channels: int = 3,
        augmentation: Literal["shift", "crop", "none"] = "shift",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("channels", channels, (1, 3))
        check_choice("augmentation", augmentation, ("shift", "crop", "none"))
        if size is not None:
            check_count("size", size, 4096)
            check_count("resize", resize or size, 8192, least=size)
        elif resize is not None:
            raise InputError("`resize` comes before a crop: give `size` as well")
        self.root = existing_folder(root)
        self.size, self.resize, self.augmentation = size, resize, augmentation
        self.mode = "RGB" if channels == 3 else "L"

    def load(self, train: bool) -> FileImages:
        training = self.root / "train"
        if train and not training.is_dir():
            raise InputError(f"{self.root} has no `train` folder to train or validate on")
        testing = next((self.root / name for name in ("test", "val") if (self.root / name).is_dir()), None)
        if not train and testing is None and training.is_dir():
            raise InputError(f"{self.root} has a `train` folder, but no `test` or `val` folder")
        folders = class_folders(training if train else testing or self.root)
        classes = list(folders if train or not training.is_dir() else class_folders(training))
        if unknown := folders.keys() - classes:
            raise InputError(f"test class {min(unknown)!r} has no folder in {training}")
        samples = [(path, label) for label, name in enumerate(classes) for path in folders.get(name, ())]
        width, height = read_image(samples[0][0], self.mode).size
        return FileImages(
            samples, classes, self.mode, *transforms(self.size, self.resize, self.augmentation, (height, width))
        )
