"""The largest radius at which a bound keeps a margin positive, in few evaluations of that bound.

Each search goes upward from the radii `known` to hold, for the images whose `margin` at radius 0 is positive. Only a
radius whose margin was seen to be positive is returned, so the result is sound whatever a search does.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from certgap import progress

#: The relative resolution of a radius.
TOLERANCE = 2e-4
#: The radii of an image that `by_grid` tries at once.
GRID = 16
#: From the positions of some images, and a radius for each, to the least margin that the bound leaves there.
MarginAt = Callable[[Tensor, Tensor], Tensor]


def by_grid(margin_at: MarginAt, known: Tensor, margin: Tensor, limit: float) -> Tensor:
    """Four or five passes over many radii, for a GPU that so few images would leave idle."""
    low, high = known.clone(), torch.full_like(known, math.inf)
    steps = torch.arange(1, GRID + 1, device=known.device)
    for rows in _open_rows(low, high, margin, limit):
        lo, hi = low[rows, None], high[rows, None]
        top = hi.clamp_max(limit)
        bottom = torch.where(lo > 0, lo, 1e-4 * top)
        # The limit itself is tried, and a radius that has failed is not.
        trials = top * (bottom / top) ** (1 - steps.to(known) / (GRID + hi.isfinite()))
        holds = margin_at(rows.repeat_interleave(GRID), trials.flatten()).view_as(trials) > 0
        low[rows] = trials.where(holds, lo).amax(1)  # CROWN may prove a radius although it fails on a smaller one
        high[rows] = trials.where(trials > low[rows, None], hi).amin(1)
    return low


def _open_rows(low: Tensor, high: Tensor, margin: Tensor, limit: float) -> Iterator[Tensor]:
    """The images whose bracket is too wide, again and again while the caller narrows `low` and `high` in place."""
    for _ in range(80):
        if not len(rows := ((margin > 0) & (low < limit) & (high - low > TOLERANCE * low)).nonzero()[:, 0]):
            return
        progress.report(1 - len(rows) / len(low))
        yield rows


def by_regula_falsi(margin_at: MarginAt, known: Tensor, margin: Tensor, limit: float) -> Tensor:
    """About eight passes over one radius.

    The share of the margin that a bound loses grows about as a power of the radius. So regula falsi, in Anderson and
    Björck's form, looks for the zero of that share's logarithm y, over the logarithm of the radius.
    """
    low, high = known.clone(), torch.full_like(known, math.inf)
    at_low, at_high, held = -high, high.clone(), torch.zeros_like(known, dtype=torch.bool)
    for turn, rows in enumerate(_open_rows(low, high, margin, limit)):
        lo, hi, y_lo, y_hi = low[rows], high[rows], at_low[rows], at_high[rows]
        trial = _next_trial(lo, hi, y_lo, y_hi, limit, turn)
        value = margin_at(rows, trial)
        holds, y = value > 0, (-value / margin[rows]).log1p().nan_to_num(math.inf, math.inf, -math.inf)
        y = torch.where(value >= margin[rows], -math.inf, y)
        # An end that stays twice counts for less, or the other would only creep up to the zero.
        gain = (1 - y / torch.where(holds, y_lo, y_hi)).nan_to_num(0.5)
        stale = torch.where(holds == held[rows], torch.where(gain > 0, gain, 0.5), 1.0)
        low[rows], at_low[rows] = torch.where(holds, trial, lo), torch.where(holds, y, y_lo * stale)
        high[rows], at_high[rows] = torch.where(holds, hi, trial), torch.where(holds, y_hi * stale, y)
        held[rows] = holds
    return low


def _next_trial(low: Tensor, high: Tensor, y_low: Tensor, y_high: Tensor, limit: float, turn: int) -> Tensor:
    # From one end alone, assume a loss in proportion to the radius. It usually grows faster, which brackets the zero.
    # Where it is flat instead, the shortest step grows with each turn.
    least = min(1 + TOLERANCE * 8**turn, 3)
    upward = torch.where(y_low.isinf(), (3 * low).clamp_min(0.001 * limit), low * (-y_low).exp().clamp(least, 100))
    downward = torch.maximum(high / y_high.exp().clamp(least, 1000), low * (high / low).pow(0.25).nan_to_num(0, 0))
    between = low * (high / low).pow(torch.where(y_high.isinf(), 0.5, y_low / (y_low - y_high)).nan_to_num(0.5))
    inside = torch.where(y_low.isinf(), downward, between)
    if turn >= 8 and turn % 2:  # a slow search bisects at every other turn, and so always ends
        inside = torch.where(low > 0, (low * high).sqrt(), high / 1000)
    # A trial within the tolerance of an end closes the bracket only if it keeps nearly that far from it.
    step = 1 + 0.9 * TOLERANCE
    return torch.where(high.isinf(), upward, inside).clamp(low * step, high / step).clamp_max(limit)


def among(asked: Tensor, margin_at: MarginAt, known: Tensor, margin: Tensor) -> Tensor:
    """The largest of the rising radii `asked` that holds, by bisection, or else `known`. No other radius is tried."""
    low = (asked <= known[:, None]).sum(1)  # so many hold, and none from `high` on does
    high, found = torch.where(margin > 0, len(asked), low), known.clone()
    while len(rows := (low < high).nonzero()[:, 0]):
        middle = (low[rows] + high[rows]) // 2
        holds = margin_at(rows, asked[middle]) > 0
        low[rows], high[rows] = (middle + 1).where(holds, low[rows]), high[rows].where(holds, middle)
        found[rows] = asked[middle].where(holds, found[rows])
    return found
