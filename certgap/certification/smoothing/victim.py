"""The smoothed classifier as an attack sees it."""

import math
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from certgap.certification.base import Certificates
from certgap.certification.smoothing import confidence
from certgap.certification.smoothing.noise import NoisyLogits, NoisyNetwork
from certgap.certification.victim import Estimator, Observation, Poll, Victim
from certgap.execution.voting import Voter
from certgap.logits import against_rival, best_other, log_mean_softmax, log_odds, normal_quantile

#: The paper's Gumbel softmax works on this multiple of the logits.
GUMBEL_SCALE = 100.0
#: The softmax temperature at the boundary, over the spread of the margin.
TEMPERATURE = 0.6


class _JudgesTest(Protocol):
    @property
    def alpha(self) -> float: ...

    @property
    def bound(self) -> confidence.Bound: ...


class VotingModel(Protocol):
    """What the victim needs of a smoothed model."""

    classes: int
    device: torch.device
    voter: Voter

    @property
    def settings(self) -> _JudgesTest: ...

    def certificates(self, counts: Tensor, classes: Tensor, draws: int, sigma: float) -> Certificates: ...


class SmoothedVictim(Victim):
    """Samples with the attack's own σ and noise, and knows the judge's draws, α and bound.

    With `independent`, its draws are, as a certificate's are. Otherwise they are made for speed: see `NoisyNetwork`.
    """

    def __init__(
        self, model: VotingModel, images: int, judge_draws: int, seed: int, sigma: float, independent: bool = False
    ) -> None:
        super().__init__(images, model.classes, model.device, sigma)
        self.model, self.judge_draws = model, judge_draws
        self.judge_margin = confidence.least_margin(judge_draws, model.settings.alpha, model.settings.bound)
        self.network = NoisyNetwork(model.voter, sigma, seed, independent, self.note)

    def observe(
        self, points: Tensor, rows: Tensor, draws: int, estimator: Estimator = "softmax"
    ) -> "_SmoothedObservation":
        self.charge(rows, draws)
        logits = NoisyLogits.apply(points, self.network, draws, lambda replayed: self.charge(rows[replayed], 1))
        if self.model.voter.profile.probabilities:
            logits = logits.clamp_min(1e-37).log()
        return _SmoothedObservation(self, points, logits, estimator, self.network.generator)

    def poll(self, points: Tensor, rows: Tensor, draws: int) -> Poll:
        self.charge(rows, draws)
        return _Poll(self, self.network.votes(points, draws))


