"""Attacks on a network that passes no gradient. One that asks for it would fail silently, and so is refused."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from certgap.attacks import Attack
from certgap.certification.victim import Estimator, Observation, Ray, Victim
from certgap.errors import InputError

#: A trial ends after so many looks without a gradient, and tells the attack of a certificate of this radius.
TRIAL_LOOKS, TRIAL_RADIUS = 8, 0.1


class _TrialPassed(BaseException):
    """Not an Exception, so that an attack's own handlers let it through."""


class GradientlessVictim(Victim):
    """A victim that refuses any look that wants a gradient."""

    def __init__(self, victim: Victim, attack: str, cause: str) -> None:
        super().__init__(len(victim.draws), victim.classes, victim.draws.device, victim.sigma)
        self.draws = victim.draws
        self._victim, self._attack, self._cause, self._looks_left = victim, attack, cause, math.inf

    def observe(self, points: Tensor, rows: Tensor, draws: int, estimator: Estimator = "softmax") -> Observation:
        if points.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"attack {self._attack!r} needs gradients, and the network passes no gradient ({self._cause}): "
                "attack a differentiable version of it, or set attacks to {} to certify alone"
            )
        if not self._looks_left:
            raise _TrialPassed
        self._looks_left -= 1
        return self._victim.observe(points, rows, draws, estimator)

    def settle(
        self, ray: Ray, rows: Tensor, start: Tensor, labels: Tensor, effort: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        return self._victim.settle(ray, rows, start, labels, effort)

    def try_out(self, attack: Attack, image: Tensor) -> None:
        """Start an attack on a batch of one image, so that its refusal comes before any work."""
        label = self.observe(image, torch.zeros_like(self.draws), 32).prediction
        self._looks_left = TRIAL_LOOKS
        with suppress(_TrialPassed):
            attack.propose(self, image.clone(), label, image.new_full((1,), TRIAL_RADIUS))
