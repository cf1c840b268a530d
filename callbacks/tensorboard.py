"""The figures that a run shows in TensorBoard."""

from typing import Any

import numpy as np

from certgap.reporting import Run


def log_figures(writer: Any, run: Run, step: int) -> None:
    """Histograms of radius and distance, and a grid with a row of image, perturbation and example for each exhibit."""
    if not run.scale.asked:  # or else neither was searched for
        writer.add_histogram("test/radius", run.columns.radius, step)
        for name, distances in run.columns.distances.items():
            if np.isfinite(distances).any():
                writer.add_histogram(f"test/distance/{name}", distances[np.isfinite(distances)], step)
    if run.gallery:
        writer.add_image("test/examples", np.block([exhibit.panels() for exhibit in run.gallery]), step)
