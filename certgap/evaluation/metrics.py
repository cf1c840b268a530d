"""The metrics as torchmetrics, for use on their own and across processes.

Update them with one entry an image. Where no example is confirmed, give a distance of infinity or NaN.
A metric of no images, or a median of no successes, is NaN.
Values are kept in float32, unless `set_dtype` says otherwise.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from certgap.errors import InputError
from certgap.evaluation import measures
from certgap.evaluation.measures import Floats
from certgap.evaluation.summary import Term


class _RowMetric(Metric):
    """Keeps each image's values, since a median cannot be merged from those of batches."""

    full_state_update = False
    is_differentiable = False
    values: list[Tensor]
    columns = 1

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Flat and in the metric's dtype, because that is how a rank without images takes part in the gather.
        self.add_state("values", default=[], dist_reduce_fx="cat")

    def _add(self, *columns: Tensor) -> None:
        flat = [torch.as_tensor(column).flatten().to(self.device, self.dtype) for column in columns]
        if len(flat) != self.columns or len({len(column) for column in flat}) > 1:
            raise InputError(f"{type(self).__name__} needs {self.columns} values for each image")
        self.values.append(torch.stack(flat, 1).flatten().nan_to_num(math.inf, math.inf))

    @abstractmethod
    def measure(self, *columns: Floats) -> float | list[float]: ...

    def compute(self) -> Tensor:
        values = dim_zero_cat(self.values) if len(self.values) else torch.zeros(0)
        return values.new_tensor(self.measure(*values.cpu().numpy().reshape(-1, self.columns).T), device=self.device)


class SuccessRate(_RowMetric):
    """The share of attacked images with a confirmed example."""

    def update(self, distance: Tensor) -> None:
        self._add(distance)

    def measure(self, *columns: Floats) -> float:
        return measures.success(*columns)


class R50(_RowMetric):
    """The median distance of the successes or, with `of_all`, of all attacked images with a failure as infinite."""

    def __init__(self, of_all: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.of_all = of_all

    def update(self, distance: Tensor) -> None:
        self._add(distance)

    def measure(self, *columns: Floats) -> float:
        return (measures.r50_of_all if self.of_all else measures.r50)(*columns)


class PercentC(_RowMetric):
    """%-C: the median of `100 · (distance − radius) / radius` over the successes."""

    columns = 2

    def update(self, distance: Tensor, radius: Tensor) -> None:
        self._add(distance, radius)

    def measure(self, *columns: Floats) -> float:
        return measures.percent_c(*columns)


class BestShare(_RowMetric):
    """For each of several attacks, the share of images on which it is the closest. Ties split the credit.

    With `of`, the share of the attack at that position alone, which a logger can take.
    """

    def __init__(self, attacks: int, of: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns, self.of = attacks, of

    def update(self, distances: Tensor) -> None:
        """Distances shaped (images, attacks)."""
        self._add(*distances.T)

    def measure(self, *columns: Floats) -> float | list[float]:
        distances = np.stack(columns, 1)
        return measures.best_shares(distances) if self.of is None else measures.best_share(distances, self.of)


class PairedRatio(_RowMetric):
    """The median ratio of one attack's distance to another's, on the images that both broke."""

    columns = 2

    def update(self, distance: Tensor, other: Tensor) -> None:
        self._add(distance, other)

    def measure(self, *columns: Floats) -> float:
        return measures.paired_ratio(*columns)


class Median(_RowMetric):
    """The median of any value, such as the seconds an image."""

    def update(self, value: Tensor) -> None:
        self._add(value)

    def measure(self, *columns: Floats) -> float:
        return measures.median(*columns)


class Mean(_RowMetric):
    """The mean of any value, such as the draws an image."""

    def update(self, value: Tensor) -> None:
        self._add(value)

    def measure(self, *columns: Floats) -> float:
        return measures.mean(*columns)


class Share(_RowMetric):
    """The share of images with a flag: correct, abstained, proposed or at the ceiling."""

    def update(self, flag: Tensor) -> None:
        self._add(flag)

    def measure(self, *columns: Floats) -> float:
        return measures.share(columns[0] > 0)


class Count(_RowMetric):
    """The number of images with a flag, such as an alarm."""

    def update(self, flag: Tensor) -> None:
        self._add(flag)

    def measure(self, *columns: Floats) -> float:
        return measures.count(columns[0] > 0)


class AverageCertifiedRadius(_RowMetric):
    """ACR: the mean radius, in which a wrong or abstained image counts as 0."""

    columns = 2

    def update(self, radius: Tensor, correct: Tensor) -> None:
        self._add(radius, correct)

    def measure(self, *columns: Floats) -> float:
        return measures.average_certified_radius(columns[0], columns[1] > 0)


class _AtRadius(_RowMetric):
    columns = 2

    def __init__(self, at: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.at = at


class CertifiedAccuracy(_AtRadius):
    """The share of images that are certified with their label at the radius `at`."""

    def update(self, radius: Tensor, correct: Tensor) -> None:
        self._add(radius, correct)

    def measure(self, *columns: Floats) -> float:
        return measures.certified_accuracy(columns[0], columns[1] > 0, self.at)


class AccuracyUnderAttack(_AtRadius):
    """The share of images with neither a wrong prediction nor a confirmed example within `at`."""

    def update(self, distance: Tensor, wrong: Tensor) -> None:
        """An abstention is not `wrong`."""
        self._add(distance, wrong)

    def measure(self, *columns: Floats) -> float:
        return measures.accuracy_under_attack(columns[0], columns[1] > 0, self.at)


_OF_MEASURE: dict[Callable[..., float], Callable[..., Metric]] = {
    measures.success: SuccessRate,
    measures.r50: R50,
    measures.r50_of_all: partial(R50, of_all=True),
    measures.percent_c: PercentC,
    measures.best_share: BestShare,
    measures.paired_ratio: PairedRatio,
    measures.median: Median,
    measures.mean: Mean,
    measures.share: Share,
    measures.count: Count,
    measures.average_certified_radius: AverageCertifiedRadius,
    measures.certified_accuracy: CertifiedAccuracy,
    measures.accuracy_under_attack: AccuracyUnderAttack,
}


def metric_of(term: Term) -> Metric:
    """One of a summary's metrics, updated with all of the run's images. So it gathers nothing from other processes."""
    attacks = term.columns[0].shape[1:]  # only `BestShare` reads a matrix
    metric = _OF_MEASURE[term.measure](*attacks, **term.options, sync_on_compute=False)
    # In float32, a distance just past a radius would round on to it.
    metric.set_dtype(torch.float64).update(*map(torch.from_numpy, term.columns))
    return metric
