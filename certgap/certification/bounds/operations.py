"""The operations that bounds pass through, each with all of its rules. Every other one is written in terms of these.

Values are shaped (images, ...). `rows` are coefficients on an operation's output, shaped (rows, ...) like it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from certgap.certification.bounds import spectral
from certgap.execution.layers import channels_last


class Slide(NamedTuple):
    """How a kernel slides, down and across."""

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    def span(self, axis: int) -> int:
        """The pixels from the kernel's first tap to its last."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1


@dataclass(frozen=True, eq=False)
class Sum:
    """Adds two values of one shape. Half-widths add too, and both operands get the rows."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(ABC):
    """`x ↦ Wx + bias`, for a W that need not be written out."""

    #: It has as many dimensions as one image's output, and broadcasts to it.
    bias: Tensor | None = None

    @abstractmethod
    def linear(self, x: Tensor) -> Tensor:
        """`Wx`."""

    @abstractmethod
    def pull(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """`rows · W`, for inputs of this shape."""

    def apply(self, x: Tensor) -> Tensor:
        return self.linear(x) if self.bias is None else self.linear(x) + self.bias

    def absolute(self, x: Tensor) -> Tensor:
        """`|W|x`, which maps half-widths. By default W has no negative entry."""
        return self.linear(x)

    def lipschitz(self, ones: Tensor, order: float) -> Tensor:
        """At least W's operator norm, given one input of ones. By default the Riesz-Thorin bound, from its sums."""
        across = self.absolute(ones)
        down = self.pull(torch.ones_like(across), ones.shape[1:]).abs()
        return down.max() ** (1 / order) * across.max() ** (1 - 1 / order)


@dataclass(frozen=True, eq=False)
class Scale(Affine):
    """Multiplies by constants."""

    #: Shaped as `bias` is.
    factor: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return x * self.factor

    def absolute(self, x: Tensor) -> Tensor:
        return x * self.factor.abs()

    def pull(self, rows: Tensor, shape: torch.Size) -> Tensor:
        return rows * self.factor

    def lipschitz(self, ones: Tensor, order: float) -> Tensor:
        return self.factor.abs().max()