class _Poll(Poll):
    """Votes shaped (points, draws), and what they say of the judge's verdict."""

    def __init__(self, victim: SmoothedVictim, votes: Tensor) -> None:
        self.victim, self.votes, self.draws = victim, votes, votes.shape[1]
        self.cohen = victim.model.settings.bound == "cohen"

    @cached_property
    def counts(self) -> Tensor:
        counts = self.votes.new_zeros(len(self.votes), self.victim.classes)
        return counts.scatter_add_(1, self.votes, torch.ones_like(self.votes))

    @property
    def shares(self) -> Tensor:
        return self.counts / self.draws

    def surplus(self, classes: Tensor, safety: float = 0.0) -> Tensor:
        own = self.votes == classes[:, None]
        rival = ~own if self.cohen else self.votes == best_other(self.counts.float(), classes).indices[:, None]
        shares = (torch.stack([own, rival]).sum(2) + 0.5) / (self.draws + 1)
        margin = (normal_quantile(shares[0]) - normal_quantile(shares[1])) / 2
        # Standard errors of the difference of the two shares: ours from pairs of opposite noise, the judge's not.
        difference = own.float() - rival.float()
        pairs = difference[:, : self.draws // 2 * 2].unflatten(1, (-1, 2)).mean(2)
        variance = (pairs.var(1) + 1 / self.draws) / pairs.shape[1] if self.draws >= 4 else 1.0
        contested = shares.sum(0)
        error = (variance + contested / self.victim.judge_draws) ** 0.5
        # From shares to σ: the slope of Φ⁻¹ where the two tie. With other classes in the vote, that is below 1/2.
        slope = math.sqrt(math.pi / 2) * (normal_quantile(contested.clamp(0.1, 1) / 2).square() / 2).exp()
        needed = self.victim.judge_margin * slope / math.sqrt(math.pi / 2)
        return margin - needed - safety * error * slope


class _SmoothedObservation(_Poll, Observation):
    def __init__(
        self, victim: SmoothedVictim, points: Tensor, logits: Tensor, estimator: Estimator, generator: torch.Generator
    ) -> None:
        super().__init__(victim, logits.argmax(2))
        self.points, self.logits, self.estimator, self.generator = points, logits, estimator, generator
        self.prediction = self.counts.argmax(1)

    @cached_property
    def scores(self) -> Tensor:
        logits = self.logits.mT.contiguous()  # with the draws last, the softmax vectorises over them
        soft = log_mean_softmax(logits, classes=1, draws=2)
        if self.estimator == "softmax":
            return soft
        uniform = torch.rand(logits.shape, generator=self.generator, device=logits.device).clamp_min(1e-20)
        perturbed = GUMBEL_SCALE * logits - (-uniform.log()).log()
        sharp = (perturbed - perturbed.detach().amax(1, keepdim=True)).clamp_min(-40).softmax(1)
        # Straight through: the value is the true vote share, and the gradient the Gumbel softmax's.
        shares = self.counts / self.draws + (sharp - sharp.detach()).mean(2)
        # That gradient vanishes for a class with no draw near its boundary, as under a unanimous vote.
        alive = (self.counts > 0) & (self.counts < self.draws) & ((sharp * (1 - sharp)).amax(2) > 1e-5)
        return torch.where(alive, shares.clamp_min(0.5 / self.draws).log(), soft)

    @cached_property
    def radius(self) -> Tensor:
        certificates = self.victim.model.certificates(self.counts, self.prediction, self.draws, self.victim.sigma)
        return certificates.radius.float().to(self.logits.device)

    @property
    def confident(self) -> Tensor:
        return self.radius > 0

    def lead(self, classes: Tensor) -> Tensor:
        return self._lead(self.scores, classes)

    def _lead(self, scores: Tensor, classes: Tensor) -> Tensor:
        # Under Cohen's bound a class must beat all the others together.
        return log_odds(scores, classes) if self.cohen else against_rival(scores, classes)

    def nearest_classes(self, labels: Tensor) -> Tensor:
        margins = self.logits.detach() - self._of(labels).detach()[..., None]
        nearness = (margins.mean(1) / _spread(margins)).nan_to_num(0.0).scatter(1, labels[:, None], -math.inf)
        return nearness.argsort(dim=1, descending=True)[:, :-1]

    def toward(self, classes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits.detach()
        if self.cohen:
            margins = against_rival(logits.flatten(0, 1), classes.repeat_interleave(self.draws)).view(-1, self.draws)
        else:
            margins = (self._of(classes) - self._of(labels)).detach()
        # Were the margin linear in the noise, its mean over its spread would be the distance in units of σ. Unlike
        # a vote share this never saturates, needs few draws, and does not depend on the scale of the logits.
        spread = _spread(margins)
        distance = -(margins.mean(1) / spread).clamp(-6, 6)
        # Near the boundary, the draws whose vote is about to change matter most. Far from it, all draws are of use.
        temperature = spread * (TEMPERATURE + distance.abs() / 2)
        scores = log_mean_softmax(self.logits.mT.contiguous() / temperature[:, None, None], classes=1, draws=2)
        return self.gradient(self._lead(scores, classes)), self.victim.sigma * distance

    def _of(self, classes: Tensor) -> Tensor:
        return self.logits.gather(2, classes.view(-1, 1, 1).expand(-1, self.draws, 1))[..., 0]


def _spread(margins: Tensor) -> Tensor:
    """The standard deviation over the draws, kept above the rounding of a margin that does not vary."""
    return margins.std(1, correction=0).clamp_min(1e-6 * margins.abs().amax(1)).clamp_min(1e-18)
