"""Confidence bounds on vote shares, and the radii that they certify. Everything here is float64."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, ndtri

Bound = Literal["two_class", "cohen"]
Floats = NDArray[np.float64]


def clopper_pearson_lower(count: ArrayLike, draws: int, alpha: float) -> Floats:
    """The one-sided Clopper-Pearson bound: the true share is at least this, with probability 1 − alpha."""
    votes = np.asarray(count, dtype=np.float64)
    return np.where(votes > 0, betaincinv(np.maximum(votes, 1e-9), draws - votes + 1, alpha), 0.0)


def signed_radius(top: ArrayLike, other: ArrayLike, draws: int, alpha: float, bound: Bound) -> Floats:
    """The certified L2 radius in units of σ, which holds with probability 1 − alpha. Zero or less means abstain.

    Args:
        top: The votes for a class that was chosen before these draws were made.
        other: The largest count of any other class.
        draws: All votes.
        alpha: The chance that the radius is wrong.
        bound: `two_class` bounds both counts, each at alpha / 2. `cohen` bounds only the first.
    """
    if bound == "cohen":
        return ndtri(clopper_pearson_lower(top, draws, alpha))
    # The upper bound on the other class's share is one minus the lower bound on the share of the rest.
    rest = draws - np.asarray(other)
    return (
        ndtri(clopper_pearson_lower(top, draws, alpha / 2)) + ndtri(clopper_pearson_lower(rest, draws, alpha / 2))
    ) / 2


def ceiling(draws: int, alpha: float, bound: Bound) -> float:
    """The radius of a unanimous vote, in units of σ: the largest that so many draws can certify."""
    return float(signed_radius(draws, 0, draws, alpha, bound))


def least_margin(draws: int, alpha: float, bound: Bound) -> float:
    """How far past a flat boundary, in units of σ, the expected vote is first certified."""
    # A certificate needs the lower bound of the share above 1/2, so the count at the upper bound of a share of 1/2.
    level = alpha if bound == "cohen" else alpha / 2
    return float(ndtri(1 - clopper_pearson_lower(draws / 2, draws, level)))
