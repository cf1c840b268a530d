"""Carlini and Wagner's L2 attack (2017)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import IterativeAttack, Proposals
from certgap.attacks.closest import Closest
from certgap.certification.victim import Victim
from certgap.errors import check_count, check_positive
from certgap.geometry import each, norms
from certgap.logits import best_other

#: tanh spans this multiple of the box. At exactly 1, a black or white pixel starts at infinity and never moves.
STRETCH = 1.25
#: The factors on c: before any example is found, after that, and while the point is adversarial.
FIRST_RISE, RISE, FALL = 1.25, 1.1, 0.93


@dataclass(kw_only=True)
class CarliniWagner(IterativeAttack):
    """Adam in tanh space on `distance² + c · hinge`, where the hinge holds until the point is adversarial.

    Each image's c starts from a linear estimate. It rises while the point is not adversarial and falls while it is.
    The hinge is on the lead of the likeliest other class, and the distance is L2. https://arxiv.org/abs/1608.04644

    Args:
        learning_rate: Adam's first rate, which decays over the steps.
        searches: Runs of `steps` steps. Each starts again from the image, with the c that the last one found.
    """

    learning_rate: float = 0.3
    searches: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("learning_rate", self.learning_rate)
        check_count("searches", self.searches, 100)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        rows, constant = torch.arange(len(images), device=images.device), None
        edge = math.atanh(1 / STRETCH)
        for search in range(self.searches):
            weights = ((2 * images - 1) / STRETCH).atanh().requires_grad_()
            optimizer = torch.optim.Adam([weights], betas=(0.8, 0.99), eps=1e-12)
            for step in range(self.steps):
                progress.report_step(search * self.steps + step, self.searches * self.steps)
                points = (1 + STRETCH * weights.tanh()) / 2
                look = self.look(victim, points.clamp(0, 1), rows)
                adversarial = closest.offer(rows, look)
                if victim.radii and not closest.undecided(radii).any():
                    return closest.proposals()
                lead = look.lead(best_other(look.scores, labels).indices)
                ascent = look.gradient(lead * ~adversarial)
                if constant is None:  # twice the c that would balance the two terms at a flat boundary
                    slope = norms(ascent).clamp_min(1e-15)
                    constant = (
                        4 * (lead.detach().abs() / slope).clamp(max=images[0].numel() ** 0.5).maximum(radii) / slope
                    )
                # A saturated network needs a far larger c than the estimate, and needs it while the steps are long.
                rise = torch.where(closest.distances.isfinite(), RISE, FIRST_RISE)
                constant = (constant * torch.where(adversarial, FALL, rise)).clamp(1e-15, 1e15)

                descent = 2 * (points.detach() - images) - each(constant, images) * ascent
                (weights.grad,) = torch.autograd.grad(points, weights, descent)
                optimizer.param_groups[0]["lr"] = self.learning_rate * 0.01 ** (step / self.steps)
                optimizer.step()
                weights.data.clamp_(-edge, edge)
        return closest.proposals()
