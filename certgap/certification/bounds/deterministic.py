"""What all deterministic certifiers share: a copy of the network in float64, its graph, and the judge's one pass."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from certgap import progress
from certgap.certification.base import ABSTAIN, Certificates, CertifiedModel, Job
from certgap.certification.bounds.tracing import check, trace
from certgap.certification.bounds.victim import ExactVictim
from certgap.certification.victim import Victim
from certgap.execution.hardware import has_float64
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import check_finite, logits_of, profile
from certgap.geometry import Norm
from certgap.logits import against_rival
from certgap.networks.lipschitz_layers import freeze


class DeterministicModel(CertifiedModel):
    """A subclass gives `radii` and `group_size`. `relus` is as for `trace`."""

    def __init__(self, network: nn.Module, job: Job, norm: Norm, relus: bool) -> None:
        self.network, self.norm, self.device = frozen_copy(network), norm, job.sample.device
        #: Where proofs are worked out. Attacks run on `device` in any case.
        self.prover = self.device if has_float64(self.device) else torch.device("cpu")
        self.exact = frozen_copy(network, torch.float64, self.prover)
        with true_float32(self.device):
            freeze(self.network, self.exact)
        sample = job.sample[:4].to(self.prover).double()
        measured, self.graph = profile(self.network, job.sample[:4]), trace(self.exact, sample[:1], relus)
        check(self.graph, self.exact, sample)
        self.classes, self.rounding = measured.classes, self._rounding(job.sample[:4])
        self.ceiling = norm.diameter(job.sample[0].numel())  # the whole box
        self.asked = torch.tensor(job.radii, dtype=torch.float64, device=self.prover)
        self.chunk, self.activation_bytes = measured.chunk(self.prover), measured.activation_bytes
        self.execution = {"precision": "float64"}

    @abstractmethod
    def radii(self, points: Tensor, classes: Tensor, logits: Tensor, decide: bool) -> Tensor:
        """Radii within which the classes are proved to lead, or 0. With `decide`, only the asked ones matter."""

    @torch.no_grad()
    def _rounding(self, sample: Tensor) -> float:
        """Well above float32's error in a margin, which stays where the logits vanish: they sum larger terms."""
        images = torch.cat([sample.cpu(), torch.rand(8, *sample.shape[1:], generator=torch.Generator().manual_seed(0))])
        with true_float32(self.device):
            rough = self.network(images.to(self.device, copy=True)).to(self.prover).double()
        return 16 * float((rough - self.exact(images.to(self.prover).double())).nan_to_num(0).abs().max())

    @torch.no_grad()
    def certify(self, images: Tensor, seed: int) -> Certificates:
        found, decide, done = [], bool(len(self.asked)), 0
        for points, logits in self._passes(images):
            with progress.part(done / len(images), (done := done + len(points)) / len(images)):
                radius = self.radii(points, classes := logits.argmax(1), logits, decide)
            found.append((classes.where((against_rival(logits, classes) if decide else radius) > 0, ABSTAIN), radius))
        prediction, radius = (torch.cat(column).cpu() for column in zip(*found, strict=True))
        return Certificates(prediction, radius, radius >= self.ceiling)

    @torch.no_grad()
    def confirm(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        """One pass in float64, in which the class must beat every other."""
        logits = torch.cat([logits for _, logits in self._passes(points)])
        leads = against_rival(logits, classes.to(self.prover)).cpu() > 0
        return Certificates(classes.cpu().where(leads, ABSTAIN), 0 * leads.double(), torch.zeros_like(leads))

    @torch.no_grad()
    def verify(self, points: Tensor, classes: Tensor, draws: int, seed: int) -> Certificates:
        parts = zip(self._passes(points), classes.to(self.prover).split(self.chunk), strict=True)
        with progress.part(0, 0):  # this is a part of an attack's step
            radius = torch.cat([self.radii(x, y, logits, decide=False) for (x, logits), y in parts]).cpu()
        return Certificates(torch.where(radius > 0, classes.cpu(), ABSTAIN), radius, radius >= self.ceiling)

    def _passes(self, images: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each chunk of the images in float64, with its logits."""
        for points in images.to(self.prover).double().split(self.chunk):
            logits = logits_of(self.exact, points)
            check_finite(logits.isfinite().all())
            yield points, logits

    def victim(self, images: int, judge_draws: int, seed: int, sigma: float | None = None) -> Victim:
        return ExactVictim(self, images)
