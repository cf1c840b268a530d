"""A deterministic certified network as an attack sees it."""

import math
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn

from certgap.certification.base import Certificates
from certgap.certification.victim import Estimator, Observation, Victim
from certgap.execution.profiling import logits_of
from certgap.geometry import dots
from certgap.logits import against_rival, pick


class ExactModel(Protocol):
    """What the victim needs of a deterministic certified model."""

    network: nn.Module
    classes: int
    device: torch.device
    ceiling: float
    #: The images in one pass.
    chunk: int
    #: Above float32's error in a margin.
    rounding: float

    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates: ...


class ExactVictim(Victim):
    """Every look is one exact pass, whatever the draws."""

    def __init__(self, model: ExactModel, images: int) -> None:
        super().__init__(images, model.classes, model.device, sigma=0.0)
        self.model = model

    def observe(self, points: Tensor, rows: Tensor, draws: int, estimator: Estimator = "softmax") -> Observation:
        self.charge(rows, 1)
        logits = torch.cat([logits_of(self.model.network, part) for part in points.split(self.model.chunk)])
        self.note(logits)
        return _ExactObservation(self, points, logits)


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
        slope = dots(gradient, self.victim.norm.steepest(gradient))  # its dual norm, with no square that could overflow
        limit = self.victim.model.ceiling
        return gradient, (-margin.detach() / slope).nan_to_num(limit).clamp(-limit, limit)
