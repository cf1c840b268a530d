"""From records to every metric of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from certgap.evaluation import measures
from certgap.evaluation.measures import Flags, Floats
from certgap.evaluation.records import Record

L2_RADII = (0.0, 0.1, 0.25, 0.3, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0)
LINF_RADII = (0.0, 1 / 255, 2 / 255, 4 / 255, 8 / 255, 0.05, 0.1, 0.2, 0.3)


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


def summarise(records: Sequence[Record], attacks: Sequence[str], linf: bool = False) -> dict[str, Any]:
    """Every metric, as JSON values. One that is missing or infinite is None."""
    columns = Columns.of(records, attacks)
    radius, correct = columns.radius, columns.correct
    radii = LINF_RADII if linf else L2_RADII
    metrics: dict[str, Any] = {
        "images": len(records),
        "accuracy": measures.mean(correct),
        "abstention": measures.mean(~correct & ~columns.wrong),
        "at_ceiling": measures.mean(columns.at_ceiling),
        "acr": measures.average_certified_radius(radius, correct),
        "median_radius": measures.median(radius[correct]),
        "seconds": measures.median(np.array([record.seconds for record in records])),
        "certified_accuracy": {f"{at:.4g}": measures.certified_accuracy(radius, correct, at) for at in radii},
        "attacked": int(correct.sum()) if attacks else 0,
        "attacks": {},
    }
    if not attacks:
        return _plain(metrics)

    def of_distances(distance: Floats) -> dict[str, Any]:
        below_ceiling = correct & ~columns.at_ceiling
        return {
            "success": measures.success(distance[correct]),
            "r50": measures.r50(distance[correct]),
            "r50_of_all": measures.median(distance[correct]),
            "percent_c": measures.percent_c(distance[correct], radius[correct]),
            "percent_c_below_ceiling": measures.percent_c(distance[below_ceiling], radius[below_ceiling]),
            "alarms": int((distance < radius).sum()),
        }

    shares = measures.best_shares(np.stack(list(columns.distances.values()), 1)[correct])
    for (name, distance), best in zip(columns.distances.items(), shares, strict=True):
        attempts = [record.attacks[name] for record in records if name in record.attacks]
        others = {other: values for other, values in columns.distances.items() if other != name}
        metrics["attacks"][name] = of_distances(distance) | {
            "proposed": measures.mean(np.array([attempt.status != "failed" for attempt in attempts])),
            "best": best,
            "seconds": measures.median(np.array([attempt.seconds for attempt in attempts])),
            "draws": measures.mean(np.array([attempt.draws for attempt in attempts])),
            "ratio_to": {key: measures.median(measures.paired_ratios(distance, d)) for key, d in others.items()},
        }
    metrics["all_attacks"] = of_distances(columns.least)
    metrics["accuracy_under_attack"] = {
        f"{at:.4g}": measures.accuracy_under_attack(columns.least, columns.wrong, at) for at in radii
    }
    return _plain(metrics)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def alerts(metrics: dict[str, Any], classes: int | None, alpha: float | None) -> list[str]:
    """What a reader must know before they trust the numbers. `alpha` is None for a deterministic certifier."""
    found = []
    if alarms := metrics.get("all_attacks", {}).get("alarms"):
        meaning = (
            "The certifier is deterministic, so this proves a bug."
            if alpha is None
            else f"Chance explains up to α = {alpha:g} of the images for the certificate, and for each attack."
        )
        found.append(
            f"Alarm: {alarms} of {metrics['attacked']} images have a confirmed example inside their certificate. "
            f"{meaning}"
        )
    if classes and metrics["images"] >= 10 and metrics["accuracy"] < 1 / classes + 0.1:
        found.append(
            f"Accuracy is {metrics['accuracy']:.1%}, near chance: the weights, normalisation, preset, σ or labels "
            "probably do not match."
        )
    return found
