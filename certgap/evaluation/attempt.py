"""One attack on some certified images: what it is shown, and the verdicts on what it proposes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from certgap.attacks import Attack, Proposals, Transfer
from certgap.attacks.access import try_out, view_for
from certgap.attacks.base import is_restricted
from certgap.attacks.service import Server, Service, Terms
from certgap.certification import CertifiedModel
from certgap.certification.victim import Victim
from certgap.errors import MAX_STEP_LOGITS, InputError, one_line
from certgap.evaluation.judge import judge
from certgap.evaluation.randomness import borrowed_generators
from certgap.evaluation.records import AttackRecord, Record
from certgap.execution.modes import frozen_copy
from certgap.execution.noise import derive_seed
from certgap.execution.profiling import profile
from certgap.geometry import L2, Norm, each
from certgap.runs.probes import why_no_gradient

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
        """Refuse an attack whose step is too large, or that needs a gradient, a service or a surrogate in vain."""
        for name, attack in attacks.items():
            if (logits := self.logits_a_step(attack)) > MAX_STEP_LOGITS:
                raise InputError(
                    f"a step of attack {name!r} holds {logits:,} logits (draws × classes), past the limit of "
                    f"{MAX_STEP_LOGITS:,}: give it fewer draws"
                )
            if isinstance(attack, Transfer):
                self._check_surrogate(name, attack, image[None])
            if is_restricted(attack):
                Server(name, Terms.of(attack), self.model, self._victim(1, self.seed), self.seed).check_draws()
            elif self.no_gradient:
                with self.model.running():
                    victim = self._victim(1, derive_seed(self.seed, "trial"), attack.sigma)
                    try_out(attack, view_for(attack, name, victim, self.no_gradient), image[None])

    def _check_surrogate(self, name: str, attack: Transfer, images: Tensor) -> None:
        try:
            surrogate = frozen_copy(attack.surrogate, device=images.device)
            classes = profile(surrogate, images).classes
        except (InputError, RuntimeError) as error:
            raise InputError(f"the surrogate of attack {name!r} cannot be used: {one_line(error)}") from error
        if classes != self.model.classes:
            raise InputError(
                f"the surrogate of attack {name!r} has {classes} classes, and the network has {self.model.classes}"
            )
        if attack.attack.access == "full" and (cause := why_no_gradient(surrogate, images)):
            raise InputError(f"the surrogate of attack {name!r} passes no gradient ({cause})")

    def _victim(self, images: int, seed: int, sigma: float | None = None) -> Victim:
        victim = self.model.victim(images, self.judge_samples, seed, sigma)
        victim.norm = self.norm
        return victim

    def logits_a_step(self, attack: Attack) -> int:
        draws = getattr(attack, "draws", None)
        return self.model.logits_a_look(draws if isinstance(draws, int) and draws > 0 else OWN_CERTIFICATE_DRAWS)

    def run(
        self, name: str, attack: Attack, records: list[Record], images: Tensor, seed: int
    ) -> tuple[list[AttackRecord], Tensor]:
        labels = torch.tensor([record.label for record in records], device=images.device)
        radii = images.new_tensor([record.radius for record in records])
        started = time.perf_counter()
        victim = self._victim(len(images), derive_seed(seed, "noise"), attack.sigma)
        victim.radii, server = self.radii, None
        if is_restricted(attack):
            server = Server(name, Terms.of(attack), self.model, victim, derive_seed(seed, "service"))
            radii = radii if attack.access == "radius" else torch.zeros_like(radii)
        shown: Any = Service(server, self.judge_samples) if server else view_for(attack, name, victim, self.no_gradient)
        with borrowed_generators(images.device, derive_seed(seed, "global")):
            if attack.sigma is not None:  # the true certificate would give the true σ away
                look = victim.observe(images, torch.arange(len(images), device=images.device), OWN_CERTIFICATE_DRAWS)
                radii = look.radius * (look.prediction == labels)
            proposals = attack.propose(shown, images.clone(), labels.clone(), radii)
        victim.check()
        draws = victim.draws.tolist()
        seconds = time.perf_counter() - started

        verdicts, points = self._judge(name, proposals, images, labels, derive_seed(seed, "judge"))
        if server:
            earlier = [
                (spent.tolist(), self._judge(name, found, images, labels, derive_seed(seed, "curve", number))[0])
                for number, (spent, found) in enumerate(server.submitted)
            ]
            verdicts = _with_curves([*earlier, (server.spent.tolist(), verdicts)])
        shares = [count / sum(draws) if any(draws) else 1 / len(draws) for count in draws]
        timed = zip(verdicts, shares, draws, strict=True)
        return [replace(verdict, seconds=seconds * share, draws=count) for verdict, share, count in timed], points

    def _judge(
        self, name: str, proposals: Proposals, images: Tensor, labels: Tensor, seed: int
    ) -> tuple[list[AttackRecord], Tensor]:
        points, classes = proposals
        if points.shape != images.shape or classes.shape != labels.shape or classes.is_floating_point():
            raise InputError(
                f"attack {name!r} must propose one point, shaped like its image, and one class for each image"
            )
        points, classes = self._within_radii(points.detach().to(images), images), classes.to(labels)
        return judge(self.model, images, labels, points, classes, self.judge_samples, seed, self.norm), points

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


def _with_curves(stages: list[tuple[list[int], list[AttackRecord]]]) -> list[AttackRecord]:
    """The last stage's verdicts, each with the least confirmed distance so far at each stage's number of queries.

    Only the curve gains from the earlier stages, so a record's own verdict still rests on one test.
    """
    found = []
    for row, last in enumerate(stages[-1][1]):
        least: dict[int, float | None] = {}
        confirmed: list[float] = []
        for spent, verdicts in stages:
            if (distance := verdicts[row].upper_bound) is not None:
                confirmed.append(distance)
            least[spent[row]] = min(confirmed, default=None)
        found.append(replace(last, queries=max(least), curve=[list(entry) for entry in least.items()]))
    return found