@dataclass(frozen=True, eq=False)
class Reshape(Affine):
    shape: torch.Size

    def linear(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def pull(self, rows: Tensor, shape: torch.Size) -> Tensor:
        return rows.reshape(len(rows), *shape)


@dataclass(frozen=True, eq=False)
class Gather(Affine):
    """Each output is one input, or zero: a slice, a transposition, a broadcast or padding."""

    #: For each output, its input's flat position counted from 1, or else 0.
    sources: Tensor
    #: It is known that each of the output's channels is the whole input.
    repeats: bool = False

    def linear(self, x: Tensor) -> Tensor:
        return F.pad(x.flatten(1), (1, 0)).index_select(1, self.sources.flatten()).unflatten(1, self.sources.shape)

    def pull(self, rows: Tensor, shape: torch.Size) -> Tensor:
        spread = rows.new_zeros(len(rows), shape.numel() + 1)
        spread = spread.scatter_add(1, self.sources.flatten().expand(len(rows), -1), rows.flatten(1))
        return spread[:, 1:].unflatten(1, shape)


@dataclass(frozen=True, eq=False)
class Average(Affine):
    """A mean, sum or average pooling: any linear function without a negative weight."""

    function: Callable[[Tensor], Tensor]

    def linear(self, x: Tensor) -> Tensor:
        return self.function(x)

    def pull(self, rows: Tensor, shape: torch.Size) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = rows.new_zeros(len(rows), *shape).requires_grad_()
            return torch.autograd.grad(self.function(inputs), inputs, rows, create_graph=rows.requires_grad)[0]


@dataclass(frozen=True, eq=False)
class Weighted(Affine):
    """A convolution or a linear layer. The first dimension of `weight` is that of the output."""

    weight: Tensor

    @abstractmethod
    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """`Wx`, with other weights."""

    def linear(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight)

    def apply(self, x: Tensor) -> Tensor:
        return self.linear(x) if self.bias is None else self.linear(x).add_(self.bias)

    def absolute(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight.abs())

    def row_norms(self, factors: Tensor, order: float) -> Tensor:
        """At least the norm of each row of `W · diag(factors)`, given one input of factors that are not negative."""
        if order == math.inf:
            largest = self.weight.flatten(1).abs().amax(1) * factors.max()
            return largest.view(-1, *[1] * (self.weight.ndim - 2)).expand_as(self.linear(factors))
        powers = self.product(factors**order, self.weight.abs() ** order)
        return F.threshold(powers, 1e-30, 1e-30) ** (1 / order)  # the root's gradient is infinite at zero


@dataclass(frozen=True, eq=False)
class Linear(Weighted):
    """Reads its whole input, flattened."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.requires_grad and x.ndim == 4 and not x.is_contiguous():
            # Or else the gradient would come back channels first, and slow every elementwise step before this one.
            (x := x.view_as(x)).register_hook(channels_last)
        return F.linear(x.flatten(1), weight)

    def pull(self, rows: Tensor, shape: torch.Size) -> Tensor:
        return (rows @ self.weight).unflatten(1, shape)

    def lipschitz(self, ones: Tensor, order: float) -> Tensor:
        assert order == 2
        return spectral.of_matrices(self.weight)


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    slide: Slide
    groups: int = 1

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight, None, *self.slide[1:], self.groups)

    def pull(self, rows: Tensor, shape: torch.Size) -> Tensor:
        return conv2d_input((len(rows), *shape), self.weight, rows, *self.slide[1:], self.groups)

    def lipschitz(self, ones: Tensor, order: float) -> Tensor:
        assert order == 2
        outputs = self.linear(ones).shape[2:]
        return spectral.of_convolution(self.weight, self.slide.stride, self.slide.dilation, self.groups, outputs)


class Lines(NamedTuple):
    """`below · x + floor ≤ activation(x) ≤ above · x + ceiling`, between the bounds on each input x."""

    below: Tensor
    above: Tensor
    ceiling: Tensor
    floor: Tensor | None = None


class Activation(ABC):
    """A function that rises with each input, and so maps both ends of an interval."""

    #: At least its Lipschitz constant in L2.
    lipschitz = 1.0

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def lines(self, lower: Tensor, upper: Tensor) -> Lines:
        """CROWN's relaxation."""


@dataclass(frozen=True, eq=False)
class Relu(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return x.relu()

    def lines(self, lower: Tensor, upper: Tensor) -> Lines:
        """Below, the slope 1 if u > −l, or else 0. Above, the chord `u·(x − l) / (u − l)`."""
        low, high = lower.clamp_max(0), upper.relu()
        slope = high / (high - low).clamp_min(torch.finfo(low.dtype).tiny)
        return Lines((high > -low).to(lower.dtype), slope, -low * slope)


@dataclass(frozen=True, eq=False)
class Sigmoid(Activation):
    lipschitz = 0.25

    def apply(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def lines(self, lower: Tensor, upper: Tensor) -> Lines:
        """The line below is the mirror image of one above, since `sigmoid(x) = 1 − sigmoid(−x)`."""
        below, mirrored = self._above(-upper, -lower)
        return Lines(below, *self._above(lower, upper), 1 - mirrored)

    @staticmethod
    def _above(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """About the slope of the concave envelope in the middle, and the least intercept that is sound for it."""

        def chord(end: Tensor) -> Tensor:
            return ((end.sigmoid() - lower.sigmoid()) / (end - lower)).nan_to_num(0, 0, 0)

        middle, bend = (lower + upper) / 2, torch.zeros_like(lower).clamp(lower, upper)
        steepest = torch.stack([chord(bend.lerp(upper, 0.6**step)) for step in range(6)]).amax(0)
        tangent = middle.sigmoid() * (-middle).sigmoid()
        slope = torch.where((lower >= 0) | (tangent < chord(middle)), tangent, steepest).clamp(0, 0.25)
        # `sigmoid(x) − slope · x` is largest at an end, or where its concave half is level.
        # That is at 2·atanh √(1 − 4·slope), here in a form that does not round a tiny slope away.
        level = (2 * (1 - 4 * slope).sqrt().log1p() - (4 * slope).log()).clamp(lower, upper)
        return slope, torch.stack([x.sigmoid() - slope * x for x in (lower, level, upper)]).amax(0)


@dataclass(frozen=True, eq=False)
class MaxPool(Activation):
    slide: Slide
    ceil_mode: bool

    @property
    def lipschitz(self) -> float:  # type: ignore[override]
        """The root of the number of windows that can share an input."""
        return math.prod(math.ceil(self.slide.span(axis) / self.slide.stride[axis]) for axis in (0, 1)) ** 0.5

    def apply(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, *self.slide, self.ceil_mode)

    def lines(self, lower: Tensor, upper: Tensor) -> Lines:
        """Both lines follow the input with the largest lower bound, whose position in its channel `below` holds.

        Above is the chord of `max(that input, c)`. c is the largest upper bound of the window's other inputs, so the
        chord is exact when that input dominates.
        """
        low, leader = F.max_pool2d(lower, *self.slide, self.ceil_mode, return_indices=True)
        high = upper.flatten(2).gather(2, leader.flatten(2)).view_as(low)
        # Windows overlap, so a leader cannot be masked in place. No window holds two inputs of one colour.
        height, width = lower.shape[2:]
        period = self.slide.span(0), self.slide.span(1)
        cells = torch.arange(height * width, device=lower.device)
        colours = cells // width % period[0] * period[1] + cells % width % period[1]
        others, leading = low, colours[leader]
        for colour in range(period[0] * period[1]):
            masked = self.apply(upper.masked_fill((colours == colour).view(height, width), -math.inf))
            others = torch.where(leading == colour, masked, others)
        others = torch.maximum(others, low)
        slope = (high - others).clamp_min(0) / (high - low).clamp_min(torch.finfo(low.dtype).tiny)
        return Lines(leader, slope, others - slope * low)


@dataclass(frozen=True, eq=False)
class Nonexpansive:
    """A sort or an absolute value, which is 1-Lipschitz. Its form in ReLUs, which other bounds need, hides that."""

    apply: Callable[[Tensor], Tensor]


Operation = Affine | Activation | Sum | Nonexpansive
