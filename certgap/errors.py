"""The error for a user's mistake, the stated limits, and checks of single settings."""

import math
from collections.abc import Collection
from numbers import Integral, Real

MAX_DRAWS = 1_000_000_000
MAX_STEP_DRAWS = 1_000_000
MAX_STEP_LOGITS = 40_000_000
MAX_STEPS = 1_000_000
MAX_IMAGES = 10_000_000
MAX_IMAGE_VALUES = 3 * 4096 * 4096
MAX_CONFIG_BYTES = 10_000_000


class InputError(ValueError):
    """A setting, file, model or image that certgap cannot use. The message is one line and names the cause."""


def check_positive(name: str, value: object, *, or_zero: bool = False) -> None:
    """Refuse anything but a finite number above zero (or at zero, with `or_zero`)."""
    if not isinstance(value, Real) or not math.isfinite(value) or value < 0 or (value == 0 and not or_zero):
        raise InputError(f"{name} must be a finite number {'of at least' if or_zero else 'above'} 0, not {value!r}")


def check_fraction(name: str, value: float) -> None:
    """Refuse anything outside [0, 1]."""
    if not 0 <= value <= 1:
        raise InputError(f"{name} must lie in [0, 1], not {value!r}")


def check_count(name: str, value: object, limit: int, *, least: int = 1) -> None:
    """Refuse anything but a whole number from `least` to `limit`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= limit:
        raise InputError(f"{name} must be a whole number from {least} to {limit:,}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def one_line(error: BaseException, limit: int = 400) -> str:
    """A library's error message, flattened to be quoted in ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
