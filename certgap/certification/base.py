"""What every certifier offers to the pipeline and the judge."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from certgap.certification.reuse import reused
from certgap.certification.victim import Victim
from certgap.errors import MAX_IMAGE_VALUES, InputError, check_positive
from certgap.execution.modes import true_float32
from certgap.geometry import Norm, as_norm

ABSTAIN = -1


@dataclass(frozen=True)
class Certificates:
    """One certificate an image, on the CPU. An abstention has the prediction `ABSTAIN` and radius 0."""

    prediction: Tensor
    radius: Tensor
    at_ceiling: Tensor
    #: The counts for the certified class and for the largest other one, if draws were counted.
    votes: Tensor | None = None
    #: The passes through the network behind each certificate, if draws were counted.
    draws: Tensor | None = None
    #: If the certifier searches for counterexamples: the nearest point that it met for each image, and the class that
    #: it claims there, or `NOTHING`. They count only once the judge has confirmed them.
    counterexamples: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class Guarantee:
    """What a certificate says: the prediction of `subject` is constant within the radius, measured in `norm`."""

    norm: Norm
    #: The chance that a certificate or a verdict is wrong: 0 for a proof, and None if the certifier does not say.
    error: float | None = None
    subject: str = "the network"
    #: Whether the subject's votes are under noise, so that an attack's `draws` and `sigma` mean something.
    noisy: bool = False


@dataclass(frozen=True)
class Job:
    """The whole of an evaluation, from which speed-ups are chosen: some of its images, their number, and its seed."""

    sample: Tensor
    images: int
    seed: int = 0
    #: The only radii that are asked about, rising. A certificate need then be no larger than one of them.
    radii: tuple[float, ...] = ()


class CertifiedModel(ABC):
    """A certifier applied to a private copy of a network."""

    classes: int
    device: torch.device
    #: The largest radius that can be certified.
    ceiling: float
    #: How many images to work on at once.
    group_size: int
    #: The choices that were made for speed, to be recorded.
    execution: dict[str, Any]

    @abstractmethod
    def certify(self, images: Tensor, seed: int) -> Certificates:
        """Predict a class for each image, and certify it."""

    @abstractmethod
    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        """Certify the given classes in one test of `draws` draws, and abstain where that fails."""

    def confirm(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        """The judge's test that the subject predicts these classes. It abstains where not, and may leave radii at 0."""
        return self.verify(points, classes, draws, seed)

    @abstractmethod
    def victim(self, images: int, judge_draws: int, seed: int, sigma: float | None = None) -> Victim:
        """The view of an attack on so many images, with its own estimate of σ if it has one."""

    def adapt(self, job: Job) -> None:  # noqa: B027
        """Get ready for a later job with the same settings. By default nothing rests on the first job's images."""

    def distrust_screening(self) -> None:  # noqa: B027
        """Vote without screening from now on, since an audit has failed in this run. By default there is none."""

    def logits_a_look(self, draws: int) -> int:
        """The logits that an attack holds when it observes one point with so many draws."""
        return self.classes

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold this around any work, for true float32 and for speed."""
        with true_float32(self.device):
            yield


class Certifier(ABC):
    """The settings of a certification method. Subclasses are frozen dataclasses, whose fields are recorded."""

    norm: Norm | float
    #: If its certificates come with counterexamples, the name under which they are recorded, beside the attacks.
    finder: ClassVar[str | None] = None

    @property
    def guarantee(self) -> Guarantee:
        """What its certificates say. The run records it."""
        return Guarantee(as_norm(self.norm))

    @abstractmethod
    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        """Check and copy the network, and get ready to certify images like the job's."""

    def check_judge(self, draws: int) -> None:  # noqa: B027
        """Refuse a number of draws with which the judge could confirm nothing."""

    def certify(
        self, network: nn.Module, images: Tensor, seed: int | None = None, radii: Sequence[float] = ()
    ) -> Certificates:
        """Certify a batch of images in [0, 1], which are on the network's device.

        With `radii`, it decides those and does no more work, so a radius is proved but need not be the largest.
        The noise is fresh unless a seed is given. The guarantee does not cover an image that was fitted to its noise.
        """
        if isinstance(radii, str) or np.ndim(radii) != 1:
            raise InputError(f"radii must be a list of numbers, such as [0.25, 0.5], not {radii!r}")
        for radius in (listed := radii.tolist() if hasattr(radii, "tolist") else radii):
            check_positive("each of radii", radius, or_zero=True)
        asked = tuple(sorted(set(map(float, listed))))
        with self._ready(network, images, seed, asked) as (model, images, seed):
            self.check_radii(model, asked)
            return model.certify(images, seed)

    def check_radii(self, model: CertifiedModel, radii: tuple[float, ...]) -> None:
        """Refuse rising radii that no image could reach."""
        if radii and radii[-1] > model.ceiling:
            raise InputError(
                f"radii has {radii[-1]}, above {model.ceiling:.6g}, the largest {self.guarantee.norm.name} radius that "
                f"can be certified here: ask for less{', or give the certifier more draws' * self.guarantee.noisy}"
            )

    @contextmanager
    def _ready(
        self, network: nn.Module, images: Tensor, seed: int | None, radii: tuple[float, ...]
    ) -> Iterator[tuple[CertifiedModel, Tensor, int]]:
        """A running model for one call, with the call's images and seed.

        A seeded call makes its own set-up, so that nothing in its result depends on earlier calls.
        """
        check_images(images)
        images, fresh = images.detach().float(), secrets.randbits(64) if seed is None else seed
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            job = Job(images[:: max(len(images) // 16, 1)][:16].clone(), len(images), fresh, radii)
            bind, adapt = partial(self.bind, network, job), methodcaller("adapt", job)
            lent = reused(network, images, (self, radii), bind, adapt) if seed is None else nullcontext(bind())
            with lent as model, model.running():
                yield model, images, fresh


def check_images(images: Tensor) -> None:
    """Refuse a batch that is not floating-point images in [0, 1]: every radius would be wrong."""
    if not isinstance(images, Tensor) or images.ndim < 2 or not images.numel():
        raise InputError("expected a batch of images as a tensor, and a label for each")
    if not images.is_floating_point():
        raise InputError(f"images are {images.dtype}; convert them to floats in [0, 1], as ToTensor does")
    if images[0].numel() > MAX_IMAGE_VALUES:
        raise InputError(f"an image has {images[0].numel():,} values, past the limit of {MAX_IMAGE_VALUES:,}")
    low, high = (float(value) for value in images.detach().aminmax())
    if not -1e-6 <= low <= high <= 1 + 1e-6:  # resizing in float32 can round just past the ends
        raise InputError(
            f"images must lie in [0, 1], but these span [{low:.3g}, {high:.3g}]; "
            "move normalisation out of the data and into the network, as its first layer (certgap.networks.Normalize)"
        )
