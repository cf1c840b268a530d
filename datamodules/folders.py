"""Finding the image files of each class in a tree of folders."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from itertools import pairwise
from pathlib import Path

from PIL import Image

from certgap.errors import InputError

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx", ".png", ".apng", ".gif"),
    *(".webp", ".avif", ".tif", ".tiff", ".bmp", ".dib", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi"),
    *(".ico", ".psd", ".sgi", ".ras", ".dds", ".xbm", ".xpm"),
}
#: Images that Pillow reads only with a plugin, or not at all. To skip them would change the data set unnoticed.
FOREIGN_SUFFIXES = {".heic", ".heif", ".jxl", ".svg", ".dcm", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
#: Formats whose first bytes are distinctive enough to tell an image with any other suffix from a stray file.
_SIGNED_FORMATS = {"JPEG", "PNG", "GIF", "WEBP", "AVIF", "TIFF", "BMP"}
SPLITS = ("train", "test", "val")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|e?val|valid(ation)?|dev)(?![a-z])", re.IGNORECASE)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without hidden files and the thumbnails of archivers and file servers."""
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_image(path: Path) -> bool:
    if (suffix := path.suffix.lower()) in SUFFIXES:
        return True
    if suffix in FOREIGN_SUFFIXES:
        if suffix not in Image.registered_extensions():
            raise InputError(f"cannot read the image {path}: convert the {suffix} files to PNG, or move them away")
        return True
    if not path.is_file():
        return False
    Image.init()
    try:
        with Image.open(path, formats=sorted(_SIGNED_FORMATS & Image.OPEN.keys())):
            return True
    except (OSError, ValueError):
        return False


def image_files(folder: Path) -> list[Path]:
    """The images directly inside a folder, by name, without hidden and stray files."""
    return list(filter(_is_image, (folder / entry.name for entry in _entries(folder) if not entry.is_dir())))


def subfolders(folder: Path) -> list[Path]:
    """The visible folders directly inside a folder, by name."""
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def images_below(folder: Path) -> list[Path]:
    """The images of a folder, and then those of its subfolders at any depth."""
    found = image_files(folder)
    for child in subfolders(folder):
        if child.is_symlink() and any(above.resolve().is_relative_to(child.resolve()) for above in child.parents):
            raise InputError(f"the link {child} leads back to a folder that holds it: remove it")
        found += images_below(child)
    return found


def class_folders(folder: Path) -> dict[str, list[Path]]:
    """The images of each class folder inside `folder`."""
    found, loose = {child.name: images_below(child) for child in subfolders(folder)}, image_files(folder)
    if not found:
        inside = "images, but no class folders" if loose else "no class folders and no images"
        raise InputError(f"{folder} holds {inside}; expected {folder}/CLASS/IMAGE")
    for name, files in found.items():
        if not files:
            raise InputError(f"class folder {folder / name} is empty; expected {folder}/CLASS/IMAGE")
    if loose:
        warnings.warn(f"{len(loose)} images are in no class folder, and are left out, such as {loose[0]}", stacklevel=1)
    return found


def split_folders(root: Path, classes: Collection[str]) -> Mapping[str, Path]:
    """The `train`, `test` and `val` folders of `root`: none if those are names of classes, as `train` is beside `car`.

    They are classes if other folders lie beside them, and either `classes` lists them all or they hold images.
    """
    children = subfolders(root)
    splits = {name: root / name for name in SPLITS if (root / name).is_dir()}
    if len(children) == len(splits):
        return splits
    listed = all(child.name in classes for child in children)
    # A preview image beside class folders does not make their split a class.
    hold_images = all(len(image_files(split)) >= max(len(subfolders(split)), 1) for split in splits.values())
    return {} if listed or hold_images else splits


def check_depth(folder: Path, *, is_root: bool) -> None:
    """Refuse a folder whose classes seem to lie a level deeper, as in `root/Testing/CLASS` or `train/images/CLASS`."""
    children = subfolders(folder)
    nested = {child: [inner.name for inner in subfolders(child)] for child in children if not image_files(child)}
    suspects = [child for child, names in nested.items() if names and is_root and _SPLIT_WORD.search(child.name)]
    alike = len(nested) == len(children) and len(set(map(tuple, nested.values()))) == 1
    # Names that only count, as batch1 and batch2 do, are parts of a class.
    stems = {name.rstrip("0123456789") or name for names in nested.values() for name in names}
    if alike and (len(children) == 1 or (is_root and len(stems) > 1)):
        suspects += [child for child in children if len(nested[child]) > 1]
    if suspects:
        raise InputError(
            f"{suspects[0]} holds only folders, so the classes may be nested too deep: use ROOT/CLASS/IMAGE, or that "
            f"under `train` and `test` or `val`; if {suspects[0].name!r} is a class, list all of them in `classes`"
        )


def check_order(names: list[str]) -> None:
    """Refuse names that sort one way as text and another as numbers, since either may be the order of the logits."""

    def numerically(name: str) -> str:
        return re.sub("[0-9]+", lambda number: number[0].zfill(20), name)

    for first, second in pairwise(names):
        if numerically(first) > numerically(second):
            raise InputError(
                f"the order of the classes is ambiguous: folder {first!r} comes before {second!r} alphabetically, and "
                "after it by number. Give the data module `classes`, the folder names in the order of the logits, "
                "or use a checkpoint that stores them"
            )
