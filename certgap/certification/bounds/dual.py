"""α-CROWN and β-CROWN (Xu et al., https://arxiv.org/abs/2011.13824; Wang et al., https://arxiv.org/abs/2103.06624).

An unstable ReLU lies above `α·z` for every α in [0, 1]. A constraint `s·z ≥ 0` may be subtracted from the objective
with any multiplier β ≥ 0. So every α and β gives a sound bound: they are searched in float32, and `bound` is then
taken once in float64. Each problem is one column of each tensor here.

As in `reduced`, δ is the change of the image, z the inputs of the unstable ReLUs and then the margins, and h the
outputs of those ReLUs. A domain of branch and bound is a problem whose objective is a margin and whose constraints are
its splits. The gradients are written out: they are the values at the relaxation's minimiser.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.certification.bounds.ascent import Ascent
from certgap.certification.bounds.operations import Relu
from certgap.certification.bounds.reduced import Reduced

#: The first rates of α and of β over its scale, and the share of them that is left in the end. These and the next were
#: tuned on training images of six MNIST and CIFAR-10 networks.
SLOPE_RATE, MULTIPLIER_RATE, LAST_RATE = 0.15, 0.5, 0.4
#: The factors by which a search changes a problem's pace, and the limits of that.
SLOWER, FASTER, PACES = 0.4, 1.3, (0.05, 1.5)
#: Above float64's error in a bound, so that a margin of exactly 0 is never proved positive.
ROUNDING = 1e-9


def assured(bounds: Tensor) -> Tensor:
    """Lower bounds from float64, less its rounding. One that has overflowed, or is NaN, proves nothing."""
    return bounds.nan_to_num(-torch.inf, -torch.inf) - ROUNDING


class Problems(NamedTuple):
    """Minimise `sign · z[row]` of the first term, where `sign · z[row] ≥ 0` for each further one.

    A sign of 0 is padding. The terms are shaped (terms, problems).
    """

    rows: Tensor
    signs: Tensor
    #: β, and the size that it is expected to have. The first term has no use for either.
    multipliers: Tensor
    scales: Tensor
    #: α, shaped (unstable neurons, problems).
    slopes: Tensor
    #: Multiplies each problem's rates. Shaped (1, problems).
    pace: Tensor

    @classmethod
    def of(cls, network: Reduced, rows: Tensor, signs: Tensor, pace: float = 1.0) -> "Problems":
        """Without constraints, from CROWN's slopes."""
        slopes, signs = Relu().lines(network.lower, network.upper).below.float(), signs.float()[None]
        return cls(rows[None], signs, 0 * signs, 0 * signs, slopes.repeat(1, len(rows)), torch.full_like(signs, pace))

    @classmethod
    def join(cls, parts: Sequence["Problems"]) -> "Problems":
        def joined(tensors: Sequence[Tensor]) -> Tensor:
            height = max(map(len, tensors))
            return torch.cat([F.pad(tensor, (0, 0, 0, height - len(tensor))) for tensor in tensors], 1)

        return parts[0] if len(parts) == 1 else cls(*map(joined, zip(*parts, strict=True)))

    @property
    def width(self) -> int:
        """The number of problems."""
        return self.rows.shape[1]

    def select(self, columns: Tensor) -> "Problems":
        return Problems(*(tensor.gather(1, columns.expand(len(tensor), -1)) for tensor in self))

    def constrained(self, rows: Tensor, signs: Tensor, scales: Tensor) -> "Problems":
        """With one more constraint each, whose multiplier starts at 0."""
        added = zip(self, (rows, signs, 0 * scales, scales), strict=False)
        return Problems._make([*(torch.cat([old, new[None].to(old.dtype)]) for old, new in added), *self[4:]])


class Solution(NamedTuple):
    """What a search ends with. All but the first two are means over its last steps."""

    problems: Problems
    #: In float32, and so no proof.
    bounds: Tensor
    #: The δ that minimises the relaxation.
    change: Tensor
    #: The negative part of the coefficients on the unstable ReLUs' outputs.
    negative: Tensor

    def select(self, columns: Tensor) -> "Solution":
        return Solution(self.problems.select(columns), *(tensor.index_select(-1, columns) for tensor in self[1:]))

    def costs(self, network: Reduced) -> Tensor:
        """What the intercept of each ReLU's chord takes from each bound."""
        return -self.negative * Relu().lines(network.rough.lower, network.rough.upper).ceiling


