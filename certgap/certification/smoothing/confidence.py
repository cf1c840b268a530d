"""Confidence bounds on vote shares, and the radii that they certify. Everything here is float64."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, betaincinv, ndtri

Bound = Literal["two_class", "cohen", "lecuyer", "li"]
Floats = NDArray[np.float64]
#: The share of α that `leader_radius` spends on verifying the leader. That test binds only near a radius of 0.
LEADER_SHARE = 1 / 3
#: The values of their free parameter over which Lecuyer's and Li's radii are maximised. Each gives a valid radius.
GRID = 256


def clopper_pearson_lower(count: ArrayLike, draws: ArrayLike, alpha: ArrayLike) -> Floats:
    """The one-sided Clopper-Pearson bound: the true share is at least this, with probability 1 − alpha."""
    votes = np.asarray(count, dtype=np.float64)
    return np.where(votes > 0, betaincinv(np.maximum(votes, 1e-9), np.subtract(draws, votes) + 1, alpha), 0.0)


def signed_radius(top: ArrayLike, other: ArrayLike, draws: ArrayLike, alpha: ArrayLike, bound: Bound) -> Floats:
    """The certified L2 radius in units of σ, which holds with probability 1 − alpha. Zero or less means abstain.

    Args:
        top: The votes for a class that was chosen before these draws were made.
        other: The largest count of any other class.
        draws: All votes.
        alpha: The chance that the radius is wrong.
        bound: `cohen` bounds only the first count. The others bound both, each at alpha / 2.
    """
    if bound == "cohen":
        return ndtri(clopper_pearson_lower(top, draws, alpha))
    # The upper bound on the other class's share is one minus the lower bound on the share of the rest.
    own, rest = (clopper_pearson_lower(n, draws, np.divide(alpha, 2)) for n in (top, np.subtract(draws, other)))
    tight = (ndtri(own) + ndtri(rest)) / 2
    if bound == "two_class":
        return tight
    radius, ahead = np.array(tight), (tight > 0) & (own > 1 - rest)
    radius[ahead] = (lecuyer_radius if bound == "lecuyer" else li_radius)(own[ahead], 1 - rest[ahead])
    return radius


def lecuyer_radius(top: Floats, other: Floats) -> Floats:
    """Lecuyer et al.'s radius in units of σ, for shares pA > pB > 0 (2019, https://arxiv.org/abs/1802.03471).

    It is the maximum of `ε / √(2 ln(1.25 (1 + e^ε) / (pA − e^2ε pB)))` over 0 < ε ≤ min(1, ½ ln(pA / pB)).
    """
    top, other = top[..., None], other[..., None]
    # The maximum lies near the upper end, so the grid is finest there.
    epsilon = np.minimum(np.log(top / other) / 2, 1) * (1 - np.linspace(0, 1, GRID, endpoint=False) ** 2)
    delta = (top - np.exp(2 * epsilon) * other).clip(min=0) / (1 + np.exp(epsilon))
    with np.errstate(divide="ignore"):  # δ = 0 certifies 0
        return (epsilon / np.sqrt(2 * np.log(1.25 / delta))).max(-1)


def li_radius(top: Floats, other: Floats) -> Floats:
    """Li et al.'s radius in units of σ, for shares pA > pB > 0 (2019, https://arxiv.org/abs/1809.03113).

    It is the maximum of `√(−2/a · ln(1 − pA − pB + 2M))` over Rényi orders a > 1, where M is the power mean of pA and
    pB with the exponent 1 − a.
    """
    top, other, order = top[..., None], other[..., None], 1 + np.geomspace(1e-4, 1e2, GRID)
    mean = other * np.exp(np.log1p(np.expm1((1 - order) * np.log(top / other)) / 2) / (1 - order))
    return np.sqrt((-2 / order * np.log1p(2 * mean - top - other)).max(-1).clip(min=0))


def leads(top: ArrayLike, other: ArrayLike, alpha: ArrayLike) -> NDArray[np.bool_]:
    """Whether the two largest counts verify that the leader is the most probable class. It errs with at most alpha.

    This two-sided binomial test holds for any number of rivals (Hung and Fithian, https://arxiv.org/abs/1610.03944).
    """
    return 2 * betainc(top, np.add(other, 1), 0.5) <= alpha


def leader_radius(top: ArrayLike, other: ArrayLike, draws: ArrayLike, alpha: ArrayLike, bound: Bound) -> Floats:
    """As `signed_radius`, for the class that leads these very draws, and with 0 for an abstention.

    Either the leader is not the most probable class, and passes `leads` with a part of alpha; or it is that fixed
    class, and its bounds fail with the rest.
    """
    radius = signed_radius(top, other, draws, np.multiply(alpha, 1 - LEADER_SHARE), bound)
    return np.where(leads(top, other, np.multiply(alpha, LEADER_SHARE)), radius.clip(min=0), 0.0)


def ceiling(draws: int, alpha: float, bound: Bound) -> float:
    """The radius of a unanimous vote, in units of σ: the largest that so many draws can certify."""
    return float(signed_radius(draws, 0, draws, alpha, bound))


def least_margin(draws: int, alpha: float, bound: Bound) -> float:
    """How far past a flat boundary, in units of σ, the expected vote is first certified."""
    # A certificate needs the lower bound of the share above 1/2, so the count at the upper bound of a share of 1/2.
    level = alpha if bound == "cohen" else alpha / 2
    return float(ndtri(1 - clopper_pearson_lower(draws / 2, draws, level)))
