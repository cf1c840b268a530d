"""Randomised smoothing (Cohen et al., 2019, https://arxiv.org/abs/1902.02918).

The smoothed classifier predicts the class that the network gives most often on x + N(0, σ²I). If that class has the
probability pA and no other more than pB, the prediction is constant within the L2 radius σ/2 · (Φ⁻¹(pA) − Φ⁻¹(pB)).
Votes are counted as (images, classes), and Clopper-Pearson bounds stand in for pA and pB.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast, get_args

import torch
from torch import Tensor, nn

from certgap import progress
from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Certifier, Guarantee, Job
from certgap.certification.smoothing import confidence
from certgap.certification.smoothing.sequential import Ints, Outcome, SequentialTest
from certgap.certification.smoothing.victim import SmoothedVictim
from certgap.errors import MAX_DRAWS, InputError, check_choice, check_count, check_positive
from certgap.execution.modes import true_float32
from certgap.execution.noise import derive_seed
from certgap.execution.voting import Precision, Voter
from certgap.geometry import L2


@dataclass(frozen=True)
class Smoothing(Certifier):
    """With probability 1 − alpha over the draws, the smoothed classifier's prediction is constant within the radius.

    Given radii to decide, it stops on each image once they and the prediction are decided, with the same guarantee.

    Args:
        samples: The draws whose votes are counted (n). With radii, and in `predict`, the most that an image gets.
        alpha: The chance that a certificate is wrong.
        bound: `two_class` compares the two largest counts. `cohen` is the bound of published tables.
            `lecuyer` and `li` are earlier and smaller radii, from the two largest counts.
        sigma: The standard deviation of the noise; by default the module's.
        selection_samples: The separate draws on which the class is chosen. With radii there are none.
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
        check_choice("bound", self.bound, get_args(confidence.Bound))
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

    def predict(self, network: nn.Module, images: Tensor, seed: int | None = None) -> Tensor:
        """The smoothed classifier's class for each image, or −1 for an abstention, on the CPU.

        With probability at most alpha, an image gets another class than the smoothed classifier's. It takes as many
        draws as that needs, up to `samples`. Images and the seed are as for `certify`.
        """
        with self._ready(network, images, seed, (0.0,)) as (model, images, seed):
            return cast(SmoothedModel, model).predict(images, seed)


class SmoothedModel(CertifiedModel):
    """A network under Gaussian noise."""

    def __init__(self, settings: Smoothing, sigma: float, network: nn.Module, job: Job) -> None:
        self.settings, self.sigma, self.device = settings, sigma, job.sample.device
        self.ceiling = sigma * confidence.ceiling(settings.samples, settings.alpha, settings.bound)
        self.prediction_test = SequentialTest(settings.samples, settings.alpha)
        self.radius_test: SequentialTest | None = None
        draws = settings.samples
        if job.radii:
            self.radius_test = replace(self.prediction_test, bound=settings.bound, sigma=sigma, radii=job.radii)
            self.ceiling, draws = self.radius_test.ceiling, self.radius_test.usual_draws
            if not self.ceiling:
                raise InputError(
                    f"samples = {settings.samples} is too few for a sequential test at alpha = {settings.alpha}"
                )
        self.voter = Voter(network, job.sample, sigma, job.images * draws, settings.precision, job.seed)
        self.classes, self.execution = self.voter.profile.classes, self.voter.execution
        self.group_size, self._draws = self.voter.group_size(draws), draws

    def adapt(self, job: Job) -> None:
        with true_float32(self.device):
            self.voter.calibrate(job.sample, job.images * self._draws, job.seed)

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self.voter.sampler.threads():
            yield

    def logits_a_look(self, draws: int) -> int:
        return draws * self.classes

    def distrust_screening(self) -> None:
        self.voter.distrust_screening()

    def certify(self, images: Tensor, seed: int) -> Certificates:
        if self.radius_test:
            return self._certify_radii(self.radius_test, images, seed)
        selection, samples = self.settings.selection_samples, self.settings.samples
        with progress.part(0, share := selection / (selection + samples)):
            classes = self.voter.count_votes(images, selection, derive_seed(seed, "select")).argmax(1)
        with progress.part(share, 1):
            found = self.verify(images, classes, samples, derive_seed(seed, "count"))
        return replace(found, draws=torch.full((len(images),), selection + samples))

    def predict(self, images: Tensor, seed: int) -> Tensor:
        """See `Smoothing.predict`."""
        return _predictions(self._run(self.prediction_test, images, seed))

    def _certify_radii(self, test: SequentialTest, images: Tensor, seed: int) -> Certificates:
        found = self._run(test, images, seed)
        top, other = found.votes.T
        columns = test.radius(top, other, found.draws, found.alpha), top == test.cap, found.votes, found.draws
        radius, at_ceiling, votes, draws = map(torch.from_numpy, columns)
        return Certificates(_predictions(found), radius, at_ceiling, votes, draws)

    def _run(self, test: SequentialTest, images: Tensor, seed: int) -> Outcome:
        def count_votes(rows: Ints, draws: int, look: int) -> Ints:
            points = images[torch.from_numpy(rows).to(self.device)]
            return self.voter.count_votes(points, draws, derive_seed(seed, "look", look), short=True).cpu().numpy()

        screen, found = self.voter.screen, test.run(count_votes, len(images))
        # An audit that fails at one look discredits the earlier looks too.
        return found if self.voter.screen is screen else test.run(count_votes, len(images))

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


def _predictions(found: Outcome) -> Tensor:
    return torch.from_numpy(found.leader).where(torch.from_numpy(found.verified), ABSTAIN)
