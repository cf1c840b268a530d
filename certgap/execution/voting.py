"""A network's votes under noise, by the fastest means that its precision allows on its device."""

from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.errors import InputError
from certgap.execution.cuda.compiler import compiled, worth_compiling
from certgap.execution.half import Unfit, in_half
from certgap.execution.hardware import has_bf16, has_fp16, is_accelerator
from certgap.execution.inference import FastNetwork, speed_up
from certgap.execution.layers import Forward
from certgap.execution.modes import frozen_copy
from certgap.execution.noise import derive_seed
from certgap.execution.profiling import profile
from certgap.execution.sampling import Sampler, input_gradient
from certgap.execution.screening import Screen, ScreeningFailed

Precision = Literal["auto", "float32", "screened", "bf16"]
#: The multiply-adds of certifying one group: a few seconds, which is what a killed run loses.
GROUP_WORK, GPU_GROUP_WORK = 1.2e11, 1.2e14
#: The shares of close calls beyond which screening saves too little. On a CPU, bf16 saves about 45% of the time of
#: most networks, and 20% to 30% of a light one's. Tensor cores save 60% and more.
MOST_CLOSE, MOST_CLOSE_IF_LIGHT, MOST_CLOSE_ON_GPU = 0.3, 0.15, 0.5
#: On a GPU, a job of fewer multiply-adds ends in float32 before screening would be set up.
GPU_LEAST_WORK = 2e12
#: Attacks recheck nothing, so they take the half-precision network only up to this share of close calls.
MOST_CLOSE_FOR_ATTACKS = 0.15
#: The blocks that a short count aims for: one for each thread of a usual workstation.
SHORT_BLOCKS = 16
#: The key of `execution` that is set once an audit has failed, and so reaches the manifest's `environments`.
FAILED_AUDIT = "failed_audit"


