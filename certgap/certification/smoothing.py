"""Randomised smoothing (Cohen et al., 2019)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from certgap.certification import statistics
from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Certifier, Job, derive_seed
from certgap.certification.screening import Screen, ScreeningFailed
from certgap.certification.smoothed_victim import SmoothedVictim
from certgap.certification.victim import Victim
from certgap.errors import MAX_DRAWS, InputError, check_choice, check_count, check_positive
from certgap.execution.bf16 import in_bf16
from certgap.execution.hardware import has_bf16
from certgap.execution.inference import speed_up
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import profile
from certgap.execution.sampling import Sampler, Voter

Precision = Literal["auto", "float32", "screened", "bf16"]
#: The multiply-adds of certifying one group on a CPU: a few seconds, which is what a killed run loses.
GROUP_WORK = 1.2e11
#: The shares of close calls beyond which screening saves too little. bf16 saves about 45% of the time of most
#: networks, and 20% to 30% of a light one's.
MOST_CLOSE, MOST_CLOSE_IF_LIGHT = 0.3, 0.15


@dataclass(frozen=True)
class Smoothing(Certifier):
    """With probability 1 − alpha over the draws, the smoothed classifier's prediction is constant within the radius.

    Args:
        samples: The draws whose votes are counted (n).
        alpha: The chance that a certificate is wrong.
        bound: `two_class` compares the two largest counts. `cohen` is the bound of published tables.
        sigma: The standard deviation of the noise; by default the module's.
        selection_samples: The separate draws on which the class is chosen.
        precision: `float32`; `screened`, which votes in bf16 and rechecks close calls in float32; `auto`, the
            faster of those two; or `bf16`, which certifies a slightly different model.
    """

    samples: int = 10_000
    alpha: float = 0.005
    bound: statistics.Bound = "two_class"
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

    def check_judge(self, draws: int) -> None:
        self._check_draws("judge_samples", draws)

    def _check_draws(self, name: str, draws: int) -> None:
        check_count(name, draws, MAX_DRAWS)
        if statistics.ceiling(draws, self.alpha, self.bound) <= 0:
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
        self.ceiling = sigma * statistics.ceiling(settings.samples, settings.alpha, settings.bound)
        generator = torch.Generator(self.device).manual_seed(derive_seed(job.seed, "probe"))
        example = job.sample[torch.arange(4) % len(job.sample)]
        example = example + torch.empty_like(example).normal_(std=sigma, generator=generator)

        network = frozen_copy(network)
        self.profile = profile(network, example)
        self.classes = self.profile.classes
        screen = self._worth_screening(job) if settings.precision == "auto" else settings.precision != "float32"
        rough = in_bf16(network, example) if screen else None
        if rough is None and settings.precision in ("screened", "bf16"):
            raise InputError("the network cannot run in bf16; use precision float32")
        self.sampler = Sampler(speed_up(network, example), self.classes, self.profile.chunk(self.device), self.device)
        self.execution = {"precision": "float32", "rewrite": self.sampler.network.method, "chunk": self.sampler.chunk}

        self._exact = self.sampler.voter(self.sampler.network.forward)
        self.voter: Voter = self._exact
        # Noise comes in blocks of several chunks, which gives screening's close calls a batch of their own.
        wanted = max((1 << 20) // example[0].numel(), 16)
        self.block = self.sampler.chunk * min(max(wanted // self.sampler.chunk, 1), 16)
        if rough and settings.precision == "bf16":
            self.voter, self.execution["precision"] = self.sampler.voter(rough, bf16=True), "bf16"
        elif rough:
            draws = min(max(job.images * settings.samples // 200, 256), 4096)
            paying = MOST_CLOSE_IF_LIGHT if self.profile.light else MOST_CLOSE
            seed, most_close = derive_seed(job.seed, "screen"), 1.0 if settings.precision == "screened" else paying
            with self.sampler.threads():
                found = Screen.calibrate(self.sampler, rough, job.sample, sigma, draws, seed, most_close)
            if found:
                self.voter = found
                self.execution |= {"precision": "screened", "screening_threshold": found.threshold}

        work = GROUP_WORK * (1 if self.device.type == "cpu" else 100)
        self.group_size = int(min(max(work // (self.profile.multiply_adds * max(settings.samples, 10_000)), 1), 32))

    def _worth_screening(self, job: Job) -> bool:
        """bf16 must be native, the network costlier than its noise, and the job far longer than the calibration.

        A GPU is left out, since picking the close calls would make it wait for the host at every block.
        """
        draws, native = job.images * self.settings.samples, self.device.type == "cpu" and has_bf16(self.device)
        return native and self.profile.multiply_adds >= 1 << 20 and draws >= 4096

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self.sampler.threads():
            yield

    def count_votes(self, points: Tensor, draws: int, seed: int) -> Tensor:
        """Each point's votes for each class."""
        try:
            return self.sampler.count_votes(points, self.sigma, draws, seed, self.voter, self.block)
        except ScreeningFailed:
            return self.sampler.count_votes(points, self.sigma, draws, seed, self._exact, self.block)

    def certify(self, images: Tensor, seed: int) -> Certificates:
        classes = self.count_votes(images, self.settings.selection_samples, derive_seed(seed, "select")).argmax(1)
        return self.verify(images, classes, self.settings.samples, derive_seed(seed, "count"))

    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        return self.certificates(self.count_votes(points, draws, seed), classes, draws, self.sigma)

    def certificates(self, counts: Tensor, classes: Tensor, draws: int, sigma: float) -> Certificates:
        """The certificates of `classes`, from all classes' counts."""
        counts, classes = counts.cpu(), classes.cpu()
        top, other = counts.gather(1, classes[:, None])[:, 0], counts.scatter(1, classes[:, None], 0).amax(1)
        signed = statistics.signed_radius(top.numpy(), other.numpy(), draws, self.settings.alpha, self.settings.bound)
        radius = sigma * torch.from_numpy(signed).clamp_min(0)
        return Certificates(
            torch.where(radius > 0, classes, ABSTAIN), radius, top == draws, torch.stack([top, other], 1)
        )

    def victim(self, images: int, judge_draws: int, seed: int, sigma: float | None = None) -> Victim:
        return SmoothedVictim(self, images, judge_draws, seed, sigma or self.sigma)
