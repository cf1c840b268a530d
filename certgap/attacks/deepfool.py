"""DeepFool (Moosavi-Dezfooli et al., 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import AnyNormAttack, IterativeAttack, Proposals
from certgap.attacks.closest import Closest
from certgap.certification.victim import Victim
from certgap.errors import check_count, check_positive
from certgap.geometry import each, inside_box
from certgap.logits import pick

#: Added to every step, as in the authors' code, so that a point on the boundary moves.
LEAST_STEP = 1e-4
#: About the steps that an image takes, far fewer than it may. It only serves to report progress.
USUAL_STEPS = 10


@dataclass(kw_only=True)
class DeepFool(IterativeAttack, AnyNormAttack):
    """Step to the nearest linearised boundary, and go on past it until the point is adversarial.

    With the margin m = score(class) − score(label), a class's boundary is |m| / ‖∇m‖_q away, along steepest(∇m).
    ‖·‖_q is the dual norm. https://arxiv.org/abs/1511.04599

    Args:
        overshoot: The share by which a step passes the boundary.
        candidates: The number of likeliest classes to consider, the label among them.
    """

    overshoot: float = 0.02
    candidates: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("overshoot", self.overshoot)
        check_count("candidates", self.candidates, 1_000_000, least=2)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        closest = Closest(victim, images, labels, self.refine)
        norm, rows = victim.norm, closest.undecided_rows(radii)
        points, targets = images[rows], None
        for step in range(self.steps + 1) if len(rows) else ():
            progress.report_step(step, min(step + USUAL_STEPS, self.steps + 1), len(rows) / len(images))
            look = self.look(victim, points, rows)
            going = ~closest.offer(rows, look)
            if step == self.steps or not going.any():
                break
            if targets is None:
                targets = look.nearest_classes(labels[rows])[:, : self.candidates - 1]
            crossed = look.prediction != labels[rows]

            # Past the boundary, only the lead of the predicted class is left to widen.
            direction = norm.steepest(inside_box(look.gradient(look.lead(look.prediction) * (going & crossed)), points))
            length = torch.where(crossed, self.overshoot * norm.measure(points - images[rows]), torch.inf)
            for target in targets.T if not crossed.all() else ():
                margin = pick(look.scores, target) - pick(look.scores, labels[rows])
                gradient = look.gradient(margin * ~crossed)
                distance = (1 + self.overshoot) * margin.detach().abs() / norm.dual(gradient)
                nearer = ~crossed & (distance < length)
                direction = norm.steepest(gradient).where(each(nearer, direction), direction)
                length = distance.where(nearer, length)

            going = (going & length.isfinite()).nonzero()[:, 0]
            points = (points + each(length + LEAST_STEP, points) * direction).clamp(0, 1)
            rows, points, targets = rows[going], points[going], targets[going]
            if not len(rows):
                break
        return closest.proposals()
