"""A run's most fragile images, each with what is known of it and its pictures."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from certgap.evaluation.gallery import most_fragile
from certgap.evaluation.records import Record
from certgap.reporting.formats import counted, lower_bound, radius_name, upper_bound
from certgap.reporting.runs import Run
from certgap.runs.redaction import redacted

PANELS = ("clean image", "perturbation", "example")


@dataclass(frozen=True)
class Fragile:
    """`pictures` holds PNG files by what they show, and `file` is the example's path."""

    index: int
    verdict: str
    detail: str
    file: str | None
    pictures: dict[str, bytes]


def fragile_images(run: Run) -> list[Fragile]:
    """Without those that are proved safe at every asked radius."""
    exhibits, largest = {exhibit.index: exhibit for exhibit in run.gallery}, max(run.scale.asked, default=np.inf)
    found = []
    for record in most_fragile(run.records):
        if record.correct and record.radius >= largest and not record.closest():
            continue
        panels = exhibit.panels() if (exhibit := exhibits.get(record.index)) else []
        panels = panels[:1] if exhibit and np.array_equal(exhibit.clean, exhibit.example) else panels
        pictures = dict(zip(PANELS, map(_png, panels), strict=False))
        found.append(Fragile(record.index, *_described(run, record), _file(run, record), pictures))
    return found


def fragile_note(run: Run, shown: list[Fragile]) -> str:
    """How they were chosen, and what the pictures are."""
    wrong, abstained = run.columns.wrong.sum(), (~run.columns.wrong & ~run.columns.correct).sum()
    kinds = [
        (f"misclassified images ({wrong:,} in all)", wrong),
        (f"abstentions ({abstained:,} in all)", abstained),
        ("the images with the closest examples", np.isfinite(run.columns.least).any()),
        (
            "undecided images" if run.scale.asked else "the smallest certificates",
            any(not item.file and item.detail for item in shown),
        ),
    ]
    note = f"{counted(len(shown), 'image')}, in this order: {', '.join(kind for kind, there in kinds if there)}."
    if any(len(item.pictures) > 1 for item in shown):
        note += " Three pictures show the image, the change (scaled up, with grey for none) and the example."
    return note


def _described(run: Run, record: Record) -> tuple[str, str]:
    label = run.class_name(record.label)
    if record.prediction is None:
        return f"label {label}, abstained", ""
    if not record.correct:
        return f"label {label}, misclassified as {run.class_name(record.prediction)}", ""
    proved = f"certified to {lower_bound(record.radius)}"
    if run.scale.asked:
        within = [at for at in run.scale.asked if 0 < at <= record.radius]
        proved = f"certified at {radius_name(within[-1])}" if within else "not certified at an asked radius above 0"
    if not (closest := record.closest()):
        return f"label {label}", proved
    attack, example = closest
    verdict = f"label {label} → {run.class_name(example.prediction)}"
    return verdict, f"broken at {upper_bound(example.distance or 0)} by {attack}; {proved}"


def _file(run: Run, record: Record) -> str | None:
    """Relative to the run's folder, unless it was merged from several."""
    if not (closest := record.closest()) or not (file := closest[1].example):
        return None
    return next((redacted(str(part.path / file)) for part in run.parts if record in part.records), file)


def _png(panel: np.ndarray) -> bytes:
    pixels = (255 * panel.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((160, 160))
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()
