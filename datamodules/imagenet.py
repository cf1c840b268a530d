"""ImageNet-1k, in each of the layouts in which it arrives."""

import tarfile
from io import BytesIO
from pathlib import Path
from typing import Any

from scipy.io import loadmat

from certgap.datamodules.base import ImageDataModule, existing_folder
from certgap.datamodules.files import FileImages, transforms
from certgap.datamodules.folders import class_folders, image_files, images_below, subfolders
from certgap.errors import InputError, check_count, one_line
from certgap.tabular import read_table

DEVKIT = "ILSVRC2012_devkit_t12"
DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
SOLUTION = "LOC_val_solution.csv"


class ImageNetDataModule(ImageDataModule):
    """ImageNet's `val` images are the test set. Labels are ranks among all 1,000 classes, also for a subset.

    `val` may hold class folders, or be flat beside the devkit or Kaggle's `LOC_val_solution.csv`. Test images are
    in order of class, then of file name, in every layout. Only training needs a `train` folder. Pixels are read
    as stored, whatever their EXIF orientation, as in published results.

    Args:
        root: The folder that holds `val`, or Kaggle's `ILSVRC/Data/CLS-LOC/val`.
        size: The side of the crop.
        resize: The shorter side of a test image before the crop.
    """

    def __init__(self, root: str | Path, size: int = 224, resize: int = 256, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_count("size", size, 4096)
        check_count("resize", resize, 8192, least=size)
        self.root, self.size, self.resize = existing_folder(root), size, resize

    def load(self, train: bool) -> FileImages:
        from timm.data import ImageNetInfo  # importing timm takes seconds

        info = ImageNetInfo()
        labels = {wnid: label for label, wnid in enumerate(info.label_names())}
        folder = self._folder("train" if train else "val")
        if train or not (flat := image_files(folder)):
            pairs = [(wnid, path) for wnid, paths in class_folders(folder).items() for path in paths]
        elif any(child.name in labels for child in subfolders(folder)):
            raise InputError(f"{folder} holds both class folders and loose images, such as {flat[0].name}")
        else:
            wnids, flat = self._flat_labels(folder), images_below(folder)
            if unlisted := [path for path in flat if path.stem not in wnids]:
                raise InputError(f"{SOLUTION} or the devkit does not list {unlisted[0]}: if cut, download it again")
            pairs = sorted((wnids[path.stem], path) for path in flat)
        if unknown := {wnid for wnid, _ in pairs} - labels.keys():
            raise InputError(f"{min(unknown)!r} in {folder} is not the WordNet id of an ImageNet class, like n01440764")
        names = [info.index_to_description(label).split(",")[0] for label in range(len(labels))]
        samples = [(path, labels[wnid]) for wnid, path in pairs]
        both = transforms(self.size, self.resize, "crop", mirror=True, own=(self.size, self.size))
        return FileImages(samples, names, "RGB", *both)

    def _folder(self, name: str) -> Path:
        for parent in (".", "ILSVRC/Data/CLS-LOC", "Data/CLS-LOC"):
            if (folder := self.root / parent / name).is_dir():
                return folder
        raise InputError(f"{self.root} holds neither `{name}` nor `ILSVRC/Data/CLS-LOC/{name}`")

    def _flat_labels(self, folder: Path) -> dict[str, str]:
        """The WordNet id of each file stem. Kaggle's file lies up to four folders above `val`."""
        for parent in (self.root, *folder.absolute().parents[:4]):
            if (parent / SOLUTION).is_file():
                rows = read_table(parent / SOLUTION, ("imageid", "predictionstring"))
                return {row.cells["imageid"]: row.cells["predictionstring"].partition(" ")[0] for row in rows}
            for devkit in (parent / DEVKIT, parent / f"{DEVKIT}.tar.gz"):
                if devkit.exists():
                    return _devkit_labels(devkit)
        raise InputError(f"{folder} is flat, so its labels must come from {SOLUTION} or {DEVKIT} in {self.root}")


def _devkit_labels(devkit: Path) -> dict[str, str]:
    """The devkit numbers the classes in an order of its own, which `meta.mat` gives."""
    try:
        if devkit.is_dir():
            meta, ground_truth = ((devkit / name).read_bytes() for name in DEVKIT_FILES)
        else:
            with tarfile.open(devkit) as tar:
                meta, ground_truth = (tar.extractfile(f"{DEVKIT}/{name}").read() for name in DEVKIT_FILES)  # type: ignore[union-attr]
        wnids = {str(int(entry[0])): str(entry[1]) for entry in loadmat(BytesIO(meta), squeeze_me=True)["synsets"]}
    except Exception as error:  # a cut file can fail anywhere in gzip, tar or the MATLAB reader
        raise InputError(f"the devkit {devkit} is damaged ({one_line(error, 120)}): download it again") from error
    numbers = ground_truth.decode("utf-8-sig", errors="replace").split()
    if unknown := set(numbers) - wnids.keys():
        raise InputError(f"the devkit's {DEVKIT_FILES[1]} holds {min(unknown)!r}, which is no class number")
    return {f"ILSVRC2012_val_{line:08d}": wnids[number] for line, number in enumerate(numbers, 1)}
