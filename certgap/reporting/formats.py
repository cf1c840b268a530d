"""Numbers as text. A certificate is rounded down and an example's distance up, so that each stays a bound."""

import math
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal

import numpy as np

MISSING = "–"
Format = Callable[[float], str]


def show(value: float | None, form: Format) -> str:
    """A value that may be missing or infinite."""
    return MISSING if value is None or math.isnan(value) else "∞" if value == math.inf else form(value)


def _decimal(value: float) -> Decimal:
    """Without the last bits of a float, by which 0.3 lies below 3/10."""
    return Decimal(f"{value:.13g}")


def length(value: float, rounding: str = ROUND_HALF_EVEN) -> str:
    """Three decimals, or three digits of a length as small as those in L∞."""
    exact = _decimal(value)
    places = max(3, 2 - exact.adjusted()) if value else 3
    return f"{exact.scaleb(places).to_integral_value(rounding).scaleb(-places):.{places}f}"


def lower_bound(value: float) -> str:
    return length(value, ROUND_FLOOR)


def upper_bound(value: float) -> str:
    return length(value, ROUND_CEILING)


def percent(share: float, places: int = 1) -> str:
    """With more places where those would round some to none, or most to all."""
    while 0 < float(exact := 100 * _decimal(share)) < 100 and round(exact, places) in (0, 100):
        places += 1
    return f"{exact:.{places}f}%"


def in_percent(share: float) -> str:
    """The same without its sign, for the ends of an interval."""
    return percent(share)[:-1]


def percents_of_whole(counts: Sequence[int]) -> list[str]:
    """Percentages that add up to 100, with enough places to show one image. The last takes the rounding."""
    places = max(1, len(str(sum(counts) - 1)) - 2)
    shown = [percent(count / sum(counts), places) for count in counts[:-1]]
    return [*shown, f"{100 - sum(Decimal(text[:-1]) for text in shown)}%"]


def tenths(value: float) -> str:
    return f"{value:.1f}"


def whole(value: float) -> str:
    return f"{value:.0f}"


def digits(value: float, most: int = 3) -> str:
    """At most so many significant digits, and never an exponent."""
    return np.format_float_positional(value, most, fractional=False, trim="-")


def radius_name(at: float, name: str | None = None) -> str:
    """A radius as one would write it, such as 0.25 or 2/255. `name` is its key in the summary."""
    rounded = float(name or f"{at:.4g}")
    if rounded != at and math.isclose(levels := round(4 * 255 * at) / 4, 255 * at, rel_tol=1e-9):
        return f"{levels:g}/255"
    return np.format_float_positional(rounded, trim="-")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
