"""One table from PyTorch's operators to the operations that bounds pass through."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgap.certification.bounds.operations import (
    Average,
    Conv,
    MaxPool,
    Nonexpansive,
    Relu,
    Scale,
    Sigmoid,
    Slide,
    Sum,
)
from certgap.certification.bounds.recording import Call, View, leaves, mapped
from certgap.certification.bounds.values import NoRuleError, Operand, Uploads, Value, Values, node_shape, positions

#: Means and variances to take in place of a batch norm's running ones, by the `id` of its running mean.
Statistics = dict[int, tuple[Tensor, Tensor]]


def _pair(values: Any) -> tuple[int, int]:
    return (values, values) if isinstance(values, int) else (values[0], values[-1])


class Translator(Values):
    """Each rule takes the operator's own arguments."""

    def __init__(self, source: Call, image: Tensor, uploads: Uploads, relus: bool, statistics: Statistics) -> None:
        super().__init__(source, image, uploads)
        self.relus, self.statistics = relus, statistics
        #: What has been sorted. The maximum and the minimum of one pair are then two parts of one node.
        self.sorted: dict[tuple[int, torch.Size, bytes], Value] = {}
        #: For maps that were padded with zeros, the maps before, and the zeros on the left, right, top and bottom.
        self.padded: dict[Value, tuple[Value, Sequence[int]]] = {}

    def translate(self, call: Call) -> None:
        if isinstance(call.operator, str):
            raise NoRuleError(call.operator)
        self.call, name = call, call.operator.overloadpacket.__name__.strip("_")
        if name not in _RULES:
            raise NoRuleError(f"`{name}`")
        if call.result.dtype not in (torch.float32, torch.float64, self.image.dtype):
            raise NoRuleError(f"`{name}` in {call.result.dtype}")
        args = mapped(View, self.value, call.args)
        kwargs = {key: mapped(View, self.value, value) for key, value in call.kwargs.items()}
        self.values[call] = self.reshape(_RULES[name](self, *args, **kwargs), self.shape)

    def weighted_sum(self, *terms: tuple[Operand, float]) -> Value:
        (x, weight), (other, other_weight) = sorted(terms, key=lambda term: not isinstance(term[0], Value))
        if not isinstance(other, Value):
            shift = other if other_weight == 1 else self.constant(other, self.shape) * other_weight
            return self.scale(self.broadcast(x), weight, shift)
        return self.append(Sum(), *(self.broadcast(y if w == 1 else self.scale(y, w)) for y, w in terms))

    def add(self, x: Operand, other: Operand, alpha: float = 1) -> Value:
        return self.weighted_sum((x, 1), (other, alpha))

    def mul(self, x: Operand, other: Operand) -> Value:
        x, other = (x, other) if isinstance(x, Value) else (other, x)
        return self.scale(self.broadcast(x), other)

    def div(self, x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
        if isinstance(other, Value) or rounding_mode:
            raise NoRuleError("a division that rounds, or by a value that depends on the image")
        return self.scale(self.broadcast(x), 1 / self.constant(other, self.shape))

    def mm(self, left: Operand, right: Operand) -> Value:
        """A product of matrices, of a matrix and a vector, or of two stacks of matrices."""
        x, weight = (left, right) if isinstance(left, Value) else (right, left)
        if isinstance(weight, Value):
            raise NoRuleError("a product of two values that depend on the image")
        weight = weight[None] if weight.ndim == 1 else weight.mT if x is left else weight
        if x.shape.numel() == weight.shape[-1]:
            weight = weight.flatten(0, -2)
            return self.reshape(Value(self.builder.linear(x.node, weight), weight.shape[:1]), self.shape)
        # Several vectors are the pixels of a map, under a 1 × 1 convolution with a group for each matrix of a stack.
        columns = self.gather(x, positions(x.shape).mT) if x is left else x
        pixels = self.reshape(columns, (1, columns.shape[:-1].numel(), columns.shape[-1], 1))
        kernel, shape = weight.flatten(0, -2)[..., None, None], torch.Size([*weight.shape[:-1], columns.shape[-1]])
        conv = Conv(kernel, Slide((1, 1), (1, 1), (0, 0), (1, 1)), weight.shape[:-2].numel())
        result = self.append(conv, pixels, shape=torch.Size([1, len(kernel), shape[-1], 1]))
        return self.gather(result, positions(shape).mT if x is left else positions(shape))

    def addmm(self, bias: Operand, left: Operand, right: Operand, beta: float = 1, alpha: float = 1) -> Value:
        if not any(isinstance(operand, Value) for operand in (left, right)):
            return self.weighted_sum((bias, beta), (left @ right, alpha))
        return self.weighted_sum((bias, beta), (self.mm(left, right), alpha))

    def maps(self, x: Value) -> Value:
        """x as a batch of one stack of maps, for an operation on each map."""
        return self.reshape(x, (1, x.shape[:-2].numel(), *x.shape[-2:]))

    def convolution(self, x: Operand, weight: Operand, bias: Operand, *settings: Any) -> Value:
        *slide, transposed, _, groups = settings[:6]
        if isinstance(weight, Value) or isinstance(bias, Value):
            raise NoRuleError("a convolution whose weights depend on the image")
        if transposed or weight.ndim != 4 or x.shape[0] != 1:
            raise NoRuleError("a convolution that is transposed, not in 2D, or on several parts of an image")
        shift = None if bias is None else bias.view(-1, 1, 1)
        conv = Conv(weight, Slide(*map(_pair, (weight.shape[2:], *slide))), groups, bias=shift)
        if x not in self.padded or conv.slide.stride != (1, 1):
            return Value(self.builder.conv(x.node, conv, self.shape[1:]), self.shape)
        # As for `padding="same"` with an even kernel. Wider padding and a crop leave nothing in the way of the folds.
        (x, (left, right, top, bottom)), (height, width) = self.padded[x], self.shape[2:]
        down, across = max(top, bottom), max(left, right)
        wide = conv.slide._replace(padding=(conv.slide.padding[0] + down, conv.slide.padding[1] + across))
        shape = torch.Size([*self.shape[:2], height + abs(top - bottom), width + abs(left - right)])
        wider = Value(self.builder.conv(x.node, replace(conv, slide=wide), shape[1:]), shape)
        return self.gather(wider, positions(shape).narrow(2, down - top, height).narrow(3, across - left, width))

    def batch_norm(self, x: Value, *settings: Any) -> Value:
        weight, bias, mean, variance, training, _, eps = settings
        if training or any(isinstance(setting, Value) for setting in settings):
            raise NoRuleError("batch norm without running statistics")
        mean, variance = self.statistics.get(id(mean), (mean, variance))
        factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift, channels = (0 if bias is None else bias) - mean.clone() * factor, (-1, *[1] * (len(x.shape) - 2))
        return self.scale(x, factor.view(channels), shift.view(channels))

    def leaky_relu(self, x: Value, slope: Operand = 0.01) -> Value:
        """`slope · x + (1 − slope) · relu(x)`."""
        leak = self.append(Scale(factor := self.constant(slope, x.shape)), x)
        return self.append(Sum(), leak, self.append(Scale(1 - factor), self.append(Relu(), x)))

    def clamp(self, x: Value, low: Operand = None, high: Operand = None) -> Value:
        """`max(x, low) = low + relu(x − low)`, and then `min(x, high) = high − relu(high − x)`."""
        if isinstance(low, Value) or isinstance(high, Value):
            raise NoRuleError("`clamp` to a limit that depends on the image")
        for limit, sign in ((low, 1), (high, -1)):
            if isinstance(limit, Tensor) or limit not in (None, -sign * math.inf):
                limit = self.constant(limit, self.shape)
                x = self.scale(self.append(Relu(), self.scale(self.broadcast(x), sign, -sign * limit)), sign, limit)
        return x

    def max_pool(
        self, x: Value, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> Value:
        pool, x = MaxPool(Slide(*map(_pair, (kernel, stride or kernel, padding, dilation))), ceil_mode), self.maps(x)
        return self.append(pool, x, shape=x.shape[:2] + self.shape[-2:])

    def average_pool(self, x: Value, *settings: Any) -> Value:
        if len(settings) == 6 and (settings[-1] or 0) < 0:  # a negative `divisor_override`
            return self.scale(self.average_pool(x, *settings[:-1], -settings[-1]), -1)
        operator, x = self.call.operator, self.maps(x)
        return self.append(Average(lambda maps: operator(maps, *settings)), x, shape=x.shape[:2] + self.shape[-2:])

    def total(self, x: Value, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Value:
        """A sum or a mean."""
        function, after = self.call.operator.overloadpacket, node_shape(self.shape)
        inner = [dim % max(len(x.shape), 1) + 1 for dim in dims or range(len(x.shape))]
        if not inner:
            return x
        average = Average(lambda batch: function(batch.reshape(-1, *x.shape), inner).reshape(-1, *after))
        return self.append(average, x, shape=self.shape)

    def rearrange(self, x: Operand, *settings: Any, **keywords: Any) -> Value:
        """Any operator that only moves values: run on their positions, it tells where each one goes."""
        if leaves(Value, (*settings, *keywords.values())):
            raise NoRuleError("an index that depends on the image")
        return self.gather(x, self.call.operator(positions(x.shape), *mapped(Tensor, Tensor.cpu, settings), **keywords))

    def pad(self, x: Value, sizes: Sequence[int], fill: float = 0) -> Value:
        sources = self.call.operator(positions(x.shape), sizes)
        padded, sides = self.gather(x, sources), [*sizes, 0, 0, 0, 0]
        if fill:
            return self.scale(padded, 1, (self.upload(sources) == 0).to(self.image) * fill)
        if len(x.shape) == 4 and min(sides) >= 0 and not any(sides[4:]):
            self.padded[padded] = x, sides[:4]
        return padded

    def cat(self, parts: Sequence[Operand], dim: int = 0) -> Value:
        return self.joined(parts, self.call.operator.overloadpacket, dim)

    def ranked(self, x: Value, dim: int, ranks: Callable[[Tensor], Tensor]) -> Value:
        """x sorted along `dim`. `ranks` picks from the result, whose first dimension is then `dim`, rising."""
        if not x.shape:
            return x
        places = positions(x.shape).movedim(dim, 0)
        groups = self.gather(x, places.reshape(1, len(places), -1))
        root, sources = self.origin(groups)
        if (key := (root.node, groups.shape, sources.sort(1).values.numpy().tobytes())) not in self.sorted:
            self.sorted[key] = self.sorted_columns(groups)
        return self.gather(self.sorted[key], ranks(positions(places.shape)))

    def sorted_columns(self, x: Value) -> Value:
        """In ReLUs, a pair (a, b) becomes `(a − r, b + r)`, with `r = relu(a − b)`."""
        if not self.relus:
            return self.append(Nonexpansive(lambda groups: groups.sort(1).values), x)
        if x.shape[1] != 2:
            raise NoRuleError(f"`{self.call.operator.overloadpacket.__name__}` of {x.shape[1]} values")
        first, second = (self.gather(x, positions(x.shape)[:, row : row + 1]) for row in (0, 1))
        excess = self.append(Relu(), self.append(Sum(), first, self.scale(second, -1)))
        signs = torch.arange(-1, 2, 2, device=self.image.device)[:, None]
        return self.append(Sum(), x, self.scale(self.gather(excess, positions(excess.shape).expand(x.shape)), signs))

    def sort(self, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Value:
        return self.ranked(x, dim, lambda rising: (rising.flip(0) if descending else rising).movedim(0, dim))

    def extreme(self, rank: int, x: Operand, other: Operand = None, keepdim: bool = False) -> Value:
        """The least (rank 0) or the largest (−1) of two operands, or along the one dimension that `other` names."""
        if isinstance(other, Value | Tensor):
            x, other = (x, other) if isinstance(x, Value) else (other, x)
            if isinstance(other, Tensor):
                return self.clamp(x, other) if rank else self.clamp(x, None, other)
            x, other = self.joined([self.broadcast(x), self.broadcast(other)], torch.stack, 0), 0
        if len(dims := leaves(int, [other])) != 1:
            raise NoRuleError(f"`{self.call.operator.overloadpacket.__name__}` over several dimensions")
        return self.ranked(x, dims[0], lambda rising: rising[rank])

    def abs(self, x: Value) -> Value:
        return self.leaky_relu(x, -1) if self.relus else self.append(Nonexpansive(torch.abs), x)


_T = Translator
_MOVES = ("flip", "roll", "repeat", "index_select", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
_MOVES_IN_MAPS = ("reflection_pad2d", "replication_pad2d", "upsample_nearest2d")
#: By the name of the ATen operator, without underscores at its ends. A view of a tensor needs no rule.
_RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("clone", "to_copy"), lambda t, x, **_: x),
    **dict.fromkeys(("index", *_MOVES, *_MOVES_IN_MAPS), _T.rearrange),
    "constant_pad_nd": _T.pad,
    **dict.fromkeys(("cat", "stack"), _T.cat),
    "add": _T.add,
    "sub": lambda t, x, other, alpha=1: t.add(x, other, -alpha),
    "rsub": lambda t, x, other, alpha=1: t.add(other, x, -alpha),
    "neg": lambda t, x: t.scale(x, -1),
    "mul": _T.mul,
    "div": _T.div,
    **dict.fromkeys(("mm", "mv", "bmm"), _T.mm),
    "addmm": _T.addmm,
    "convolution": _T.convolution,
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _T.batch_norm),
    **dict.fromkeys(("mean", "sum"), _T.total),
    **dict.fromkeys(("avg_pool2d", "adaptive_avg_pool2d"), _T.average_pool),
    **dict.fromkeys(("max_pool2d", "max_pool2d_with_indices"), _T.max_pool),
    "relu": lambda t, x: t.append(Relu(), x),
    **dict.fromkeys(("leaky_relu", "prelu_kernel"), _T.leaky_relu),
    **dict.fromkeys(("clamp", "clamp_min"), _T.clamp),
    "clamp_max": lambda t, x, high: t.clamp(x, None, high),
    "hardtanh": lambda t, x, low=-1, high=1: t.clamp(x, low, high),
    **dict.fromkeys(("minimum", "min", "amin"), lambda t, *args: t.extreme(0, *args)),
    **dict.fromkeys(("maximum", "max", "amax"), lambda t, *args: t.extreme(-1, *args)),
    "sort": _T.sort,
    "abs": _T.abs,
    "sigmoid": lambda t, x: t.append(Sigmoid(), x),
    "tanh": lambda t, x: t.scale(t.append(Sigmoid(), t.scale(x, 2)), 2, -1),
}
