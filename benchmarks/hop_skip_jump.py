"""foolbox's and ART's HopSkipJump (Chen et al., 2020, https://arxiv.org/abs/1904.02144) against a smoothed network.

Both need answers that repeat, so they get the majority vote on fixed noise, which never abstains. Their closest
adversarial query then gets the line search of the attacks with full access, whose draws are not counted as queries.
"""

import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.attacks import Attack, Proposals, search_ray
from certgap.certification.victim import Victim
from certgap.execution.inference import speed_up
from certgap.execution.modes import frozen_copy
from certgap.geometry import norms, unit


class Spent(Exception):
    """The budget is used up."""


class FixedNoise(nn.Module):
    """Gives one-hot votes, and keeps the closest adversarial query."""

    def __init__(self, network: nn.Module, image: Tensor, label: int, noise: Tensor, queries: int) -> None:
        super().__init__()
        self.logits = speed_up(frozen_copy(network), image + noise[:4]).forward
        self.image, self.label, self.noise, self.left = image, label, noise, queries
        self.closest, self.distance = image, math.inf

    @torch.no_grad()
    def forward(self, points: Tensor) -> Tensor:
        return torch.stack([self.answer(point) for point in points.clamp(0, 1)])

    def answer(self, point: Tensor) -> Tensor:
        if not self.left:
            raise Spent
        self.left -= 1
        logits = self.logits(point + self.noise)
        vote = logits.argmax(1).bincount().argmax()
        if vote != self.label and (distance := float((point - self.image).norm())) < self.distance:
            self.closest, self.distance = point.clone(), distance
        return F.one_hot(vote, logits.shape[1]).float()

    def start(self) -> Tensor:
        """Uniform noise, as both libraries take. Where that has the label they would fail, and so get coarse blocks."""
        while True:
            point = torch.rand_like(self.image)
            for candidate in (point, F.interpolate(point[None, :, :6, :6].round(), point.shape[1:])[0]):
                if self.answer(candidate).argmax() != self.label:
                    return candidate[None]


def by_foolbox(oracle: FixedNoise, classes: int) -> None:
    import foolbox

    model = foolbox.PyTorchModel(oracle.eval(), bounds=(0, 1), device="cpu")
    attack = foolbox.attacks.HopSkipJumpAttack(steps=oracle.left)
    attack.run(model, oracle.image[None], torch.tensor([oracle.label]), starting_points=oracle.start())


def by_art(oracle: FixedNoise, classes: int) -> None:
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import BlackBoxClassifier

    def predict(points: np.ndarray) -> np.ndarray:
        return oracle(torch.from_numpy(points).float()).numpy()

    model = BlackBoxClassifier(predict, tuple(oracle.image.shape), classes, clip_values=(0, 1))
    attack = HopSkipJump(model, max_iter=oracle.left, verbose=False)
    attack.generate(oracle.image[None].numpy(), x_adv_init=oracle.start().numpy())


PEERS = {"foolbox": by_foolbox, "art": by_art}


class HopSkipJump(Attack):
    """One of `PEERS`, at its defaults, on the CPU."""

    def __init__(self, network: nn.Module, library: str, queries: int, draws: int) -> None:
        self._network, self.library, self.queries, self.draws = network, library, queries, draws

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        points = []
        for image, label in zip(images, labels.tolist(), strict=True):
            noise = victim.sigma * torch.randn(self.draws, *image.shape)
            oracle = FixedNoise(self._network, image, label, noise, self.queries)
            with suppress(Spent):
                PEERS[self.library](oracle, victim.classes)
            points.append(oracle.closest)
        offsets = torch.stack(points) - images
        return search_ray(victim, images, labels, unit(offsets), norms(offsets), norms(offsets).nonzero()[:, 0])
