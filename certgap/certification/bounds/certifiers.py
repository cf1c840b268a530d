"""Deterministic certifiers: the largest radius at which bounds keep every margin positive."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certgap.certification.base import CertifiedModel, Certifier, Guarantee, Job
from certgap.certification.bounds.crown import crown_margins
from certgap.certification.bounds.deterministic import DeterministicModel
from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.radius_search import TOLERANCE, MarginAt, among, by_grid, by_regula_falsi
from certgap.errors import InputError
from certgap.execution.hardware import is_accelerator
from certgap.geometry import Norm, as_norm
from certgap.logits import against_rival

Margins = Callable[[Graph, Tensor, Tensor, Norm, Tensor], Tensor]
#: A GPU searches by grid while images × (values of the largest activation)², about CROWN's work, stays below this.
FEW_VALUES = 1 << 26
#: Hölder's inequality fails for an order p below 1. Just above 1, the powers |w|^q of the dual norm underflow to 0.
LEAST_ORDER = 1.05


@dataclass(frozen=True)
class IntervalBounds(Certifier):
    """Interval bound propagation, in float64. No point of the box within the radius has another prediction.

    Args:
        norm: 2, infinity or a `Norm`. By default the module's, or else 2.
    """

    norm: float | Norm | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        norm = as_norm(2 if self.norm is None else self.norm)
        if not (norm.order == 1 or norm.order >= LEAST_ORDER):
            raise InputError(f"bounds hold in L1, and in orders of {LEAST_ORDER} or more, but not in {norm.name}")

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(as_norm(self.norm or 2), error=0.0)

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return BoundedModel(network, job, self.guarantee.norm, crown=False)


@dataclass(frozen=True)
class Crown(IntervalBounds):
    """CROWN, intersected with interval bounds at every layer, and so never looser than `IntervalBounds`.

    Args:
        norm: 2, infinity or a `Norm`. By default the module's, or else 2.
    """

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return BoundedModel(network, job, self.guarantee.norm, crown=True)


class BoundedModel(DeterministicModel):
    """A network under bound propagation, with CROWN after the intervals if `crown` is set."""

    def __init__(self, network: nn.Module, job: Job, norm: Norm, crown: bool) -> None:
        super().__init__(network, job, norm, relus=True)
        self.crown, self._few = crown, 0
        self.graphs = {torch.float64: self.graph} | ({torch.float32: self.graph.float()} if crown else {})
        self.group_size = min(self.chunk, 16 if crown else 128)
        if is_accelerator(self.prover):  # bounds keep several float64 values for each activation
            self.chunk = max(self.chunk // 16, 1)
            self.group_size = min(self.chunk, 128 if crown else 1024)
            self._few = FEW_VALUES // (self.activation_bytes // 4) ** 2

    def radii(self, points: Tensor, classes: Tensor, logits: Tensor, decide: bool) -> Tensor:
        return (self._decide if decide else self._search)(points, classes, against_rival(logits, classes))

    def _bound(self, method: Margins, dtype: torch.dtype, points: Tensor, classes: Tensor) -> MarginAt:
        def least_margin(rows: Tensor, trial: Tensor) -> Tensor:
            margins = method(self.graphs[dtype], points[rows].to(dtype), trial.to(dtype), self.norm, classes[rows])
            return margins.scatter(1, classes[rows, None], math.inf).amin(1).double()

        return least_margin

    def _decide(self, points: Tensor, classes: Tensor, margin: Tensor) -> Tensor:
        """The largest asked radius that is proved, or 0. CROWN sees only what the intervals leave open."""
        radii = torch.zeros_like(margin)
        for method in (interval_margins, crown_margins)[: 1 + self.crown]:
            radii = among(self.asked, self._bound(method, torch.float64, points, classes), radii, margin)
        return radii

    def _search(self, points: Tensor, classes: Tensor, margin: Tensor) -> Tensor:
        """The largest radius that is proved."""
        by = by_grid if len(points) <= self._few else by_regula_falsi

        def search(method: Margins, dtype: torch.dtype, known: Tensor, margin: Tensor) -> Tensor:
            return by(self._bound(method, dtype, points, classes), known, margin, self.ceiling)

        radii = search(interval_margins, torch.float64, torch.zeros_like(margin), margin)
        if not self.crown:
            return radii
        # CROWN is costly, so float32 finds the radius and float64 only proves it. Where that fails, it searches too.
        guess = search(crown_margins, torch.float32, radii, margin)
        guess = torch.where(guess < self.ceiling, guess * (1 - TOLERANCE / 4), guess)
        unproved = guess > radii
        if len(rows := unproved.nonzero()[:, 0]):
            proved = rows[self._bound(crown_margins, torch.float64, points, classes)(rows, guess[rows]) > 0]
            radii[proved], unproved[proved] = guess[proved], False
        return search(crown_margins, torch.float64, radii, margin * unproved)
