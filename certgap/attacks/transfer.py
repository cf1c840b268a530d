"""A transfer attack: full access to a surrogate, and a few queries of the service."""

import torch
from torch import Tensor, nn

from certgap import progress
from certgap.attacks.access import view_for
from certgap.attacks.base import Attack, Proposals, is_restricted
from certgap.attacks.query_search import search_by_queries
from certgap.attacks.service import DRAWS, Service, Terms
from certgap.certification import Job, Smoothing
from certgap.certification.base import Certificates
from certgap.certification.bounds.victim import ExactVictim
from certgap.certification.victim import Victim
from certgap.errors import InputError
from certgap.execution.modes import frozen_copy
from certgap.execution.profiling import profile
from certgap.geometry import Norm

#: The draws with which a smoothed surrogate certifies the clean images, and with which its judge is taken to test.
SURROGATE_DRAWS = 1500


class Transfer(Attack):
    """Attack a surrogate, and then search the ray to that example with the service's labels alone.

    The surrogate's weights and code are part of the run's identity, and its passes are not counted as draws.
    See Papernot et al., 2017, https://arxiv.org/abs/1602.02697.

    Args:
        attack: Gets full access to the surrogate. If it has a `sigma`, the surrogate is smoothed with that.
        surrogate: The attacker's own network, from images in [0, 1] to logits of the same classes.
        queries: The budget for each image.
        draws: Noisy copies behind each answer. A deterministic model ignores it.
    """

    def __init__(self, attack: Attack, surrogate: nn.Module, queries: int = 50, draws: int = DRAWS) -> None:
        if not isinstance(attack, Attack) or is_restricted(attack):
            raise InputError(f"Transfer needs an attack with full access to the surrogate, not {attack!r}")
        if not isinstance(surrogate, nn.Module):
            raise InputError(f"the surrogate must be a torch.nn.Module, not {type(surrogate).__name__}")
        self.attack, self._surrogate, self.access, self.queries, self.draws = attack, surrogate, "label", queries, draws
        Terms.of(self)

    @property
    def surrogate(self) -> nn.Module:
        """No setting: a run records a hash of it, and not its layers as text."""
        return self._surrogate

    def check_norm(self, norm: Norm) -> None:
        self.attack.check_norm(norm)
        if self.attack.sigma and norm.order != 2:
            raise InputError(f"a surrogate that is smoothed has L2 certificates, and the model's are in {norm.name}")

    def propose(self, victim: Service, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:  # type: ignore[override]
        own, radii = self._own_victim(images, labels)
        own.norm = norm = victim.norm
        points, _ = self.attack.propose(view_for(self.attack, "in a Transfer", own), images.clone(), labels, radii)
        own.check()
        offsets = points.detach() - images
        return search_by_queries(victim, images, labels, norm.unit(offsets), norm.measure(offsets), self.queries)

    def _own_victim(self, images: Tensor, labels: Tensor) -> tuple[Victim, Tensor]:
        """The surrogate as a victim, and its own certificates of the labels."""
        network = frozen_copy(self._surrogate, device=images.device)
        if not self.attack.sigma:
            return ExactVictim(_Uncertified(network, images), len(images)), images.new_zeros(len(images))
        seeds = torch.randint(1 << 62, (2,), device="cpu").tolist()
        certifier = Smoothing(SURROGATE_DRAWS, sigma=self.attack.sigma, precision="float32")
        model = certifier.bind(network, Job(images[:16], len(images)))
        with progress.part(0, 0):
            radii = model.verify(images, labels, SURROGATE_DRAWS, seeds[0]).radius.float().to(images)
        return model.victim(len(images), SURROGATE_DRAWS, seeds[1]), radii


class _Uncertified:
    """Any network as an `ExactModel`, all of whose radii are 0."""

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        measured = profile(network, images[:4])
        self.network, self.classes, self.device = network, measured.classes, images.device
        self.chunk, self.ceiling, self.rounding = measured.chunk(images.device), images[0].numel() ** 0.5, 0.0

    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        radius = torch.zeros(len(points), device="cpu")
        return Certificates(classes.cpu(), radius, radius > 0)
