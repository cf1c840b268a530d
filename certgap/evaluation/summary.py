"""From records to every metric of a run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from certgap.evaluation import measures
from certgap.evaluation.measures import Flags, Floats
from certgap.evaluation.radii import Scale
from certgap.evaluation.records import Record

#: An accuracy is near chance if it is less than this above it, on at least so many images.
NEAR_CHANCE, FEWEST_FOR_CHANCE = 0.1, 10
#: Noise is named as the cause of a low accuracy if it costs at least this share of the images, and so many of them.
LOST_TO_NOISE, FEWEST_LOST = 0.25, 3


@dataclass(frozen=True)
class Columns:
    """Records as arrays, with one entry an image."""

    radius: Floats
    correct: Flags
    wrong: Flags
    at_ceiling: Flags
    #: Each attack's confirmed distances, infinite where there is none.
    distances: dict[str, Floats]
    #: The least of those: the best upper bound of each image.
    least: Floats

    @classmethod
    def of(cls, records: Sequence[Record], attacks: Sequence[str]) -> "Columns":
        def distance(record: Record, name: str) -> float:
            found = record.attacks[name].upper_bound if name in record.attacks else None
            return math.inf if found is None else found

        distances = {name: np.array([distance(record, name) for record in records], float) for name in attacks}
        return cls(
            radius=np.array([record.radius for record in records], float),
            correct=np.array([record.correct for record in records], bool),
            wrong=np.array([record.prediction not in (None, record.label) for record in records], bool),
            at_ceiling=np.array([record.at_ceiling for record in records], bool),
            distances=distances,
            least=np.min([np.full(len(records), math.inf), *distances.values()], axis=0),
        )

    @property
    def reaches(self) -> tuple[float, float]:
        """The largest certificate of a label, and the largest of the images' least distances; 0 if there is none."""
        return self.radius[self.correct].max(initial=0), self.least[np.isfinite(self.least)].max(initial=0)


class Term:
    """A metric before it is worked out: its measure, the columns that it reads, and its settings.

    The summary takes its value, and the callback makes a torchmetrics object of it.
    """

    def __init__(self, measure: Callable[..., float], *columns: np.ndarray, **options: Any) -> None:
        self.measure, self.columns, self.options = measure, columns, options

    def value(self) -> float | None:
        """None if it is missing or infinite."""
        value = self.measure(*self.columns, **self.options)
        return value if math.isfinite(value) else None


def summarise(records: Sequence[Record], attacks: Sequence[str], scale: Scale | None = None) -> dict[str, Any]:
    """Every metric, as JSON values. One that is missing or infinite is None."""

    def values(tree: Any) -> Any:
        return {key: values(item) for key, item in tree.items()} if isinstance(tree, dict) else tree and tree.value()

    return values(terms(records, attacks, scale or Scale()))


