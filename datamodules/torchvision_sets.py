"""What the data modules for torchvision's own data sets share."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from certgap.datamodules.base import ImageDataModule
from certgap.errors import InputError, one_line

REMEDY = "replace it, or delete it and run again with `download` on"


class TorchvisionDataModule(ImageDataModule):
    """A data set in torchvision's format.

    Args:
        root: The folder that holds, or will hold, torchvision's files.
        download: Fetch the files if they are missing.
    """

    def __init__(self, root: str | Path = "data", download: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root, self.download = Path(root).expanduser(), download

    def prepare_data(self) -> None:
        self.load(train=False)

    @abstractmethod
    def damaged_files(self, train: bool) -> list[Path]:
        """The files that are there, but keep the training or the test images from being read."""

    def open(self, name: str, train: bool) -> Any:
        """The data set of that name, with one clear error for whatever goes wrong."""
        from torchvision import datasets  # importing torchvision takes seconds

        try:
            return getattr(datasets, name)(self.root, train=train, download=self.download)
        except Exception as error:  # a damaged file can fail anywhere in its parser
            if damaged := self.damaged_files(train):
                raise InputError(f"{damaged[0]} is cut short or damaged: {REMEDY}") from error
            tried = "the download failed" if self.download else "download is off"
            cause = one_line(error, 200)
            raise InputError(f"data root {self.root} holds no intact {name}, and {tried}: {cause}") from error
