"""Deterministic certifiers: the largest radius at which bounds keep every margin positive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Certifier, Job
from certgap.certification.crown import crown_margins
from certgap.certification.intervals import interval_margins
from certgap.certification.layer_rules import Layer, layers_of
from certgap.certification.victim import NOTHING, Estimator, Observation, Ray, Victim, against_rival, pick
from certgap.errors import check_choice
from certgap.networks.inference import check_finite, frozen_copy, profile

Margins = Callable[[Sequence[Layer], Tensor, Tensor, float, Tensor], Tensor]
#: The relative resolution of a radius.
TOLERANCE = 2e-4


@dataclass(frozen=True)
class IntervalBounds(Certifier):
    """Interval bound propagation, in float64. No point of the box within the radius has another prediction.

    Args:
        norm: 2, or infinity for certification alone.
    """

    norm: float = 2.0

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, (2, math.inf))

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return _BoundedModel(network, job, self.norm, [interval_margins])


@dataclass(frozen=True)
class Crown(IntervalBounds):
    """CROWN, intersected with interval bounds at every layer, and so never looser than `IntervalBounds`.

    Args:
        norm: 2, or infinity for certification alone.
    """

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return _BoundedModel(network, job, self.norm, [interval_margins, crown_margins])


class _BoundedModel(CertifiedModel):
    def __init__(self, network: nn.Module, job: Job, norm: float, methods: list[Margins]) -> None:
        self.exact = frozen_copy(network, torch.float64)
        self.layers, self.norm, self.methods = layers_of(self.exact), norm, methods
        self.network = frozen_copy(network)
        measured = profile(self.network, job.sample[:4])
        self.classes, self.device = measured.classes, job.sample.device
        self.ceiling = 1.0 if norm == math.inf else math.sqrt(job.sample[0].numel())  # the whole box
        self.chunk = measured.chunk(self.device)
        self.group_size = min(self.chunk, 128 if len(methods) == 1 else 16)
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
        radii, margin = points.new_zeros(len(points)), against_rival(logits, classes)
        for method in self.methods:  # each starts from what the cheaper one has proved

            def least_margin(rows: Tensor, trial: Tensor, method: Margins = method) -> Tensor:
                margins = method(self.layers, points[rows], trial, self.norm, classes[rows])
                return margins.scatter(1, classes[rows, None], math.inf).amin(1)

            radii = _largest_verified(least_margin, radii, margin, self.ceiling)
        return radii

    def victim(self, images: int, judge_draws: int, seed: int, sigma: float | None = None) -> Victim:
        return _ExactVictim(self, images)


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


class _ExactVictim(Victim):
    def __init__(self, model: _BoundedModel, images: int) -> None:
        super().__init__(images, model.classes, model.device, sigma=0.0)
        self.model = model

    def observe(self, points: Tensor, rows: Tensor, draws: int, estimator: Estimator = "softmax") -> Observation:
        self.charge(rows, 1)
        logits = torch.cat([self.model.network(part.clone()) for part in points.split(self.model.chunk)])
        check_finite(logits.isfinite().all())
        return _ExactObservation(self, points, logits)

    def settle(
        self, ray: Ray, rows: Tensor, start: Tensor, labels: Tensor, effort: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Widen the step until the boundary is bracketed, and then halve the bracket."""
        low, high = torch.zeros_like(start), torch.full_like(start, math.inf)
        classes, trial = torch.full_like(labels, NOTHING), start.clamp_min(1e-6)
        for step in range(32):
            live = ((high - low > 1e-3 * low) & (low < self.model.ceiling)).nonzero()[:, 0]
            if not len(live):
                break
            look = self.observe(ray(rows[live], trial[live]), rows[live], 1)
            found = look.confident & (look.prediction != labels[live])
            hit, missed = live[found], live[~found]
            high[hit], classes[hit], low[missed] = trial[hit], look.prediction[found], trial[missed]
            factor = 1 + 0.01 * 2**step
            trial = torch.where(high.isinf(), low * factor, torch.where(low > 0, (low + high) / 2, high / factor))
        return torch.where(high.isinf(), start, high), classes


class _ExactObservation(Observation):
    def __init__(self, victim: _ExactVictim, points: Tensor, logits: Tensor) -> None:
        self.victim, self.points, self.logits = victim, points, logits
        self.prediction = logits.argmax(1)
        # The judge works in float64. A margin past float32's rounding is positive there too.
        self._rounding = 1e-5 * logits.detach().abs().amax(1)

    @property
    def scores(self) -> Tensor:
        return self.logits

    @property
    def confident(self) -> Tensor:
        return self.surplus(self.prediction) > 0

    @cached_property
    def radius(self) -> Tensor:
        certificates = self.victim.model.verify(self.points.detach(), self.prediction, 1, 0)
        return certificates.radius.to(self.logits) * self.confident

    def lead(self, classes: Tensor) -> Tensor:
        return against_rival(self.logits, classes)

    def surplus(self, classes: Tensor, safety: float = 0.0) -> Tensor:
        return self.lead(classes).detach() - self._rounding

    def nearest_classes(self, labels: Tensor) -> Tensor:
        return self.logits.detach().scatter(1, labels[:, None], -math.inf).argsort(dim=1, descending=True)[:, :-1]

    def toward(self, classes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        margin = pick(self.logits, classes) - pick(self.logits, labels)
        gradient = self.gradient(margin)
        slope = gradient.double().flatten(1).norm(dim=1)
        limit = self.victim.model.ceiling
        return gradient, (-margin.detach() / slope).nan_to_num(limit).clamp(-limit, limit).to(gradient)
