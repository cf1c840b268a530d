"""A deterministic certified network as an attack sees it."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from certgap.certification.victim import NOTHING, Estimator, Observation, Ray, Victim
from certgap.geometry import dots, unit
from certgap.logits import against_rival, pick

if TYPE_CHECKING:
    from certgap.certification.bounds.certifiers import BoundedModel


class ExactVictim(Victim):
    """Every look is one exact pass, whatever the draws."""

    def __init__(self, model: "BoundedModel", images: int) -> None:
        super().__init__(images, model.classes, model.device, sigma=0.0)
        self.model = model

    def observe(self, points: Tensor, rows: Tensor, draws: int, estimator: Estimator = "softmax") -> Observation:
        self.charge(rows, 1)
        logits = torch.cat([self.model.network(part.clone()) for part in points.split(self.model.chunk)])
        self.note(logits)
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
            high[live], low[live] = trial[live].where(found, high[live]), low[live].where(found, trial[live])
            classes[live] = look.prediction.where(found, classes[live])
            factor = 1 + 0.01 * 2**step
            trial = torch.where(high.isinf(), low * factor, torch.where(low > 0, (low + high) / 2, high / factor))
        return torch.where(high.isinf(), start, high), classes


class _ExactObservation(Observation):
    def __init__(self, victim: ExactVictim, points: Tensor, logits: Tensor) -> None:
        self.victim, self.points, self.logits = victim, points, logits
        self.prediction = logits.argmax(1)
        # The judge works in float64. A margin past float32's rounding is positive there too.
        self._rounding = victim.model.rounding + 1e-5 * logits.detach().amax(1).abs()

    @property
    def scores(self) -> Tensor:
        return self.logits

    @property
    def confident(self) -> Tensor:
        return self.surplus(self.prediction) > 0

    @cached_property
    def radius(self) -> Tensor:
        certificates = self.victim.model.verify(self.points.detach(), self.prediction, 1, 0)
        return certificates.radius.float().to(self.logits.device) * self.confident

    def lead(self, classes: Tensor) -> Tensor:
        return against_rival(self.logits, classes)

    def surplus(self, classes: Tensor, safety: float = 0.0) -> Tensor:
        return self.lead(classes).detach() - self._rounding

    def nearest_classes(self, labels: Tensor) -> Tensor:
        return self.logits.detach().scatter(1, labels[:, None], -math.inf).argsort(dim=1, descending=True)[:, :-1]

    def toward(self, classes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        margin = pick(self.logits, classes) - pick(self.logits, labels)
        gradient = self.gradient(margin)
        slope = dots(gradient, unit(gradient))  # its norm, whose square may leave float32's range
        limit = self.victim.model.ceiling
        return gradient, (-margin.detach() / slope).nan_to_num(limit).clamp(-limit, limit)
