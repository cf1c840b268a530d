"""The radii at which a run reports accuracy: those that the user asks about, or else a grid over its results."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from certgap.errors import InputError, check_count, check_positive

MAX_RADII = 1000
#: The radii of published tables, in L∞ and in any other norm.
LINF_RADII = (0.0, 1 / 255, 2 / 255, 4 / 255, 8 / 255, 0.05, 0.1, 0.2, 0.3)
USUAL_RADII = (0.0, 0.1, 0.25, 0.3, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0)
#: Results that fewer of those lie within, or that pass the last one, get up to `STEPS` round steps of their own.
FEWEST_WITHIN, STEPS = 3, 6


def parse_radii(radii: Any) -> tuple[float, ...]:
    """A list of numbers and of texts such as "8/255", as distinct rising floats."""
    radii = radii.tolist() if hasattr(radii, "tolist") else radii
    if isinstance(radii, str | bytes) or not isinstance(radii, Sequence):
        raise InputError(f'radii must be a list, such as [0.1, "8/255"], not {radii!r}')
    check_count("the number of radii", len(radii), MAX_RADII)
    return tuple(sorted(set(map(_radius, radii))))


def _radius(value: Any) -> float:
    if isinstance(value, str):
        top, slash, bottom = value.partition("/")
        with suppress(ValueError, ZeroDivisionError):
            value = float(top) / float(bottom if slash else 1)
    check_positive("each of radii", str(value) if isinstance(value, bool) else value, or_zero=True)
    return abs(float(value))  # without the sign of −0


@dataclass(frozen=True)
class Scale:
    """What decides a run's radii: the name of its norm, the radii that were asked about, and the module's own ε."""

    norm: str = "L2"
    asked: tuple[float, ...] = ()
    epsilon: float | None = None

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Scale":
        asked = tuple(manifest["settings"]["radii"] or ())
        return cls(manifest["guarantee"]["norm"], asked, manifest["tested"]["epsilon"])

    def radii(self, *reaches: float) -> dict[str, float]:
        """Rising radii by their names, for results that reach so far, such as the largest certificate and distance."""
        if self.asked:
            return _named(self.asked)
        usual = LINF_RADII if self.norm == "L∞" else USUAL_RADII
        radii = {*usual, self.epsilon or 0.0}
        for reach in filter(None, reaches):
            if not usual[FEWEST_WITHIN] <= reach <= usual[-1]:
                radii.update(_round_steps(reach))
        return _named(sorted(radii))


def _round_steps(reach: float) -> Iterable[float]:
    """Multiples of 1, 2 or 5 times a power of ten, up to the first that is not below `reach`."""
    power = math.floor(math.log10(reach / STEPS))
    digit = next(digit for digit in (1, 2, 5, 10, 20) if STEPS * digit * 10.0**power >= reach)
    return (float(f"{n * digit}e{power}") for n in range(1, math.ceil(reach / (digit * 10.0**power)) + 1))


def _named(radii: Sequence[float]) -> dict[str, float]:
    """Names of four digits, or of as many as tell a radius from its neighbours."""

    def name(at: float, others: list[float]) -> str:
        return next(f"{at:.{n}g}" for n in count(4) if all(f"{at:.{n}g}" != f"{other:.{n}g}" for other in others))

    return {name(at, [r for r in radii[max(i - 1, 0) : i + 2] if r != at]): at for i, at in enumerate(radii)}
