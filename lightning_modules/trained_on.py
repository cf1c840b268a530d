"""The class names and image size that weights were trained on, and refusing data that has others."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch.utils.data import ConcatDataset, DataLoader, Subset

from certgap.errors import InputError

#: torchvision calls the MNIST class 0 "0 - zero".
_DIGIT = re.compile(r"^(\d) - (zero|one|two|three|four|five|six|seven|eight|nine)$")


@dataclass(frozen=True)
class TrainedOn:
    """What is known of the training data. Whatever is None or empty is not checked.

    Attributes:
        classes: The names of the classes, in the order of the logits.
        shapes: Each shape of image that training or its validation met, channels first.
        size: The data module's `size`, if it cropped the images.
        resize: Its `resize`.
        background: Its colour behind transparent pixels.
    """

    classes: list[str] | None = None
    shapes: Sequence[list[int]] = ()
    size: int | None = None
    resize: int | None = None
    background: str | None = None

    def data_settings(self, size: int | None) -> dict[str, object]:
        """The data module's settings that read images as in training, where the user has given this `size` or none."""
        settings: dict[str, object] = {"classes": self.classes, "background": self.background}
        if size in (None, self.size):
            settings |= {"size": self.size, "resize": self.resize}
        if self.shapes and len(self.shapes[0]) == 3 and self.shapes[0][0] in (1, 3):
            settings["channels"] = self.shapes[0][0]
        return {name: value for name, value in settings.items() if value is not None}

    def check_shape(self, shape: Sequence[int]) -> None:
        """Refuse images of another shape, which a network with adaptive pooling would read without complaint."""
        if self.shapes and list(shape) not in self.shapes:
            raise InputError(
                f"the images have shape {list(shape)}, but the model was trained on "
                f"{' and '.join(map(str, self.shapes[:3]))}: give the data that `size` and those `channels`"
            )

    def check_background(self, background: object) -> None:
        """Refuse another colour behind transparent pixels, which would invert or erase a drawing."""
        if self.background and isinstance(background, str) and background != self.background:
            raise InputError(f"the data's `background` is {background}, but in training it was {self.background}")

    def check_classes(self, names: list[str] | None, *, stated: bool) -> None:
        """Refuse labels that mean other classes. Names that the user has `stated` may be new, but may not move."""
        if not self.classes or not names:
            return
        trained, names = ([_DIGIT.sub(r"\1", name) for name in each] for each in (self.classes, names))
        labels = {name: label for label, name in enumerate(trained)}
        for label, name in enumerate(names):
            if trained[label : label + 1] == [name] or (stated and name not in labels):
                continue
            found = f"it had the label {labels[name]}" if name in labels else "there was no such class"
            raise InputError(
                f"the data gives class {name!r} the label {label}, but in training {found}: give the data module "
                f"`classes` in the order of the logits ({', '.join(self.classes[:12])}{', ...' * (len(trained) > 12)})"
            )


def class_names(source: object) -> list[str] | None:
    """The `classes` of a data set, or of the one behind a loader, a subset or the first of several."""
    names = getattr(source, "classes", None)
    if isinstance(names, list | tuple):
        return [str(name) for name in names]
    if isinstance(source, ConcatDataset):
        return class_names(source.datasets[0])
    return class_names(source.dataset) if isinstance(source, DataLoader | Subset) else None
