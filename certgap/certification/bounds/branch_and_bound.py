"""The certifier that brackets each image's true distance."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from certgap import progress
from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Job
from certgap.certification.bounds.budget import Budget
from certgap.certification.bounds.certifiers import BoundedModel, IntervalBounds
from certgap.certification.bounds.counterexamples import Counterexamples
from certgap.certification.bounds.graph import pooling_as_relus
from certgap.certification.bounds.operations import Sigmoid
from certgap.certification.bounds.verifier import Verifier
from certgap.certification.victim import NOTHING
from certgap.errors import check_count, check_fraction
from certgap.execution.noise import derive_seed
from certgap.geometry import Norm

MAX_DOMAINS = 10**12
#: The domains of a group, which is saved as a whole: about a minute of one core on a small network.
GROUP_DOMAINS = 80_000
#: The steps of the first search for a counterexample, with asked radii and without.
QUICK_ATTACK, FULL_ATTACK = 60, 300
#: A bracket is narrowed in at most so many trials. At first, each may spend this share of the budget.
TRIALS, TRIAL_SHARE = 24, 1 / 8
#: The first trial lies at most this share above CROWN's radius, however far the counterexample is.
FIRST_STEP = 0.25


@dataclass(frozen=True)
class BranchAndBound(IntervalBounds):
    """CROWN, then optimised slopes, then splits of ReLUs (Wang et al., 2021, https://arxiv.org/abs/2103.06624).

    It decides the asked radii. Without any, it narrows each image's bracket: from below by proofs in float64, and from
    above by counterexamples, which go to the judge. A network with a sigmoid or tanh gets CROWN's certificate.

    Args:
        norm: 2, infinity or a `Norm`. By default the module's, or else 2.
        domains: The budget for each image. One costs about half a millisecond on a network of 5,000 ReLUs. The
            bounds that come before any split may overdraw it.
        tolerance: A bracket is closed once its ends differ by this share.
    """

    domains: int = 20_000
    tolerance: float = 1e-3
    finder: ClassVar[str | None] = "branch_and_bound"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("domains", self.domains, MAX_DOMAINS)
        check_fraction("tolerance", self.tolerance)

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return _BranchingModel(network, job, self.guarantee.norm, self.domains, self.tolerance)


class _BranchingModel(BoundedModel):
    """Attacks see CROWN's radii, which cost far less."""

    def __init__(self, network: nn.Module, job: Job, norm: Norm, domains: int, tolerance: float) -> None:
        super().__init__(network, job, norm, crown=True)
        self.domains, self.tolerance = domains, tolerance
        self.group_size = max(min(self.group_size, GROUP_DOMAINS // domains), 1)
        image = job.sample[:1].to(self.prover).double()
        self.relus = pooling_as_relus(self.graph, image)
        self.splits = not any(isinstance(node.operation, Sigmoid) for node in self.relus.nodes)
        self.lipschitz = self.relus.lipschitz(image) if self.splits and norm.order == 2 else None

    @torch.no_grad()
    def certify(self, images: Tensor, seed: int) -> Certificates:
        with progress.part(0, 0):
            crown = super().certify(images, seed)
        radii, points = crown.radius.clone(), images.to("cpu", copy=True)
        classes = torch.full_like(crown.prediction, NOTHING)
        for row, label in enumerate(crown.prediction.tolist()):
            if label != ABSTAIN:
                image = images[row : row + 1]
                found = Counterexamples(self.network, image, label, self.norm, self.rounding, derive_seed(seed, row))
                with progress.part(row / len(images), (row + 1) / len(images)):
                    radii[row] = self._improved(float(radii[row]), found)
                points[row], classes[row] = found.point[0].cpu(), found.rival
        return Certificates(crown.prediction, radii, radii >= self.ceiling, counterexamples=(points, classes))

    def _improved(self, radius: float, found: Counterexamples) -> float:
        """A radius at least as large as CROWN's."""
        budget: Budget = Budget(
            self.domains * self.splits, lambda _: progress.report(min(budget.spent / self.domains, 1))
        )
        image, label = found.image.to(self.prover).double(), torch.tensor([found.label], device=self.prover)
        verifier = Verifier(self.relus, image, label, self.norm, found, self.lipschitz)
        if len(self.asked):
            return _decide(verifier, radius, [at for at in self.asked.tolist() if at > radius], budget)
        return _narrow(verifier, radius, self.ceiling, self.tolerance, budget) if radius < self.ceiling else radius


def _decide(verifier: Verifier, proved: float, asked: list[float], budget: Budget) -> float:
    """The largest of the rising radii that is proved, by bisection. The least open one may spend all that is left."""
    if asked:
        verifier.found.attack(asked[0], asked[-1], QUICK_ATTACK)
    while (asked := [at for at in asked if proved < at < verifier.found.distance]) and budget.left > 0:
        middle = (len(asked) - 1) // 2
        if verifier.proves(asked[middle], budget.part(budget.left * (TRIAL_SHARE if middle else 1))):
            proved = asked[middle]
        else:
            asked = asked[: middle + 1] if middle else []
    return proved


def _narrow(verifier: Verifier, proved: float, ceiling: float, tolerance: float, budget: Budget) -> float:
    """Climb toward the nearest counterexample. The cost of a proof grows so fast that the steps must shrink.

    Each trial may spend an allowance. The step halves after a failure, and after a proof that took much of that.
    Far from the counterexample, a cheap proof doubles it.
    """
    found, allowance = verifier.found, TRIAL_SHARE * budget.left
    found.attack(min(1.3 * proved, ceiling), ceiling, FULL_ATTACK)
    step = min((min(found.distance, ceiling) - proved) / 2, FIRST_STEP * proved)
    for _ in range(TRIALS):
        gap = min(found.distance, ceiling) - proved
        if budget.left <= 0 or gap <= tolerance * proved:
            break
        trial = proved + min(max(step, tolerance * proved), 0.8 * gap)
        spent, before = budget.part(allowance), found.distance
        if verifier.proves(trial, spent):
            proved, allowance = trial, max(allowance, 4 * spent.spent)
            cheap, rest = 8 * spent.spent <= allowance, min(found.distance, ceiling) - proved
            step = max(step, min(2 * step, rest / 2)) if cheap else step / 2
        elif step <= tolerance * proved and spent.left > 0 and found.distance == before:
            break  # the shortest step has failed, and not for want of domains
        else:
            step, allowance = (trial - proved) / 2, allowance * (1 if found.distance < before else 1.25)
        if found.distance < before:
            targets = torch.full((1,), found.rival, device=found.point.device)
            found.descend(found.point, targets, found.distance, math.inf, QUICK_ATTACK)
    return proved
