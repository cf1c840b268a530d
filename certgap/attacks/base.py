"""What an attack is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from certgap.certification.victim import Estimator, Observation, Victim
from certgap.errors import MAX_STEP_DRAWS, MAX_STEPS, InputError, check_choice, check_count, check_positive
from certgap.geometry import Norm

#: What a service releases: the class alone, the class and its certificate, or the class and every class's votes.
Level = Literal["label", "radius", "votes"]
#: What an attack may see: whatever an `Observation` shows, that without gradients, or the answers of a `Service`.
Access = Literal["full", "gradientless", Level]


class Proposals(NamedTuple):
    """One point for each image, and the class claimed for it, which is `NOTHING` where the attack gave up."""

    points: Tensor
    classes: Tensor


class Attack(ABC):
    """Looks for the nearest point at which a class other than the label is certified.

    Its public attributes are recorded as its settings. The global random generators are seeded before each call.
    """

    #: The attack's own estimate of σ, if it is not to know the true one.
    sigma: float | None = None
    #: What it may see. Its victim refuses anything more. At a `Level`, that is a `Service`, and the attack also needs
    #: the attribute `queries`, its budget for each image.
    access: Access = "full"

    def check_norm(self, norm: Norm) -> None:
        """Refuse a norm in which this attack does not work. Unless it says otherwise, that is any but L2."""
        if norm.order != 2:
            raise InputError(f"{type(self).__name__} is an L2 attack, and the certificates are in {norm.name}")

    @abstractmethod
    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        """Attack a batch of images that are certified with their labels, at the given radii.

        `images` is shaped (images, ...) and lies in [0, 1]. `labels` and `radii` are shaped (images,).
        """


class AnyNormAttack(Attack):
    """An attack that leaves all geometry to `victim.norm`."""

    def check_norm(self, norm: Norm) -> None:
        """Every norm will do."""


def is_restricted(attack: Attack) -> bool:
    """Whether the attack may only query a service."""
    return attack.access in get_args(Level)


def check_noise(draws: int, sigma: float | None) -> None:
    """Refuse draws a step, or an estimate of σ, that no attack can use."""
    check_count("draws", draws, MAX_STEP_DRAWS, least=2)
    if sigma is not None:
        check_positive("the attack's sigma", sigma)


def check_lengths(**lengths: float | None) -> None:
    """Refuse a length that is given and is not positive."""
    for name, length in lengths.items():
        if length is not None:
            check_positive(name, length)


@dataclass(kw_only=True)
class IterativeAttack(Attack):
    """Settings that the paper's attack and the baselines share.

    Args:
        steps: The most iterations.
        draws: Noisy copies of a point at each step. A deterministic model ignores it.
        estimator: The mean `softmax`, or the paper's straight-through `gumbel` softmax.
        refine: End with the line search along the ray to the closest point.
        sigma: The attack's own estimate of σ. The judge keeps the true one.
    """

    steps: int = 100
    draws: int = 1500
    estimator: Estimator = "softmax"
    refine: bool = False
    sigma: float | None = None

    def __post_init__(self) -> None:
        check_count("steps", self.steps, MAX_STEPS)
        check_noise(self.draws, self.sigma)
        check_choice("estimator", self.estimator, ("softmax", "gumbel"))

    def look(self, victim: Victim, points: Tensor, rows: Tensor) -> Observation:
        """Observe the points of the images in `rows`, ready for a gradient."""
        return victim.observe(points.detach().requires_grad_(), rows, self.draws, self.estimator)
