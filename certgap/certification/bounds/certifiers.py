"""Deterministic certifiers: the largest radius at which bounds keep every margin positive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Certifier, Guarantee, Job
from certgap.certification.bounds.crown import crown_margins
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.layer_rules import Layer, layers_of
from certgap.certification.bounds.radius_search import TOLERANCE, by_grid, by_regula_falsi
from certgap.certification.bounds.victim import ExactVictim
from certgap.certification.victim import Victim
from certgap.execution.hardware import has_float64, is_accelerator
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import check_finite, profile
from certgap.geometry import Norm, as_norm
from certgap.logits import against_rival

Margins = Callable[[Sequence[Layer], Tensor, Tensor, float, Tensor], Tensor]
#: A GPU searches by grid while images × (values of the largest activation)², about CROWN's work, stays below this.
FEW_VALUES = 1 << 26


@dataclass(frozen=True)
class IntervalBounds(Certifier):
    """Interval bound propagation, in float64. No point of the box within the radius has another prediction.

    Args:
        norm: 2, or infinity for certification alone. By default the module's, or else 2.
    """

    norm: float | Norm | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.norm is not None:
            as_norm(self.norm)

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(as_norm(self.norm or 2), error=0.0)

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return BoundedModel(network, job, self.guarantee.norm.order, crown=False)


@dataclass(frozen=True)
class Crown(IntervalBounds):
    """CROWN, intersected with interval bounds at every layer, and so never looser than `IntervalBounds`.

    Args:
        norm: 2, or infinity for certification alone. By default the module's, or else 2.
    """

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return BoundedModel(network, job, self.guarantee.norm.order, crown=True)


class BoundedModel(CertifiedModel):
    """A network under bound propagation, with CROWN after the intervals if `crown` is set."""

    def __init__(self, network: nn.Module, job: Job, norm: float, crown: bool) -> None:
        self.network, self.norm, self.crown, self.device = frozen_copy(network), norm, crown, job.sample.device
        #: Where bounds are worked out. Attacks run on `device` in any case.
        self.prover = self.device if has_float64(self.device) else torch.device("cpu")
        self.exact, rough = (frozen_copy(network, dtype, self.prover) for dtype in (torch.float64, torch.float32))
        self.layers = {torch.float64: layers_of(self.exact), torch.float32: layers_of(rough)}
        measured = profile(self.network, job.sample[:4])
        self.classes, self.rounding = measured.classes, self._rounding(job.sample[:4])
        self.ceiling = 1.0 if norm == math.inf else math.sqrt(job.sample[0].numel())  # the whole box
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
        parts = images.to(self.prover).split(self.chunk)
        return self.verify(images, torch.cat([self.exact(part.double()).argmax(1) for part in parts]), 1, seed)

    @torch.no_grad()
    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        parts = zip(
            points.to(self.prover).double().split(self.chunk), classes.to(self.prover).split(self.chunk), strict=True
        )
        radius = torch.cat([self._radii(*part) for part in parts]).cpu()
        return Certificates(torch.where(radius > 0, classes.cpu(), ABSTAIN), radius, radius >= self.ceiling)

    def _radii(self, points: Tensor, classes: Tensor) -> Tensor:
        logits = self.exact(points.clone())
        check_finite(logits.isfinite().all())
        margin = against_rival(logits, classes)

        def least_margin(method: Margins, dtype: torch.dtype, rows: Tensor, trial: Tensor) -> Tensor:
            margins = method(self.layers[dtype], points[rows].to(dtype), trial.to(dtype), self.norm, classes[rows])
            return margins.scatter(1, classes[rows, None], math.inf).amin(1).double()

        def search(method: Margins, dtype: torch.dtype, known: Tensor, margin: Tensor) -> Tensor:
            return (by_grid if len(points) <= self._few else by_regula_falsi)(
                partial(least_margin, method, dtype), known, margin, self.ceiling
            )

        radii = search(interval_margins, torch.float64, torch.zeros_like(margin), margin)
        if not self.crown:
            return radii
        # CROWN is costly, so float32 finds the radius and float64 only proves it. Where that fails, it searches too.
        guess = search(crown_margins, torch.float32, radii, margin)
        guess = torch.where(guess < self.ceiling, guess * (1 - TOLERANCE / 4), guess)
        unproved = guess > radii
        if len(rows := unproved.nonzero()[:, 0]):
            proved = rows[least_margin(crown_margins, torch.float64, rows, guess[rows]) > 0]
            radii[proved], unproved[proved] = guess[proved], False
        return search(crown_margins, torch.float64, radii, margin * unproved)

    def victim(self, images: int, judge_draws: int, seed: int, sigma: float | None = None) -> Victim:
        return ExactVictim(self, images)
