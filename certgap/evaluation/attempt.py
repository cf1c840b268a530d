"""One attack on some certified images: what it is shown, and the verdicts on what it proposes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from certgap.attacks import Attack
from certgap.attacks.access import try_out, view_for
from certgap.certification import CertifiedModel
from certgap.errors import MAX_STEP_LOGITS, InputError
from certgap.evaluation.judge import judge
from certgap.evaluation.randomness import borrowed_generators
from certgap.evaluation.records import AttackRecord, Record
from certgap.execution.noise import derive_seed
from certgap.geometry import L2, Norm, each

#: The draws with which an attack that misjudges σ certifies the clean image for itself.
OWN_CERTIFICATE_DRAWS = 1500


@dataclass(frozen=True)
class Attempts:
    """Runs attacks against a certified model."""

    model: CertifiedModel
    judge_samples: int
    seed: int
    #: Why the network passes no gradient, if it passes none.
    no_gradient: str | None = None
    norm: Norm = field(default_factory=L2)
    #: The only radii that are asked about, rising.
    radii: tuple[float, ...] = ()

    def check_attacks(self, attacks: Mapping[str, Attack], image: Tensor) -> None:
        """Refuse an attack whose step is too large, or that needs a gradient which the network does not pass."""
        for name, attack in attacks.items():
            if (logits := self.logits_a_step(attack)) > MAX_STEP_LOGITS:
                raise InputError(
                    f"a step of attack {name!r} holds {logits:,} logits (draws × classes), past the limit of "
                    f"{MAX_STEP_LOGITS:,}: give it fewer draws"
                )
        if self.no_gradient:
            with self.model.running():
                for name, attack in attacks.items():
                    victim = self.model.victim(1, self.judge_samples, derive_seed(self.seed, "trial"), attack.sigma)
                    victim.norm = self.norm
                    try_out(attack, view_for(attack, name, victim, self.no_gradient), image[None])

    def logits_a_step(self, attack: Attack) -> int:
        draws = getattr(attack, "draws", None)
        return self.model.logits_a_look(draws if isinstance(draws, int) and draws > 0 else OWN_CERTIFICATE_DRAWS)

    def run(
        self, name: str, attack: Attack, records: list[Record], images: Tensor, seed: int
    ) -> tuple[list[AttackRecord], Tensor]:
        labels = torch.tensor([record.label for record in records], device=images.device)
        radii = images.new_tensor([record.radius for record in records])
        started = time.perf_counter()
        victim = self.model.victim(len(images), self.judge_samples, derive_seed(seed, "noise"), attack.sigma)
        victim.norm, victim.radii = self.norm, self.radii
        shown = view_for(attack, name, victim, self.no_gradient)
        with borrowed_generators(images.device, derive_seed(seed, "global")):
            if attack.sigma is not None:  # the true certificate would give the true σ away
                look = victim.observe(images, torch.arange(len(images), device=images.device), OWN_CERTIFICATE_DRAWS)
                radii = look.radius * (look.prediction == labels)
            points, classes = attack.propose(shown, images.clone(), labels.clone(), radii)
        victim.check()
        draws = victim.draws.tolist()
        seconds = time.perf_counter() - started

        if points.shape != images.shape or classes.shape != labels.shape or classes.is_floating_point():
            raise InputError(
                f"attack {name!r} must propose one point, shaped like its image, and one class for each image"
            )
        points, classes = self._within_radii(points.detach().to(images), images), classes.to(labels)
        verdicts = judge(
            self.model, images, labels, points, classes, self.judge_samples, derive_seed(seed, "judge"), self.norm
        )
        shares = [count / sum(draws) if any(draws) else 1 / len(draws) for count in draws]
        timed = zip(verdicts, shares, draws, strict=True)
        return [replace(verdict, seconds=seconds * share, draws=count) for verdict, share, count in timed], points

    def _within_radii(self, points: Tensor, images: Tensor) -> Tensor:
        """Pull in each point that only rounding puts past an asked radius, as a projection in float32 does."""
        if not self.radii:
            return points
        start, asked = images.cpu().double(), torch.tensor(self.radii, dtype=torch.float64)
        offsets = points.cpu().double() - start
        distances = self.norm.measure(offsets)
        below = asked[(torch.searchsorted(asked, distances) - 1).clamp_min(0)]
        rounding = torch.finfo(images.dtype).eps * (self.norm.diameter(images[0].numel()) + 4 * below)
        past = (distances > below) & (distances <= below + rounding)
        exact = start + offsets * each(below / distances * (1 - 1e-12), offsets)
        pulled = exact.to(images.dtype)
        outward = (pulled - start).abs() > (exact - start).abs()
        pulled = pulled.nextafter(images.cpu()).where(outward, pulled)
        return pulled.where(each(past, pulled), points.cpu()).to(points)
