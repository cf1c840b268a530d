"""The chosen test images, read by index and checked."""

import hashlib
import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from scipy.special import chdtrc
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, default_collate

from certgap.certification import check_images
from certgap.errors import MAX_IMAGES, InputError, check_count, one_line

#: The chance of leaving even spacing on a shuffled set, and the most images whose labels are compared to decide it.
SPACING_LEVEL, SPACING_IMAGES = 1e-4, 500
#: To take the classes in proportion, at most so many labels are read for each image that is chosen.
POOL = 30


def check_selection(images: int | None, indices: Sequence[int] | None) -> None:
    """The checks that need no data."""
    if images is not None:
        check_count("images", images, MAX_IMAGES)
    if indices is not None:
        check_count("the number of indices", len(indices), MAX_IMAGES)
        seen: set[int] = set()
        for index in indices:
            check_count("an index", index, 1 << 62, least=0)
            if index in seen:
                raise InputError(f"indices has duplicates: {index} is given twice")
            seen.add(index)


@dataclass(frozen=True)
class Selection:
    """Sorted positions in a data set whose items, once collated, start with images and labels."""

    dataset: Dataset[Any]
    indices: list[int]
    collate: Callable[[Any], Any]
    #: What a reader of the results must know about the choice.
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        dataset: Dataset[Any],
        images: int | None,
        indices: Sequence[int] | None,
        collate: Callable[[Any], Any] | None = None,
    ) -> "Selection":
        """`indices`; or else `images` evenly spaced ones; or else all."""
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError(
                "an iterable data set has no indices to record or resume by: use one with __getitem__ and __len__"
            )
        size = len(dataset)
        if not size:
            raise InputError("the test set is empty")
        if indices is None:
            count = images or size
            check_count("the number of images", count, MAX_IMAGES)
            if count > size:
                raise InputError(
                    f"images = {count}, but the test set has only {size}; None (null in YAML) takes them all"
                )
            indices = [i * size // count for i in range(count)]
        elif max(indices) >= size:
            raise InputError(f"index {max(indices)} is past the end of the test set, which has {size} images")
        return cls(dataset, sorted(map(int, indices)), collate or default_collate)

    def representative(self) -> "Selection":
        """Evenly spaced images, unless their spacing falls in step with the labels, as 10 does with `i % 10`.

        The labels are compared with those of one image at a random place in each interval. If the two differ by
        more than chance, the images are spaced evenly in the order of their labels. Every run makes the same choice.
        """
        size, count = len(self.dataset), len(self.indices)  # type: ignore[arg-type]
        if count == size or count < 3:
            return self
        chance = random.Random(0)
        others = [int((row + chance.random()) * size / count) for row in range(count)]
        rows = sorted(range(count), key=lambda _: chance.random())[:SPACING_IMAGES]
        even, spread = (Counter(self._label(indices[row]) for row in rows) for indices in (self.indices, others))
        # Pearson's χ² for two samples of one size.
        statistic = sum((even[label] - spread[label]) ** 2 / total for label, total in (even + spread).items())
        if (classes := len(even + spread)) > 1 and chdtrc(classes - 1, statistic) < SPACING_LEVEL:
            note = (
                f"The labels repeat in step with {count:,} evenly spaced images, which would misrepresent the classes. "
                "So the images are taken from each class in proportion; `indices` chooses others."
            )
            pool = sorted(sorted(chance.sample(range(size), min(size, POOL * count))), key=self._label)
            return replace(self, indices=sorted(pool[i * len(pool) // count] for i in range(count)), notes=(note,))
        if len(even) == 1 < classes:
            note = f"All {count:,} images are of one class, and the test set has others: take more, or give `indices`."
            return replace(self, notes=(note,))
        if 3 * len(even) <= classes:  # too few images for the test
            note = f"The {count:,} images are of only {len(even)} of the classes: take more, or give `indices`."
            return replace(self, notes=(note,))
        return self

    def _label(self, index: int) -> int:
        """Without decoding the image, if the data set lists its labels."""
        for name in ("targets", "labels", "samples"):
            listed = getattr(self.dataset, name, None)
            with suppress(TypeError, ValueError, LookupError, RuntimeError):
                if listed is not None and len(listed) == len(self.dataset):  # type: ignore[arg-type]
                    if name != "samples":
                        return int(listed[index])
                    if isinstance(listed[index][0], str | Path):  # pairs of a file and its label
                        return int(listed[index][1])
        return int(self.read([index])[1])

    def read(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Float32 images in [0, 1] and their labels, on the CPU."""
        items = [self.dataset[index] for index in indices]
        try:
            batch = self.collate(items)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"the test images must be tensors of one shape: {one_line(error)}") from error
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError(f"a batch must be (images, labels, ...), not a {type(batch).__name__}")
        try:
            images, labels = batch[0], torch.as_tensor(batch[1]).cpu()
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"labels must be class numbers, not {str(batch[1])[:60]}") from error
        check_images(images)
        if labels.ndim == 2 and labels.shape[1] > 1 and ((labels == 1).sum(1) * labels.count_nonzero(1) == 1).all():
            labels = labels.float().argmax(1)  # one-hot
        if len(images) != len(indices) or labels.numel() != len(indices) or (labels != labels.long()).any():
            raise InputError("each test image needs one whole number as its label, and a batch must keep every image")
        return images.detach().cpu().float().clamp(0, 1).contiguous(), labels.long().flatten()

    def sample(self) -> Tensor:
        """A few images from all over the selection."""
        return self.read(self.indices[:: -(-len(self.indices) // 16)])[0]

    def fingerprint(self, classes: int, shape: torch.Size) -> str:
        """A hash of the images and labels. Reading them all here finds a bad one before any long work."""
        if getattr(self._source(), "labels_by_rank", False) and (folders := len(self.class_names() or ())) != classes:
            raise InputError(
                f"there are {folders} class folders for a network of {classes} classes, so their labels are unknown: "
                "give the data module `classes`, the names in the order of the logits"
            )
        digest, step = hashlib.sha256(), max((1 << 20) // shape.numel(), 1)
        for start in range(0, len(self.indices), step):
            indices = self.indices[start : start + step]
            images, labels = self.read(indices)
            if images.shape[1:] != shape:
                raise InputError(f"the test images must have one shape, not {list(shape)} and {list(images.shape[1:])}")
            if start == 0 and not torch.equal(images, self.read(indices)[0]):
                raise InputError("the test set gives other pixels each time it is read: remove its random augmentation")
            for index, label in zip(indices, labels.tolist(), strict=True):
                if not 0 <= label < classes:
                    raise InputError(
                        f"image {index} has the label {label}, out of range for a network of {classes} classes"
                    )
            for part in (torch.tensor(indices), images, labels):
                digest.update(part.numpy().data)
        return digest.hexdigest()

    def class_names(self) -> list[str] | None:
        """The data set's `classes`, if it has them."""
        names = getattr(self._source(), "classes", None)
        return [str(name) for name in names] if isinstance(names, list | tuple) else None

    def origin(self) -> dict[str, str | None]:
        """The class of the data set, its split if it tells it, and a hash of its size and ends."""
        source = self._source()
        train = getattr(source, "train", None)
        split = ("train" if train else "test") if isinstance(train, bool) else None
        size = len(self.dataset)  # type: ignore[arg-type]
        digest = hashlib.sha256(str(size).encode())
        for index in (0, size - 1):
            with suppress(Exception):  # an image that was not chosen may be unreadable, in any way
                digest.update(self.read([index])[0].numpy().data)
        named = getattr(self.dataset, "split", None)
        # A subset is named as one, since a record's index is a position in it.
        name = type(source).__name__ if source is self.dataset else f"Subset({type(source).__name__})"
        return {
            "dataset": name,
            "split": named if isinstance(named, str) else split,
            "split_sha256": digest.hexdigest(),
        }

    def _source(self) -> Dataset[Any]:
        dataset = self.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        return dataset