def terms(records: Sequence[Record], attacks: Sequence[str], scale: Scale) -> dict[str, Any]:
    """The tree of the summary, with a `Term` for each metric, or None where the records cannot tell it."""
    columns = Columns.of(records, attacks)
    radius, correct, least = columns.radius, columns.correct, columns.least
    radii = scale.radii(*columns.reaches)
    tried = {name: np.array([name in record.attacks for record in records], bool) for name in attacks}

    def searched(**metrics: Term) -> dict[str, Term | None]:
        """These need the largest radius or the smallest distance, which a run with `radii` does not look for."""
        return dict.fromkeys(metrics) if scale.asked else {**metrics}

    def of_distances(distance: Floats) -> dict[str, Term | None]:
        below_ceiling = correct & ~columns.at_ceiling
        return searched(
            success=Term(measures.success, distance[correct]),
            r50=Term(measures.r50, distance[correct]),
            r50_of_all=Term(measures.r50_of_all, distance[correct]),
            percent_c=Term(measures.percent_c, distance[correct], radius[correct]),
            percent_c_below_ceiling=Term(measures.percent_c, distance[below_ceiling], radius[below_ceiling]),
        ) | {"alarms": Term(measures.count, distance < radius)}

    def of_attack(name: str) -> dict[str, Any]:
        distance, attempts = columns.distances[name], [r.attacks[name] for r in records if name in r.attacks]
        others = {other: values for other, values in columns.distances.items() if other != name}
        rivals = np.stack(list(columns.distances.values()), 1)[correct]
        return {
            **of_distances(distance),
            **searched(
                proposed=Term(measures.share, np.array([attempt.status != "failed" for attempt in attempts], bool)),
                best=Term(measures.best_share, rivals, of=list(attacks).index(name)),
            ),
            **({"attacked": Term(measures.count, tried[name])} if scale.asked else {}),
            "seconds": Term(measures.median, np.array([attempt.seconds for attempt in attempts])),
            "draws": Term(measures.mean, np.array([attempt.draws for attempt in attempts])),
            "ratio_to": searched(**{key: Term(measures.paired_ratio, distance, d) for key, d in others.items()}),
        }

    metrics: dict[str, Any] = {
        "images": Term(measures.count, np.ones(len(records), bool)),
        "accuracy": Term(measures.share, correct),
        "abstention": Term(measures.share, ~correct & ~columns.wrong),
        **searched(
            at_ceiling=Term(measures.share, columns.at_ceiling),
            acr=Term(measures.average_certified_radius, radius, correct),
            median_radius=Term(measures.median, radius[correct]),
        ),
        "seconds": Term(measures.median, np.array([record.seconds for record in records])),
        "certified_accuracy": {
            key: Term(measures.certified_accuracy, radius, correct, at=at) for key, at in radii.items()
        },
        "attacked": Term(measures.count, np.any([np.zeros_like(correct), *tried.values()], axis=0)),
        "attacks": {name: of_attack(name) for name in attacks},
    }
    if all(record.plain_prediction is not None for record in records):
        plain = np.array([record.plain_prediction == record.label for record in records], bool)
        metrics["plain_accuracy"] = Term(measures.share, plain)
    if attacks:
        metrics["all_attacks"] = of_distances(least)
        metrics["accuracy_under_attack"] = {
            key: Term(measures.accuracy_under_attack, least, columns.wrong, at=at) for key, at in radii.items()
        }
    return metrics


def alerts(metrics: dict[str, Any], classes: int | None, error: float | None) -> list[str]:
    """What a reader must know before they trust the numbers. `error` is that of the certifier's guarantee."""
    found = []
    if alarms := metrics.get("all_attacks", {}).get("alarms"):
        meaning = (
            "The certifier states no chance of error, so this may be chance or a bug."
            if error is None
            else f"Chance explains up to α = {error:g} of the images for the certificate, and for each attack."
            if error
            else "The certifier is deterministic, so this proves a bug."
        )
        found.append(
            f"Alarm: {alarms} of {metrics['attacked']} images have a confirmed example inside their certificate. "
            f"{meaning}"
        )
    return found + _low_accuracy(metrics["accuracy"], metrics.get("plain_accuracy"), metrics["images"], classes)


def _low_accuracy(accuracy: float, plain: float | None, images: int, classes: int | None) -> list[str]:
    """Its likely cause. A network that was trained on noise may do badly without it, which is no fault."""
    if classes and images >= FEWEST_FOR_CHANCE and max(accuracy, plain or 0) < 1 / classes + NEAR_CHANCE:
        if plain is None:
            return [
                f"Accuracy is {accuracy:.1%}, near chance: the weights, normalisation, preset, σ or labels "
                "probably do not match."
            ]
        return [
            f"Plain accuracy, on the images as they are, is {plain:.1%}, near chance. Check the preprocessing "
            "(normalisation, preset, size and channels), the weights and the order of the labels."
        ]
    if plain is not None and round((plain - accuracy) * images) >= max(LOST_TO_NOISE * images, FEWEST_LOST):
        return [
            f"Accuracy is {accuracy:.1%} under noise and {plain:.1%} without, so the noise is the cause. Put a "
            "denoiser, or a better one, in front of the classifier (Denoised, in docs/pretrained.md), train it on "
            "this noise, or lower σ."
        ]
    return []
