"""The most fragile images beside their closest examples, so that a report needs no data set."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from certgap.evaluation.records import Record
from certgap.runs.folder import GALLERY, RunFolder, write_whole

SIZE = 8


@dataclass(frozen=True)
class Exhibit:
    """A clean image and its closest example, each shaped (channels, height, width). Without one, the two are equal."""

    index: int
    clean: np.ndarray
    example: np.ndarray

    def panels(self) -> list[np.ndarray]:
        """The image, the perturbation scaled to fill the range around grey, and the example."""
        change = self.example - self.clean
        return [self.clean, 0.5 + change / max(2 * np.abs(change).max(), 1e-12), self.example]


def most_fragile(records: Sequence[Record]) -> list[Record]:
    """Misclassified images, then abstentions, then those with the closest examples, then the smallest certificates.

    The first two kinds take at most half of the places that the others could fill.
    """

    def nearness(record: Record) -> tuple[float, float]:
        return (found[1].distance or 0.0 if (found := record.closest()) else math.inf), record.radius

    missed = sorted((record for record in records if not record.correct), key=lambda r: r.prediction is None)
    certified = sorted((record for record in records if record.correct), key=nearness)
    return (missed[: max(SIZE // 2, SIZE - len(certified))] + certified)[:SIZE]


def write_gallery(folder: RunFolder, records: Sequence[Record], read: Callable[[Sequence[int]], np.ndarray]) -> None:
    """Store the most fragile images, if they are pictures."""
    chosen = most_fragile(records)
    clean = read(indices := [record.index for record in chosen])
    if clean.ndim == 4 and clean.shape[1] in (1, 3):
        stored = (folder.example(found[0], r.index) if (found := r.closest()) else None for r in chosen)
        examples = np.array([image if found is None else found for image, found in zip(clean, stored, strict=True)])
        np.savez_compressed(content := io.BytesIO(), index=indices, clean=clean, example=examples)
        with folder.writing():
            write_whole(folder.path / GALLERY, content.getvalue())


def read_gallery(folder: RunFolder) -> list[Exhibit] | None:
    """The gallery, most fragile first. None if its file is damaged."""
    if not (path := folder.path / GALLERY).exists():
        return []
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
            return list(map(Exhibit, stored["index"].tolist(), stored["clean"], stored["example"]))
    except Exception:  # zipfile, zlib and NumPy each have their own errors
        return None
