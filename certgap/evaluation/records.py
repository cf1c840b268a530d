"""One record an image. Every metric, table and plot is a function of these."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["confirmed", "unconfirmed", "failed"]


@dataclass(frozen=True)
class AttackRecord:
    """What became of one attack on one image."""

    #: `unconfirmed`: a point was proposed, and the judge said no. `failed`: nothing was proposed.
    status: Status
    distance: float | None = None
    #: The class that the judge certified at the example, and that certificate, which is 0 for an exact judge.
    prediction: int | None = None
    radius: float = 0.0
    seconds: float = 0.0
    draws: int = 0
    #: The example's file, relative to the run folder.
    example: str | None = None
    #: The calls of the service, for an attack with a budget of them.
    queries: int | None = None
    #: For such an attack, its best example at rising numbers of queries: `[queries, distance]`, with None for a
    #: distance where the judge confirmed nothing.
    curve: list[list[float | None]] | None = None

    @property
    def upper_bound(self) -> float | None:
        """The distance, if the example is confirmed."""
        return self.distance if self.status == "confirmed" else None


@dataclass(frozen=True)
class Record:
    """An image's certificate and attacks. An abstention has no prediction, and radius 0.

    In a run with `radii`, the radius is a proved lower bound but need not be the largest, and may be 0.
    """

    index: int
    label: int
    prediction: int | None
    radius: float
    at_ceiling: bool = False
    votes: list[int] | None = None
    seconds: float = 0.0
    attacks: dict[str, AttackRecord] = field(default_factory=dict)
    #: The passes through the network behind the certificate, if they were counted.
    draws: int | None = None
    #: The network's own class for the image, without any noise.
    plain_prediction: int | None = None

    @property
    def correct(self) -> bool:
        """Certified with the true label. Only such images are attacked."""
        return self.prediction == self.label

    def closest(self) -> tuple[str, AttackRecord] | None:
        """The confirmed example with the smallest distance, and its attack's name."""
        confirmed = [(name, found) for name, found in self.attacks.items() if found.upper_bound is not None]
        return min(confirmed, key=lambda item: item[1].distance or 0.0, default=None)

    def lacks(self, attack: str, radii: Sequence[float] = ()) -> bool:
        """Whether this attack has still to run. With `radii`, only while one of them is neither proved nor broken."""
        if not self.correct or attack in self.attacks:
            return False
        broken_at = found[1].distance or 0.0 if (found := self.closest()) else math.inf
        return not radii or any(self.radius < at < broken_at for at in radii)

    def to_json(self) -> str:
        attacks = {name: vars(attack) for name, attack in self.attacks.items()}
        return json.dumps(vars(self) | {"attacks": attacks}, allow_nan=False)

    @classmethod
    def from_json(cls, line: str | bytes) -> "Record":
        values = json.loads(line)
        return cls(**values | {"attacks": {name: AttackRecord(**found) for name, found in values["attacks"].items()}})
