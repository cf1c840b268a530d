"""Randomised smoothing (Cohen et al., 2019, https://arxiv.org/abs/1902.02918).

The smoothed classifier predicts the class that the network gives most often on x + N(0, σ²I). If that class has the
probability pA and no other more than pB, the prediction is constant within the L2 radius σ/2 · (Φ⁻¹(pA) − Φ⁻¹(pB)).
Votes are counted as (images, classes), and Clopper-Pearson bounds stand in for pA and pB.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Certifier, Guarantee, Job
from certgap.certification.smoothing import confidence
from certgap.certification.smoothing.victim import SmoothedVictim
from certgap.errors import MAX_DRAWS, InputError, check_choice, check_count, check_positive
from certgap.execution.modes import true_float32
from certgap.execution.noise import derive_seed
from certgap.execution.voting import Precision, Voter
from certgap.geometry import L2


@dataclass(frozen=True)
class Smoothing(Certifier):
    """With probability 1 − alpha over the draws, the smoothed classifier's prediction is constant within the radius.

    Args:
        samples: The draws whose votes are counted (n).
        alpha: The chance that a certificate is wrong.
        bound: `two_class` compares the two largest counts. `cohen` is the bound of published tables.
        sigma: The standard deviation of the noise; by default the module's.
        selection_samples: The separate draws on which the class is chosen.
        precision: `float32`; `screened`, which votes in half precision and rechecks close calls in float32;
            `auto`, the faster of those two; or `bf16`, which certifies a slightly different model.
    """

    samples: int = 10_000
    alpha: float = 0.005
    bound: confidence.Bound = "two_class"
    sigma: float | None = None
    selection_samples: int = 100
    precision: Precision = "auto"

    norm = 2.0

    def __post_init__(self) -> None:
        if not 0 < self.alpha < 1:
            raise InputError(f"alpha must lie strictly between 0 and 1, not {self.alpha}")
        check_choice("bound", self.bound, ("two_class", "cohen"))
        check_choice("precision", self.precision, ("auto", "float32", "screened", "bf16"))
        check_count("selection_samples", self.selection_samples, MAX_DRAWS)
        if self.sigma is not None:
            check_positive("sigma", self.sigma)
        self._check_draws("samples", self.samples)

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(L2(), self.alpha, "the smoothed classifier", noisy=True)

    def check_judge(self, draws: int) -> None:
        self._check_draws("judge_samples", draws)

    def _check_draws(self, name: str, draws: int) -> None:
        check_count(name, draws, MAX_DRAWS)
        if confidence.ceiling(draws, self.alpha, self.bound) <= 0:
            raise InputError(f"{name} = {draws} is too few to certify anything at alpha = {self.alpha}")

    def bind(self, network: nn.Module, job: Job) -> "SmoothedModel":
        if self.sigma is None:
            raise InputError("smoothing needs a sigma: use Smoothing(sigma=...), or a module that has one")
        with true_float32(job.sample.device):
            return SmoothedModel(self, self.sigma, network, job)


class SmoothedModel(CertifiedModel):
    """A network under Gaussian noise."""

    def __init__(self, settings: Smoothing, sigma: float, network: nn.Module, job: Job) -> None:
        self.settings, self.sigma, self.device = settings, sigma, job.sample.device
        self.ceiling = sigma * confidence.ceiling(settings.samples, settings.alpha, settings.bound)
        self.voter = Voter(network, job.sample, sigma, job.images * settings.samples, settings.precision, job.seed)
        self.classes, self.execution = self.voter.profile.classes, self.voter.execution
        self.group_size = self.voter.group_size(settings.samples)

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self.voter.sampler.threads():
            yield

    def logits_a_look(self, draws: int) -> int:
        return draws * self.classes

    def distrust_screening(self) -> None:
        self.voter.distrust_screening()

    def certify(self, images: Tensor, seed: int) -> Certificates:
        classes = self.voter.count_votes(images, self.settings.selection_samples, derive_seed(seed, "select")).argmax(1)
        found = self.verify(images, classes, self.settings.samples, derive_seed(seed, "count"))
        return replace(found, draws=torch.full((len(images),), self.settings.selection_samples + self.settings.samples))

    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        return self.certificates(self.voter.count_votes(points, draws, seed), classes, draws, self.sigma)

    def certificates(self, counts: Tensor, classes: Tensor, draws: int, sigma: float) -> Certificates:
        """The certificates of `classes`, from all classes' counts."""
        counts, classes = counts.cpu(), classes.cpu()
        top, other = counts.gather(1, classes[:, None])[:, 0], counts.scatter(1, classes[:, None], 0).amax(1)
        signed = confidence.signed_radius(top.numpy(), other.numpy(), draws, self.settings.alpha, self.settings.bound)
        radius = sigma * torch.from_numpy(signed).clamp_min(0)
        return Certificates(
            torch.where(radius > 0, classes, ABSTAIN), radius, top == draws, torch.stack([top, other], 1)
        )

    def victim(self, images: int, judge_draws: int, seed: int, sigma: float | None = None) -> SmoothedVictim:
        return SmoothedVictim(self, images, judge_draws, seed, sigma or self.sigma)
