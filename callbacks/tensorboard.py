"""What a run shows in TensorBoard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from certgap.reporting import Run


def scalars(metrics: Mapping[str, Any], prefix: str = "test") -> dict[str, float]:
    """The summary's numbers under flat names. Missing ones are left out."""
    flat: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= scalars(value, f"{prefix}/{name}")
        elif value is not None:
            flat[f"{prefix}/{name}"] = float(value)
    return flat


def log_figures(writer: Any, run: Run, step: int) -> None:
    """Histograms of radius and distance, and a grid with a row of image, perturbation and example for each exhibit."""
    writer.add_histogram("test/radius", run.columns.radius, step)
    for name, distances in run.columns.distances.items():
        if np.isfinite(distances).any():
            writer.add_histogram(f"test/distance/{name}", distances[np.isfinite(distances)], step)
    if run.gallery:
        writer.add_image("test/examples", np.block([exhibit.panels() for exhibit in run.gallery]), step)
