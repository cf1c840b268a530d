"""Decoupled direction and norm (Rony et al., 2019)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import IterativeAttack, Proposals
from certgap.attacks.closest import Closest
from certgap.certification.victim import Victim
from certgap.errors import InputError, check_positive
from certgap.geometry import at_distance, unit
from certgap.logits import best_other, log_odds


@dataclass(kw_only=True)
class DDN(IterativeAttack):
    """Climb on a sphere that shrinks while the point is adversarial, and grows while it is not.

    `δ ← δ + α · ∇L / ‖∇L‖₂`, rescaled to the L2 norm `ε ← (1 ∓ gamma) · ε`, with α on a cosine from 1 to 0.01. Unlike
    the published attack it rescales after clipping to the box, and does not round. https://arxiv.org/abs/1811.09600

    The loss starts as the usual cross-entropy, and by half-way has become the lead of the likeliest other class.
    Under smoothing the cross-entropy alone ends further away, often where two classes tie and neither is certified.

    It uses no certificate, and has CAAPlus's draws and line search: the difference shows what the certificate adds.

    Args:
        initial_norm: The first radius of the sphere.
        gamma: The share by which the radius changes at each step.
    """

    draws: int = 32
    refine: bool = True
    initial_norm: float = 1.0
    gamma: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("initial_norm", self.initial_norm)
        if not 0 < self.gamma < 1:
            raise InputError(f"gamma must lie strictly between 0 and 1, not {self.gamma}")

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        rows, points = torch.arange(len(images), device=images.device), images
        norm = torch.full_like(radii, self.initial_norm)
        for step in range(self.steps):
            progress.report_step(step, self.steps)
            look = self.look(victim, points, rows)
            adversarial = closest.offer(rows, look)
            if victim.radii and not closest.undecided(radii).any():
                break
            losses = -log_odds(look.scores, labels), look.lead(best_other(look.scores, labels).indices)
            ascent = unit(look.gradient(torch.lerp(*losses, min(2 * step / self.steps, 1.0))))
            size = 0.01 + 0.99 * (1 + math.cos(math.pi * step / self.steps)) / 2
            norm = (norm * torch.where(adversarial, 1 - self.gamma, 1 + self.gamma)).clamp(max=images[0].numel() ** 0.5)
            points = at_distance(images, unit(points - images + size * ascent), norm)
        return closest.proposals()
