"""Projected gradient descent (Madry et al., 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certgap.attacks.base import IterativeAttack, Proposals
from certgap.attacks.closest import Closest
from certgap.certification.victim import Victim
from certgap.errors import check_positive
from certgap.geometry import inside_box, project, unit
from certgap.logits import log_odds


@dataclass(kw_only=True)
class PGD(IterativeAttack):
    """Normalised steps up the cross-entropy, until the point is adversarial.

    Args:
        step_size: The L2 length of a step. The paper uses up to 200/255 on ImageNet.
        radius: Project on to the ball of this radius. By default there is no ball.
    """

    step_size: float = 20 / 255
    radius: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("step_size", self.step_size)
        if self.radius is not None:
            check_positive("radius", self.radius)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        rows, points = torch.arange(len(images), device=images.device), images
        for step in range(self.steps + 1):
            look = self.look(victim, points, rows)
            going = ~closest.offer(rows, look)
            if step == self.steps or not len(left := going.nonzero()[:, 0]):
                break
            ascent = inside_box(look.gradient(-log_odds(look.scores, labels[rows]) * going), points)
            rows, points = rows[left], (points + self.step_size * unit(ascent))[left]
            points = project(points, images[rows], self.radius) if self.radius else points.clamp(0, 1)
        return closest.proposals()
