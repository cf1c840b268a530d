"""Any folder of class folders."""

from pathlib import Path
from typing import Any, Literal

from certgap.datamodules.base import ImageDataModule, existing_folder
from certgap.datamodules.files import FileImages, class_folders, read_image, transforms
from certgap.errors import InputError, check_choice, check_count


class ImageFolderDataModule(ImageDataModule):
    """`root/train/CLASS/IMAGE` beside `root/test` or `root/val`, or `root/CLASS/IMAGE` for testing alone.

    A label is the position of its folder's name in `classes`: by default the training folders in alphabetical order,
    or without those the test folders, which must then be as many as the network's classes.

    Args:
        root: The folder.
        size: Resize and crop the centre to this many pixels a side. By default images keep their size.
        resize: The shorter side before that crop; by default `size`.
        channels: 3 for colour, 1 for grey.
        augmentation: For training: `shift` as on CIFAR, `crop` as on ImageNet (both also mirror), or `none`.
        classes: All folder names in the order of the network's logits.
    """

    def __init__(
        self,
        root: str | Path,
        size: int | None = None,
        resize: int | None = None,
        channels: int = 3,
        augmentation: Literal["shift", "crop", "none"] = "shift",
        classes: list[str] | None = None,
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
        if classes and len(set(classes)) < len(classes):
            raise InputError("`classes` lists a name twice")
        self.classes = classes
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
        classes = self.classes or list(folders if train or not training.is_dir() else class_folders(training))
        if unknown := folders.keys() - classes:
            cause = "is not in `classes`" if self.classes else f"has no folder in {training}"
            raise InputError(f"class {min(unknown)!r} {cause}")
        samples = [(path, label) for label, name in enumerate(classes) for path in folders.get(name, ())]
        width, height = read_image(samples[0][0], self.mode).size
        both = transforms(self.size, self.resize, self.augmentation, (height, width))
        return FileImages(samples, classes, self.mode, *both, labels_by_rank=not (self.classes or training.is_dir()))
