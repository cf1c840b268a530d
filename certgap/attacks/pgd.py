"""Projected gradient descent (Madry et al., 2018)."""

from dataclasses import dataclass

from torch import Tensor

from certgap import progress
from certgap.attacks.base import AnyNormAttack, IterativeAttack, Proposals, check_lengths
from certgap.attacks.closest import Closest, just_inside
from certgap.certification.victim import Victim
from certgap.geometry import inside_box
from certgap.logits import log_odds

#: The L2 length of a step in Cullen et al., who use up to 200/255 on ImageNet.
STEP_SIZE = 20 / 255


@dataclass(kw_only=True)
class PGD(IterativeAttack, AnyNormAttack):
    """Steps up the cross-entropy L, `x ← project(x + step_size · steepest(∇L))`, until the point is adversarial.

    `steepest` is g / ‖g‖₂ in L2 and sign(g) in L∞. There is no random start. https://arxiv.org/abs/1706.06083

    Args:
        step_size: The length of a step, in the certifier's norm. By default 20/255 in L2, and `Norm.from_l2` of that;
            with radii, at most a quarter of the smallest, or what crosses 2.5 times the largest in all the steps.
        radius: Project on to the ball of this radius. By default the largest of the asked radii, or none.
    """

    step_size: float | None = None
    radius: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_lengths(step_size=self.step_size, radius=self.radius)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        norm, rows = victim.norm, closest.undecided_rows(radii)
        points, size = images[rows], self.step_size or norm.from_l2(STEP_SIZE, images[0].numel())
        radius = self.radius or max(victim.radii, default=None)
        if victim.radii and not self.step_size:
            size = min(size, max(victim.radii[0] / 4, 2.5 * victim.radii[-1] / self.steps))
        for step in range(self.steps + 1) if len(rows) else ():
            progress.report_step(step, self.steps + 1, len(rows) / len(images))
            look = self.look(victim, points, rows)
            going = ~closest.offer(rows, look)
            if step == self.steps or not len(left := going.nonzero()[:, 0]):
                break
            ascent = inside_box(look.gradient(-log_odds(look.scores, labels[rows]) * going), points)
            rows, points = rows[left], (points + size * norm.steepest(ascent))[left]
            points = norm.project(points, images[rows], just_inside(radius)) if radius else points.clamp(0, 1)
        return closest.proposals()
