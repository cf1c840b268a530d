"""Any folder of class folders."""

from pathlib import Path
from typing import Any, Literal

from certgap.datamodules.base import ImageDataModule, existing_folder
from certgap.datamodules.files import FileImages, read_image, transforms
from certgap.datamodules.folders import check_depth, check_order, class_folders, split_folders
from certgap.errors import InputError, check_choice, check_count


class ImageFolderDataModule(ImageDataModule):
    """`root/train/CLASS/IMAGE` beside `root/test` or `root/val`, or `root/CLASS/IMAGE` for testing alone.

    A label is the position of its folder's name in `classes`: by default those of the checkpoint, or else the
    training folders in alphabetical order, or else the test folders, which must then be as many as the network's
    classes. Names whose numeric order is another, such as 0 to 11, can be evaluated only if their order is known.
    Images are read as a viewer shows them, from any depth below their class folder.

    Args:
        root: The folder.
        size: Resize and crop the centre to this many pixels a side. By default images keep their size.
        resize: The shorter side before that crop; by default `size`.
        channels: 3 for colour, 1 for grey.
        augmentation: For training: `shift` as on CIFAR, `crop` as on ImageNet, or `none`.
        classes: All folder names in the order of the network's logits.
        mirror: Also mirror half of the training images.
        background: The colour behind transparent pixels.
    """

    def __init__(
        self,
        root: str | Path,
        size: int | None = None,
        resize: int | None = None,
        channels: int = 3,
        augmentation: Literal["shift", "crop", "none"] = "shift",
        classes: list[str] | None = None,
        mirror: bool = False,
        background: Literal["black", "white"] = "black",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("channels", channels, (1, 3))
        check_choice("augmentation", augmentation, ("shift", "crop", "none"))
        check_choice("background", background, ("black", "white"))
        if size is not None:
            check_count("size", size, 4096)
            check_count("resize", resize or size, 8192, least=size)
        elif resize is not None:
            raise InputError("`resize` comes before a crop: give `size` as well")
        self.classes = [str(name) for name in classes] if classes else None
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise InputError("`classes` lists a name twice")
        self._trained_on: list[str] | None = None
        self.root = existing_folder(root)
        self.size, self.resize, self.augmentation = size, resize, augmentation
        self.mirror, self.background = mirror, background
        self.mode = "RGB" if channels == 3 else "L"

    def setup(self, stage: str) -> None:
        # Lightning restores a checkpoint after this hook, so an evaluation waits for its loader to be asked for.
        if stage == "fit" or self.trainer is None:
            super().setup(stage)

    def load(self, train: bool) -> FileImages:
        known = self.classes or self._trained_on
        splits = split_folders(self.root, known or ())
        if train and "train" not in splits:
            raise InputError(f"{self.root} has no `train` folder of class folders to train or validate on")
        if not train and splits.keys() == {"train"}:
            raise InputError(
                f"{self.root} has a `train` folder, but no `test` or `val` folder; "
                "if `train` is a class, list all of them in `classes`"
            )
        folder = splits["train"] if train else splits.get("test") or splits.get("val", self.root)
        folders, naming = class_folders(folder), splits.get("train", folder)
        classes = known or list(folders if naming == folder else class_folders(naming))
        if not known:
            check_depth(naming, is_root=not splits)
            # Training sets the order of the logits. Any other use must know it.
            if not train or (self.trainer and self.trainer.validating):
                check_order(classes)
        if unknown := folders.keys() - classes:
            source = "`classes`, as given or as in training" if known else naming
            raise InputError(f"the class folder {min(unknown)!r} of {folder} is not in {source}")
        if train and not known:
            self._trained_on = classes
        samples = [(path, label) for label, name in enumerate(classes) for path in folders.get(name, ())]
        width, height = read_image(samples[0][0], self.mode, self.background).size
        both = transforms(self.size, self.resize, self.augmentation, self.mirror, (height, width))
        by_rank = not (known or "train" in splits)
        return FileImages(samples, classes, self.mode, *both, self.background, labels_by_rank=by_rank)
