"""A certified model behind an API: it answers a counted number of queries, and releases only what its level allows.

Like the views of `access.py`, it stops an attack from taking more by accident or for convenience, and is no sandbox.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import Attack, Level, Proposals
from certgap.certification.base import ABSTAIN, CertifiedModel
from certgap.certification.smoothing.certifier import SmoothedModel
from certgap.certification.victim import Victim
from certgap.errors import MAX_STEP_DRAWS, MAX_STEPS, InputError, check_count
from certgap.execution.noise import derive_seed

#: The draws behind an answer, unless the attack names its own `draws`.
DRAWS = 100


@dataclass(frozen=True)
class Terms:
    """What an attack may ask of the service: its level, the queries for each image, and the draws behind each."""

    access: Level
    queries: int
    draws: int

    def __post_init__(self) -> None:
        check_count(f"queries, the budget of an attack with the access {self.access!r},", self.queries, MAX_STEPS)
        check_count("draws", self.draws, MAX_STEP_DRAWS)

    @classmethod
    def of(cls, attack: Attack) -> "Terms":
        """Those that a restricted attack declares in its attributes."""
        if attack.sigma is not None:
            raise InputError(
                f"the service draws its own noise, so an attack with {attack.access!r} access has no sigma"
            )
        declared: dict[str, Any] = {"access": attack.access, "queries": getattr(attack, "queries", None)}
        return cls(**declared, draws=getattr(attack, "draws", DRAWS))


class Answer:
    """What the service releases about a batch of points. Asking for more is an `InputError`."""

    def __init__(self, access: Level, prediction: Tensor, released: Tensor | None = None) -> None:
        #: The class that this query's draws certify, or −1 where the service abstains.
        self.prediction = prediction
        self._access, self._released = access, released

    @property
    def radius(self) -> Tensor:
        """At the level `radius`: the prediction's certificate from this query's draws, which is 0 for an abstention."""
        return self._shown_at("radius")

    @property
    def votes(self) -> Tensor:
        """At the level `votes`: the classes' shares, or a deterministic model's scores. Shaped (points, classes)."""
        return self._shown_at("votes")

    def _shown_at(self, level: Level) -> Tensor:
        if self._access != level or self._released is None:
            raise InputError(f"an attack asks for an answer's {level}, and its access is {self._access!r}")
        return self._released


@dataclass
class Server:
    """The pipeline's side of a service. It holds the model and the counts, and no attack is given it."""

    name: str
    terms: Terms
    model: CertifiedModel
    victim: Victim
    seed: int
    #: The queries spent on each image, on the CPU.
    spent: Tensor = field(init=False)
    #: What the attack has submitted on its way, each with `spent` as it was then.
    submitted: list[tuple[Tensor, Proposals]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.spent = torch.zeros(len(self.victim.draws), dtype=torch.long)

    def check_draws(self) -> None:
        """Refuse so few draws that the service would always abstain."""
        if isinstance(self.model, SmoothedModel):
            unanimous = torch.tensor([[self.terms.draws, 0]])
            if self._certified(self.model, unanimous)[0] == ABSTAIN:
                raise InputError(
                    f"attack {self.name!r} has {self.terms.draws} draws a query, too few for the service to certify "
                    "any class: give it more draws"
                )

    @torch.no_grad()
    def answer(self, points: Tensor, rows: Tensor) -> Answer:
        if len(points) != len(rows) or not len(rows) or not ((rows >= 0) & (rows < len(self.spent))).all():
            raise InputError(f"attack {self.name!r} must query some points, and give each the row of its image")
        if not ((points >= 0) & (points <= 1)).all():
            raise InputError(f"attack {self.name!r} queries a point outside [0, 1], which is no image")
        spent = self.spent + rows.cpu().bincount(minlength=len(self.spent))
        if spent.max() > self.terms.queries:
            raise InputError(f"attack {self.name!r} asks for more than its {self.terms.queries:,} queries on an image")
        shares, self.spent = (float(count.max()) / self.terms.queries for count in (self.spent, spent)), spent
        if isinstance(self.model, SmoothedModel):
            with progress.part(*shares):
                return self._vote(self.model, points.detach(), rows)
        look = self.victim.observe(points.detach(), rows, self.terms.draws)
        prediction = look.prediction.where(look.confident, ABSTAIN)
        if self.terms.access == "votes":
            return Answer("votes", prediction, look.shares if self.victim.sigma else look.scores)
        return Answer(self.terms.access, prediction, look.radius if self.terms.access == "radius" else None)

    def _vote(self, model: SmoothedModel, points: Tensor, rows: Tensor) -> Answer:
        """On independent draws. The victim's come in opposite pairs, and would tell more than a real service does."""
        self.victim.charge(rows, self.terms.draws)
        counts = model.voter.count_votes(points, self.terms.draws, derive_seed(self.seed, int(self.spent.sum())))
        prediction, radius = self._certified(model, counts)
        released = {"radius": radius.float().to(points), "votes": counts.to(points) / self.terms.draws}
        return Answer(self.terms.access, prediction.to(points.device), released.get(self.terms.access))

    def _certified(self, model: SmoothedModel, counts: Tensor) -> tuple[Tensor, Tensor]:
        found = model.certificates(counts, counts.argmax(1), self.terms.draws, model.sigma)
        return found.prediction, found.radius


_SERVERS: WeakKeyDictionary["Service", Server] = WeakKeyDictionary()


class Service:
    """What an attack with the access `label`, `radius` or `votes` gets in place of a victim."""

    def __init__(self, server: Server, judge_draws: int) -> None:
        _SERVERS[self] = server
        self.classes, self.norm = server.victim.classes, server.victim.norm
        #: Whether answers are random, and if so, the draws of an answer and of the judge's test.
        self.noisy, self.draws, self.judge_draws = bool(server.victim.sigma), server.terms.draws, judge_draws
        self.access = server.terms.access
        #: Whether a class needs most of the votes to be certified, as under Cohen's bound, or only a lead.
        self.needs_majority = isinstance(server.model, SmoothedModel) and server.model.settings.bound == "cohen"

    @property
    def left(self) -> int:
        """The queries that every image still has."""
        return _SERVERS[self].terms.queries - int(_SERVERS[self].spent.max())

    def query(self, points: Tensor, rows: Tensor) -> Answer:
        """One query for each point in [0, 1], on fresh noise. `rows` says which image's budget pays for each."""
        return _SERVERS[self].answer(points, rows)

    def submit(self, proposals: Proposals) -> None:
        """Hand in the best points so far, for the curve of distance against queries. No verdict comes back."""
        server = _SERVERS[self]
        server.submitted.append((server.spent, Proposals(*(part.detach().clone() for part in proposals))))

    def _refuse(self, wanted: str) -> NoReturn:
        name = _SERVERS[self].name
        raise InputError(f"attack {name!r} asks for {wanted}, and its access is {self.access!r}: it may only `query`")

    @property
    def sigma(self) -> NoReturn:
        self._refuse("σ")

    def observe(self, *_: object, **__: object) -> NoReturn:
        self._refuse("a look at the model")

    poll = observe
