"""Deterministic certifiers: the largest radius at which bounds keep every margin positive."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certgap import progress
from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Certifier, Guarantee, Job
from certgap.certification.bounds.crown import crown_margins
from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.radius_search import TOLERANCE, MarginAt, among, by_grid, by_regula_falsi
from certgap.certification.bounds.tracing import check, trace
from certgap.certification.bounds.victim import ExactVictim
from certgap.certification.victim import Victim
from certgap.errors import InputError
from certgap.execution.hardware import has_float64, is_accelerator
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import check_finite, logits_of, profile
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


class BoundedModel(CertifiedModel):
    """A network under bound propagation, with CROWN after the intervals if `crown` is set."""

    def __init__(self, network: nn.Module, job: Job, norm: Norm, crown: bool) -> None:
        self.network, self.norm, self.crown, self.device = frozen_copy(network), norm, crown, job.sample.device
        #: Where bounds are worked out. Attacks run on `device` in any case.
        self.prover = self.device if has_float64(self.device) else torch.device("cpu")
        self.exact = frozen_copy(network, torch.float64, self.prover)
        sample = job.sample[:4].to(self.prover).double()
        measured, graph = profile(self.network, job.sample[:4]), trace(self.exact, sample[:1])
        check(graph, self.exact, sample)
        self.graphs = {torch.float64: graph, torch.float32: graph.float()}
        self.classes, self.rounding = measured.classes, self._rounding(job.sample[:4])
        self.ceiling = norm.diameter(job.sample[0].numel())  # the whole box
        self.asked = torch.tensor(job.radii, dtype=torch.float64, device=self.prover)
        self.chunk = measured.chunk(self.prover)
        if is_accelerator(self.prover):  # bounds keep several float64 values for each activation
            self.chunk = max(self.chunk // 16, 1)
            self.group_size = min(self.chunk, 128 if crown else 1024)
            self._few = FEW_VALUES // (measured.activation_bytes // 4) ** 2
        else:
            self.group_size, self._few = min(self.chunk, 16 if crown else 128), 0
        self.execution = {"precision": "float64"}

    @torch.no_grad()
    def _rounding(self, sample: Tensor) -> float:
        """Well above float32's error in a margin, which stays where the logits vanish: they sum larger terms."""
        images = torch.cat([sample.cpu(), torch.rand(8, *sample.shape[1:], generator=torch.Generator().manual_seed(0))])
        with true_float32(self.device):
            rough = self.network(images.to(self.device, copy=True)).to(self.prover).double()
        return 16 * float((rough - self.exact(images.to(self.prover).double())).nan_to_num(0).abs().max())

    @torch.no_grad()
    def certify(self, images: Tensor, seed: int) -> Certificates:
        found = []
        for number, points in enumerate(parts := images.to(self.prover).double().split(self.chunk)):
            logits = self._logits(points)
            margin = against_rival(logits, classes := logits.argmax(1))
            with progress.part(number / len(parts), (number + 1) / len(parts)):
                radius = (self._decide if len(self.asked) else self._search)(points, classes, margin)
            found.append((classes.where((margin if len(self.asked) else radius) > 0, ABSTAIN), radius))
        prediction, radius = (torch.cat(column).cpu() for column in zip(*found, strict=True))
        return Certificates(prediction, radius, radius >= self.ceiling)

    def confirm(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        """One pass in float64, in which the class must beat every other."""
        leads = self._each_chunk(self._margin, points, classes) > 0
        return Certificates(classes.cpu().where(leads, ABSTAIN), 0 * leads.double(), torch.zeros_like(leads))

    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        with progress.part(0, 0):  # this is a part of an attack's step
            radius = self._each_chunk(lambda x, y: self._search(x, y, self._margin(x, y)), points, classes)
        return Certificates(torch.where(radius > 0, classes.cpu(), ABSTAIN), radius, radius >= self.ceiling)

    @torch.no_grad()
    def _each_chunk(self, work: Callable[[Tensor, Tensor], Tensor], points: Tensor, classes: Tensor) -> Tensor:
        parts = points.to(self.prover).double().split(self.chunk), classes.to(self.prover).split(self.chunk)
        return torch.cat(list(map(work, *parts))).cpu()

    def _logits(self, points: Tensor) -> Tensor:
        logits = logits_of(self.exact, points)
        check_finite(logits.isfinite().all())
        return logits

    def _margin(self, points: Tensor, classes: Tensor) -> Tensor:
        return against_rival(self._logits(points), classes)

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

    def victim(self, images: int, judge_draws: int, seed: int, sigma: float | None = None) -> Victim:
        return ExactVictim(self, images)
