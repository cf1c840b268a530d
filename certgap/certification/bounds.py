"""Deterministic certifiers: the largest radius at which bounds keep every margin positive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Certifier, Job
from certgap.certification.crown import crown_margins
from certgap.certification.exact_victim import ExactVictim
from certgap.certification.intervals import interval_margins
from certgap.certification.layer_rules import Layer, layers_of
from certgap.certification.victim import Victim, against_rival
from certgap.errors import check_choice
from certgap.execution.modes import frozen_copy
from certgap.execution.profiling import check_finite, profile

Margins = Callable[[Sequence[Layer], Tensor, Tensor, float, Tensor], Tensor]
#: The relative resolution of a radius.
TOLERANCE = 2e-4


@dataclass(frozen=True)
class IntervalBounds(Certifier):
    """Interval bound propagation, in float64. No point of the box within the radius has another prediction.

    Args:
        norm: 2, or infinity for certification alone. By default the module's, or else 2.
    """

    norm: float | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.norm is not None:
            check_choice("norm", self.norm, (2, math.inf))

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return BoundedModel(network, job, self.norm or 2.0, crown=False)


@dataclass(frozen=True)
class Crown(IntervalBounds):
    """CROWN, intersected with interval bounds at every layer, and so never looser than `IntervalBounds`.

    Args:
        norm: 2, or infinity for certification alone. By default the module's, or else 2.
    """

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return BoundedModel(network, job, self.norm or 2.0, crown=True)


class BoundedModel(CertifiedModel):
    """A network under bound propagation, with CROWN after the intervals if `crown` is set."""

    def __init__(self, network: nn.Module, job: Job, norm: float, crown: bool) -> None:
        self.exact = frozen_copy(network, torch.float64)
        self.network, self.norm, self.crown = frozen_copy(network), norm, crown
        self.layers = {torch.float64: layers_of(self.exact), torch.float32: layers_of(self.network)}
        measured = profile(self.network, job.sample[:4])
        self.classes, self.device = measured.classes, job.sample.device
        self.ceiling = 1.0 if norm == math.inf else math.sqrt(job.sample[0].numel())  # the whole box
        self.chunk = measured.chunk(self.device)
        self.group_size = min(self.chunk, 16 if crown else 128)
        self.execution = {"precision": "float64"}

    @torch.no_grad()
    def certify(self, images: Tensor, seed: int) -> Certificates:
        return self.verify(images, self.exact(images.double()).argmax(1), 1, seed)

    @torch.no_grad()
    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        parts = zip(points.double().split(self.chunk), classes.split(self.chunk), strict=True)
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
            return _largest_verified(partial(least_margin, method, dtype), known, margin, self.ceiling)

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


def _largest_verified(
    margin_at: Callable[[Tensor, Tensor], Tensor], known: Tensor, margin: Tensor, limit: float
) -> Tensor:
    """Search upward from the radii `known` to hold, by the Illinois form of regula falsi.

    Only a radius whose margin was seen to be positive is returned, so the result is sound whatever the search does.
    """
    low, high = known.clone(), torch.full_like(known, math.inf)
    at_low, at_high, last_side = margin.clone(), torch.zeros_like(known), torch.zeros_like(known)
    for _ in range(60):
        rows = ((margin > 0) & (low < limit) & (high - low > TOLERANCE * low)).nonzero()[:, 0]
        if not len(rows):
            break
        lo, hi, f_lo, f_hi = low[rows], high[rows], at_low[rows], at_high[rows]
        share = (f_lo / (f_lo - f_hi)).nan_to_num(0.5).clamp(0.01, 0.99)
        trial = torch.where(hi.isinf(), (3 * lo).clamp(0.01 * limit, limit), lo + share * (hi - lo))
        value = margin_at(rows, trial)
        holds = value > 0
        side = torch.where(holds, 1.0, -1.0).to(known)
        stale = torch.where(side == last_side[rows], 0.5, 1.0)  # an end that stays twice counts for half
        low[rows], at_low[rows] = torch.where(holds, trial, lo), torch.where(holds, value, f_lo * stale)
        high[rows], at_high[rows] = torch.where(holds, hi, trial), torch.where(holds, f_hi * stale, value)
        last_side[rows] = side
    return low