class _Pass:
    """The relaxation of some problems, with room for one pass back and one forward."""

    def __init__(self, network: Reduced, problems: Problems, depth: int | None = None) -> None:
        self.network, self.rows, self.signs = network, problems.rows, problems.signs.to(network.bias.dtype)
        self.blocks, new = network.blocks[:depth], network.bias.new_empty
        #: The blocks but the last are ReLUs.
        self.size = size = self.blocks[-1].rows.start
        count, height = problems.width, self.blocks[-1].rows.stop
        lines = Relu().lines(network.lower[:size], network.upper[:size])
        self.chords, self.intercepts = lines.above, lines.ceiling
        if depth is None and len(self.rows) > 1:
            # A split ReLU's chord is z or 0. Padding, and a constraint on a margin, go to a spare row that is dropped.
            rows, signs = self.rows[1:].where(self.signs[1:] != 0, size).clamp_max(size), self.signs[1:]
            self.chords = F.pad(lines.above, (0, 0, 0, 1)).repeat(1, count).scatter_(0, rows, signs.relu())[:size]
            self.intercepts = F.pad(lines.ceiling, (0, 0, 0, 1)).repeat(1, count).scatter_(0, rows, 0.0)[:size]
        #: The coefficients on (δ, h) and on z, and the minimiser's (δ, h) and z.
        self.outer, self.inner = new(network.pixels + size, count), new(height, count)
        self.point, self.z = torch.empty_like(self.outer), torch.empty_like(self.inner)
        #: For each ReLU: 1 if it takes the line above, and the slope and the intercept of its line.
        self.above, self.slope, self.intercept = new(3, size, count)
        self.radii = network.radius.expand(count)

    def backward(self, slopes: Tensor, multipliers: Tensor) -> Tensor:
        """The bounds. It leaves the minimising δ in `point`."""
        network, pixels = self.network, self.network.pixels
        weights = -multipliers * self.signs  # the Lagrangian: the objective, less β · sign · z for each constraint
        weights[0] = self.signs[0]
        self.inner.zero_().scatter_add_(0, self.rows, weights)
        self.outer = self.blocks[-1].transposed @ self.inner[self.size :]
        coefficients = self.outer[pixels:]
        for rows, _, transposed in reversed(self.blocks[:-1]):
            above = torch.lt(coefficients[rows], 0, out=self.above[rows])
            slope = torch.lerp(slopes[rows], self.chords[rows], above, out=self.slope[rows])
            self.outer[: pixels + rows.start] += transposed @ self.inner[rows].addcmul_(coefficients[rows], slope)
        torch.mul(self.above, self.intercepts, out=self.intercept)
        least, change = network.norm.lowest(self.outer[:pixels].T, network.down.T, network.up.T, self.radii)
        self.point[:pixels] = change.T
        return least + (coefficients * self.intercept).sum(0) + network.bias[: len(self.inner), 0] @ self.inner

    def forward(self) -> None:
        """z at the minimiser, along the lines that `backward` chose. It is the bound's gradient in z's coefficients."""
        outputs = self.point[self.network.pixels :]
        for rows, matrix, _ in self.blocks:
            z = matrix @ self.point[: self.network.pixels + rows.start]
            z = torch.add(z, self.network.bias[rows], out=self.z[rows])
            if rows.start < self.size:
                torch.addcmul(self.intercept[rows], self.slope[rows], z, out=outputs[rows])


def bound(network: Reduced, problems: Problems, depth: int | None = None) -> Tensor:
    """A lower bound for each problem, in float64. `depth` is as for `search`."""
    slopes, multipliers = problems.slopes.clamp(0, 1).double(), problems.multipliers.clamp_min(0).double()
    return assured(_Pass(network, problems, depth).backward(slopes, multipliers))


def linear_forms(network: Reduced, leaf: Problems) -> tuple[Tensor, Tensor]:
    """Each term of one problem as `rows · δ + constants`, if every ReLU is split and has its side's slope."""
    each_term = leaf.select(torch.zeros_like(leaf.rows[:, 0]))
    each_term.rows[0], each_term.signs[0] = leaf.rows[:, 0], leaf.signs[:, 0]
    work = _Pass(network, each_term)
    work.backward(each_term.slopes.double(), torch.zeros_like(work.signs))
    return work.outer[: network.pixels].T, network.bias[:, 0] @ work.inner


def search(network: Reduced, problems: Problems, steps: int, depth: int | None = None) -> Solution:
    """Raise the bounds by gradient ascent on α and β, and keep the best of each problem.

    Args:
        network: In float64. The search uses its float32 twin.
        problems: Where to start.
        steps: Passes back and forward.
        depth: For problems without constraints, the number of blocks up to the one that holds their objectives.
    """
    work, pixels, pace = _Pass(network.rough, problems, depth), network.pixels, problems.pace
    size, best = work.size, Problems(*(tensor.clone() for tensor in problems))
    slopes = Ascent(problems.slopes[:size].clone(), SLOPE_RATE * pace)
    multipliers = Ascent(problems.multipliers.clone(), MULTIPLIER_RATE * pace * problems.scales)
    bounds, best_step = torch.full_like(work.radii, -torch.inf), torch.zeros_like(work.radii)
    change, negative = torch.zeros_like(work.point[:pixels]), torch.zeros_like(work.above)
    for step in range(steps):
        found = work.backward(slopes.values, multipliers.values)
        better, bounds = (found > bounds).float(), torch.fmax(found, bounds)
        best.slopes[:size].lerp_(slopes.values, better)
        best.multipliers.lerp_(multipliers.values, better)
        best_step = torch.maximum(best_step, better * step)
        if (late := step + 1 - steps // 2) > 0:
            change.lerp_(work.point[:pixels], 1 / late)
            negative.lerp_(work.outer[pixels:].clamp_max(0), 1 / late)
        if step + 1 < steps:
            work.forward()
            share = LAST_RATE ** (step / steps)
            slopes.step(work.outer[pixels:].clamp_min_(0).mul_(work.z[:size]), share).clamp_(0, 1)
            multipliers.step(-work.signs * work.z.gather(0, work.rows), share).clamp_min_(0)
    # Steps that gained nothing were too long, and steps that gained to the end may have been too short.
    best.pace.mul_(torch.where(best_step == 0, SLOWER, torch.where(best_step >= steps - 2, FASTER, 1.0))).clamp_(*PACES)
    return Solution(best, bounds, change, negative)
