"""The one interface that attacks see, whatever the certifier."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from certgap.execution.hardware import is_accelerator
from certgap.execution.profiling import check_finite
from certgap.geometry import L2, Norm

Estimator = Literal["softmax", "gumbel"]
#: The class of an image for which an attack has found nothing.
NOTHING = -1
#: Standard errors to spare, so that the judge confirms nearly every example, the luckiest of many looks included.
SAFETY = 2.8


class Poll(ABC):
    """How a batch of points is classified, without any gradient."""

    @property
    @abstractmethod
    def shares(self) -> Tensor:
        """Each class's share of the votes, shaped (points, classes)."""

    @abstractmethod
    def surplus(self, classes: Tensor, safety: float = 0.0) -> Tensor:
        """Above 0 where the judge should confirm the class, with `safety` standard errors to spare.

        Under smoothing it is the signed radius beyond the one that the judge needs, in units of σ.
        """


class Observation(Poll):
    """What one look at a batch of points shows. Anything costly is worked out only when it is asked for."""

    points: Tensor
    #: The class that leads at each point.
    prediction: Tensor

    @property
    @abstractmethod
    def scores(self) -> Tensor:
        """Class scores on the scale of logits: the log of the class expectations, under smoothing.

        Differentiable if the points require a gradient, and always finite.
        """

    @property
    def shares(self) -> Tensor:
        return self.scores.detach().softmax(1)

    @property
    @abstractmethod
    def confident(self) -> Tensor:
        """Whether this look alone certifies the prediction."""

    @property
    @abstractmethod
    def radius(self) -> Tensor:
        """The certificate of the prediction from this look, or 0."""

    @abstractmethod
    def lead(self, classes: Tensor) -> Tensor:
        """Each class's score over the rival that its certificate must beat: a differentiable function of `scores`."""

    @abstractmethod
    def nearest_classes(self, labels: Tensor) -> Tensor:
        """For each point, the other classes in the order in which they seem to be near."""

    @abstractmethod
    def toward(self, classes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A gradient that leads from the label to the class, and a finite signed estimate of the distance to go."""

    def gradient(self, objective: Tensor) -> Tensor:
        """The gradient of one value a point with respect to that point."""
        return torch.autograd.grad(objective.sum(), self.points, retain_graph=True)[0]


class Victim(ABC):
    """A certified model as an attack sees it. It counts the draws spent on each image."""

    #: The certifier's norm, in which the judge measures.
    norm: Norm = L2()
    #: The only radii that are asked about, rising; or none, if the smallest distance is wanted. An attack may stop on
    #: an image once it is within the smallest of them that lies above its certificate.
    radii: tuple[float, ...] = ()

    def __init__(self, images: int, classes: int, device: torch.device, sigma: float) -> None:
        self.classes = classes
        #: The σ that the attack believes in: the scale on which observations blur. 0 for a deterministic model.
        self.sigma = sigma
        self.draws = torch.zeros(images, dtype=torch.long, device=device)
        self._finite = torch.ones((), dtype=torch.bool, device=device)

    @abstractmethod
    def observe(self, points: Tensor, rows: Tensor, draws: int, estimator: Estimator = "softmax") -> Observation:
        """Look at points with `draws` draws each, which a deterministic model ignores.

        Args:
            points: Images; they must require a gradient if one is wanted.
            rows: For each point, the position of the attacked image that it belongs to.
            draws: Noisy copies of each point.
            estimator: How `scores` are made differentiable: the mean softmax, or the paper's Gumbel softmax.
        """

    def poll(self, points: Tensor, rows: Tensor, draws: int) -> Poll:
        """Like `observe`, where the votes are enough. Under smoothing it keeps no logits, and so takes more draws."""
        return self.observe(points.detach(), rows, draws)

    def charge(self, rows: Tensor, draws: int) -> None:
        """Count passes through the network against the images in `rows`."""
        self.draws.index_add_(0, rows, torch.full_like(rows, draws))

    def note(self, logits: Tensor) -> None:
        """Remember whether logits were usable. A GPU is not kept waiting for that answer: `check` asks for it."""
        self._finite &= logits.detach().amax(-1).isfinite().all()
        if not is_accelerator(logits.device):
            self.check()

    def check(self) -> None:
        """Stop if the network has given logits that are not usable."""
        check_finite(self._finite)
