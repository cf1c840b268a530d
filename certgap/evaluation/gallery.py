"""The examples with the smallest gaps beside their clean images, so that a report needs no data set."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from certgap.evaluation.records import Record
from certgap.runs.folder import GALLERY, RunFolder, write_whole

SIZE = 8


@dataclass(frozen=True)
class Exhibit:
    """A clean image and its closest example, each shaped (channels, height, width)."""

    index: int
    clean: np.ndarray
    example: np.ndarray

    def panels(self) -> list[np.ndarray]:
        """The image, the perturbation scaled to fill the range around grey, and the example."""
        change = self.example - self.clean
        return [self.clean, 0.5 + change / max(2 * np.abs(change).max(), 1e-12), self.example]


def write_gallery(folder: RunFolder, records: Iterable[Record], read: Callable[[Sequence[int]], np.ndarray]) -> None:
    """Store the gallery, if there are confirmed examples and they are pictures."""
    gaps = [((found[1].distance or 0) - r.radius, r.index, found[0]) for r in records if (found := r.closest())]
    if not (chosen := sorted(gaps)[:SIZE]):
        return
    indices = [index for _, index, _ in chosen]
    clean = read(indices)
    if clean.ndim == 4 and clean.shape[1] in (1, 3):
        examples = np.array([folder.example(attack, index) for _, index, attack in chosen])
        np.savez_compressed(content := io.BytesIO(), index=indices, clean=clean, example=examples)
        with folder.writing():
            write_whole(folder.path / GALLERY, content.getvalue())


def read_gallery(folder: RunFolder) -> list[Exhibit] | None:
    """The gallery, smallest gap first. None if its file is damaged."""
    if not (path := folder.path / GALLERY).exists():
        return []
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
            return list(map(Exhibit, stored["index"].tolist(), stored["clean"], stored["example"]))
    except Exception:  # zipfile, zlib and NumPy each have their own errors
        return None