class Voter:
    """Works on its own copy of the network. Every choice is made by rule, from the whole job, so that runs repeat.

    Args:
        network: Maps images to logits.
        sample: Some of the job's images.
        sigma: The standard deviation of the noise.
        draws: The draws of the whole job.
        precision: See `Smoothing`.
        seed: Seeds the noise on which speed-ups are checked.
    """

    def __init__(
        self, network: nn.Module, sample: Tensor, sigma: float, draws: int, precision: Precision, seed: int
    ) -> None:
        self.sigma, self.device = sigma, sample.device
        generator = torch.Generator(self.device).manual_seed(derive_seed(seed, "probe"))
        example = sample[torch.arange(4, device=self.device) % len(sample)]
        self._example = example = example + torch.empty_like(example).normal_(std=sigma, generator=generator)

        network = frozen_copy(network)
        self.profile = profile(network, example)
        half = self._worth_screening(draws) if precision == "auto" else precision != "float32"
        fast = speed_up(network, example)
        self.sampler = Sampler(fast, self.profile.classes, self.profile.chunk(self.device), self.device)
        self.gradient_sampler = self.sampler
        if is_accelerator(self.device):
            chunk = self.profile.gradient_chunk(self.device)
            self.gradient_sampler = Sampler(fast, self.profile.classes, chunk, self.device)
        #: The choices that were made for speed, to be recorded.
        self.execution: dict[str, Any] = {"precision": "float32", "rewrite": fast.method, "chunk": self.sampler.chunk}
        if fast.passed_over:
            self.execution["passed_over"] = list(fast.passed_over)

        rough, rough_type = self._in_half(network, fast, precision) if half else (None, "")
        if rough and self.device.type == "cuda" and worth_compiling(self.profile, draws):
            rough = compiled(rough, example[:1].repeat_interleave(self.sampler.chunk, 0), self.execution)

        # On a CPU, noise comes in blocks of several chunks, which gives screening's close calls a batch of their own.
        wanted = max((1 << 20) // example[0].numel(), 16)
        self.block = self.sampler.chunk * min(max(wanted // self.sampler.chunk, 1), 16)
        self.vote = self.sampler.vote_by(fast.forward)
        self.screen: Screen | None = None
        if rough and precision == "bf16":
            self.vote, self.execution["precision"] = self.sampler.vote_by(rough, half=True), "bf16"
        self._rough, self._always = None if precision == "bf16" else rough, precision == "screened"
        self.calibrate(sample, draws, seed)
        if self.screen:
            self.execution |= {"precision": "screened", "screening_threshold": self.screen.threshold}
            self.execution["screening_type"] = rough_type
        else:
            self._rough = None

    def calibrate(self, sample: Tensor, draws: int, seed: int) -> None:
        """Set screening up for a job. Half precision may err far more on one job's images than on another's."""
        self.screen = None
        if self._rough and (self._always or self._worth_screening(draws)):
            trials, most_close = min(max(draws // 200, 256), 4096), 1.0 if self._always else self._paying()
            with self.sampler.threads():
                self.screen = Screen.calibrate(
                    self.sampler, self._rough, sample, self.sigma, trials, derive_seed(seed, "screen"), most_close
                )

    def _worth_screening(self, draws: int) -> bool:
        """Half precision must be native, and the job far longer than the calibration."""
        if is_accelerator(self.device):
            return has_fp16(self.device) and draws >= 4096 and draws * self._work() >= GPU_LEAST_WORK
        # A cheaper network costs less than its noise.
        return has_bf16(self.device) and self.profile.multiply_adds >= 1 << 20 and draws >= 4096

    def _work(self) -> int:
        """What a draw costs a GPU, in multiply-adds. A thin network's cost lies in its passes over memory."""
        return max(self.profile.multiply_adds, 256 * self.profile.activation_bytes)

    def _paying(self) -> float:
        """The largest share of close calls at which screening saves time."""
        if is_accelerator(self.device):
            return MOST_CLOSE_ON_GPU
        return MOST_CLOSE_IF_LIGHT if self.profile.light else MOST_CLOSE

    def _in_half(self, network: nn.Module, fast: FastNetwork, precision: Precision) -> tuple[Forward | None, str]:
        """fp16 has three more bits than bf16, and so an eighth of the close calls, but it may overflow."""
        names = ["float16"] * (precision != "bf16" and has_fp16(self.device))
        for name in names + ["bfloat16"] * (precision != "auto" or has_bf16(self.device)):
            try:
                return in_half(network, self._example, getattr(torch, name), fast), name
            except Unfit as cause:
                self.execution.setdefault("passed_over", []).append(f"{name}: {cause}")
        if precision != "auto":
            last = self.execution["passed_over"][-1]
            raise InputError(f"the network cannot run in bf16 ({last}); use precision float32")
        return None, ""

    def group_size(self, draws: int) -> int:
        """The images to work on at once, at so many draws each. An attack's step must fill a GPU."""
        if self.device.type != "cuda":
            return int(min(max(GROUP_WORK // (self.profile.multiply_adds * max(draws, 10_000)), 1), 32))
        return int(max(min(GPU_GROUP_WORK // (self._work() * max(draws, 10_000)), 1024), 1))

    def count_votes(self, points: Tensor, draws: int, seed: int, short: bool = False) -> Tensor:
        """Each point's votes for each class, from `draws` independent float32 normals.

        A `short` count, such as one look of a sequential test, comes in smaller blocks if threads would else lack work.
        """
        chunk = self.sampler.chunk
        block = min(self.block, chunk * max(len(points) * draws // (SHORT_BLOCKS * chunk), 1)) if short else self.block
        noisy = self.sampler.draws(points, self.sigma, draws, seed, block)
        if self.screen:
            try:
                return self.screen.count_votes(noisy)
            except ScreeningFailed:
                self.distrust_screening()
        return self.sampler.count_votes(noisy, self.vote)

    def distrust_screening(self) -> None:
        """Vote in float32 from now on, and record why."""
        self.screen, self._rough, self.execution[FAILED_AUDIT] = None, None, True

    @cached_property
    def for_attacks(self) -> Forward | None:
        """The half-precision network, if a GPU screens with it to a gain, and it gives about float32's gradients."""
        if not (self.screen and is_accelerator(self.device) and self.screen.close_share <= MOST_CLOSE_FOR_ATTACKS):
            return None
        weights = torch.eye(2, self.profile.classes, device=self.device).diff(dim=0).expand(len(self._example), -1)
        try:
            rough, exact = (
                input_gradient(forward, self._example, weights).flatten()
                for forward in (self.screen.rough, self.sampler.network.forward)
            )
        except RuntimeError:  # an operator may have no gradient in half precision
            return None
        return self.screen.rough if F.cosine_similarity(rough, exact, 0, eps=0) > 0.98 else None
