"""What all data modules share: the validation split and the loaders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from certgap.errors import MAX_IMAGES, InputError, check_count


class Batch(Sequence[tuple[Tensor, int]]):
    """Items that were read as one tensor, so that our loaders need not stack them again."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Batch(self.images[index], self.labels[index])
        return self.images[index], int(self.labels[index])


class Images(Dataset[tuple[Tensor, int]], ABC):
    """Labelled images in [0, 1], and the names of their classes."""

    classes: Sequence[str]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select(self, indices: Tensor, *, augment: bool) -> "Images":
        """Some of the images, with or without the augmentation for training."""


class ImageDataModule(LightningDataModule, ABC):
    """Training, validation and test loaders. The validation images are a fixed part of the training set.

    Args:
        batch_size: Images a training step, in each process.
        validation_size: Training images to hold out; never more than a fifth of them.
        num_workers: Processes that load images.
    """

    def __init__(self, batch_size: int = 128, validation_size: int = 1000, num_workers: int = 0) -> None:
        super().__init__()
        check_count("batch_size", batch_size, MAX_IMAGES)
        check_count("validation_size", validation_size, MAX_IMAGES)
        check_count("num_workers", num_workers, 1024, least=0)
        self.batch_size, self.validation_size, self.num_workers = batch_size, validation_size, num_workers
        self._splits: dict[str, Images] = {}

    @abstractmethod
    def load(self, train: bool) -> Images:
        """All training images, or the test images."""

    def split(self, name: str) -> Images:
        """The `train`, `val` or `test` images. Nothing is read until it is needed."""
        if name == "test" and name not in self._splits:
            self._splits[name] = self.load(train=False)
        elif name not in self._splits:
            images = self.load(train=True)
            order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
            held_out = max(min(self.validation_size, len(images) // 5), 1)
            self._splits["val"] = images.select(order[:held_out].sort().values, augment=False)
            self._splits["train"] = images.select(order[held_out:].sort().values, augment=True)
        return self._splits[name]

    def setup(self, stage: str) -> None:
        self.split("train" if stage in ("fit", "validate") else "test")

    def train_dataloader(self) -> DataLoader[Any]:
        # Batch norm cannot train on a last batch of one image.
        size = len(self.split("train"))
        return self._loader("train", shuffle=True, drop_last=size > self.batch_size)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        # The callback reads the images that it needs straight from the data set.
        return DataLoader(self.split("test"), collate_fn=_collate)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def _loader(self, name: str, **options: bool) -> DataLoader[Any]:
        workers = {"num_workers": self.num_workers, "persistent_workers": self.num_workers > 0}
        # Lightning copies a pinned batch to the GPU without waiting for the steps before it.
        options["pin_memory"] = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(self.split(name), batch_size=self.batch_size, collate_fn=_collate, **workers, **options)  # type: ignore[arg-type]


def _collate(items: Sequence[tuple[Tensor, int]]) -> Any:
    if isinstance(items, Batch):
        return [items.images, items.labels]
    if len(shapes := {tuple(image.shape) for image, _ in items}) > 1:
        raise InputError(f"the images have different shapes, such as {min(shapes)} and {max(shapes)}: give a `size`")
    return default_collate(list(items))


def existing_folder(path: str | Path) -> Path:
    """`path` with `~` expanded, or an error."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"data root {folder} does not exist, or is not a folder")
    return folder
