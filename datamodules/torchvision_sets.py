"""What the data modules for torchvision's own data sets share."""

from pathlib import Path
from typing import Any

from certgap.datamodules.base import ImageDataModule
from certgap.errors import InputError, one_line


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

    def open(self, name: str, train: bool) -> Any:
        """The data set of that name, with one clear error for whatever goes wrong."""
        from torchvision import datasets  # importing torchvision takes seconds

        try:
            return getattr(datasets, name)(self.root, train=train, download=self.download)
        except (RuntimeError, OSError, AssertionError, EOFError) as error:
            tried = "the download failed" if self.download else "download is off"
            cause = one_line(error, 200)
            raise InputError(f"data root {self.root} holds no intact {name}, and {tried}: {cause}") from error
