"""From a network to its graph: one table from PyTorch's operators to the operations that have rules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification.bounds.graph import Builder, Graph
from certgap.certification.bounds.operations import (
    Average,
    Conv,
    Gather,
    MaxPool,
    Nonexpansive,
    Operation,
    Relu,
    Reshape,
    Scale,
    Sigmoid,
    Slide,
    Sum,
)
from certgap.certification.bounds.recording import Call, Recording, View, leaves, mapped, record
from certgap.errors import InputError
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import check_finite

#: Tables of positions on a device, by their values on the host.
Uploads = dict[Any, Tensor]
#: Means and variances to take in place of a batch norm's running ones, by the `id` of its running mean.
Statistics = dict[int, tuple[Tensor, Tensor]]


def trace(network: nn.Module, image: Tensor, relus: bool = True) -> Graph:
    """The graph of a network in eval mode, on images like this batch of one. It shares the network's weights.

    With `relus`, sorts and absolute values are written in ReLUs, so that no operation is `Nonexpansive`.

    Raises:
        InputError: The logits depend on an operation without a rule. The message names it and its line.
    """
    return translate(record(network, image), image, {}, relus, {})


def translate(recording: Recording, image: Tensor, uploads: Uploads, relus: bool, statistics: Statistics) -> Graph:
    """The graph of a recording on this image. With the same `uploads` again, a GPU need not wait for the host."""
    needed, calls, differentiable = {recording.logits.call}, recording.calls, torch.is_grad_enabled()
    for call in reversed(calls):
        needed.update(view.call for view in (call.views if call in needed else ()))
    translator = _Translator(calls[0], image, uploads, relus, statistics)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):  # so that training can use uploads
            for call in filter(needed.__contains__, calls[1:]):
                translator.translate(call)
            logits = translator.value(recording.logits)
    except _NoRuleError as error:
        raise (error.call or call).place.refusal(error.what, recording.network) from None
    return translator.builder.graph(translator.builder.reshape(logits.node, [logits.shape.numel()]))


@torch.no_grad()
def check(graph: Graph, network: nn.Module, sample: Tensor) -> None:
    """Refuse a graph that does not give the network's own logits, on the sample and on noise.

    A network in float64 stands for one in float32, whose logits the graph must give too.
    """
    noise = torch.rand(4, *sample.shape[1:], generator=torch.Generator().manual_seed(0))
    images = torch.cat([sample, noise.to(sample)])
    with true_float32(images.device):
        found = graph.values(images)[-1]
        if not _agree(found, network(images.clone())):
            raise InputError(
                "bounds cannot pass through this network: the operations that it applies to one image do not give its "
                "logits for others. Does it depend on the batch, or keep a state between calls?"
            )
        if images.dtype == torch.float64:
            trace(rough := frozen_copy(network), images[:1].float(), relus=False)  # autocast, for one, spares float64
            if not _agree(found, rough(images.float())):
                raise InputError("bounds work in float64, where this network gives other logits than in float32")


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Equal far above the rounding of `expected`'s type. Constants of the network's may be float32 in any case."""
    check_finite(expected.isfinite().all())
    tolerance = max(4 * torch.finfo(expected.dtype).eps ** 0.5, 1e-6) * (expected.abs().max() + 1e-2)
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance)


class _NoRuleError(Exception):
    def __init__(self, what: str, call: Call | None = None) -> None:
        self.what, self.call = what, call


class _Value(NamedTuple):
    """A node, and the shape in which the network sees its output. That includes the batch of one, if it has any."""

    node: int
    shape: torch.Size


_Operand = Any  # a `_Value`, a constant tensor or a number


def _body(shape: Sequence[int]) -> torch.Size:
    """The shape of a node."""
    return torch.Size(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape or [1])


def _positions(shape: torch.Size, first: int = 1) -> Tensor:
    """Flat positions, counted from 1. They are floats, which every operator takes."""
    return torch.arange(first, first + shape.numel(), dtype=torch.float64, device="cpu").view(shape)


def _pair(values: Any) -> tuple[int, int]:
    return (values, values) if isinstance(values, int) else (values[0], values[-1])


class _Translator:
    """Each rule takes the operator's own arguments."""

    def __init__(self, source: Call, image: Tensor, uploads: Uploads, relus: bool, statistics: Statistics) -> None:
        self.builder, self.image, self.uploads = Builder(image.shape[1:]), image, uploads
        self.values, self.call = {source: _Value(0, image.shape)}, source
        self.relus, self.statistics = relus, statistics
        #: For the node of each `Gather`, the value that it reads, and its flat sources.
        self.gathered: dict[int, tuple[_Value, Tensor]] = {}
        #: What has been sorted. The maximum and the minimum of one pair are then two parts of one node.
        self.sorted: dict[tuple[int, torch.Size, bytes], _Value] = {}
        #: For maps that were padded with zeros, the maps before, and the zeros on the left, right, top and bottom.
        self.padded: dict[_Value, tuple[_Value, Sequence[int]]] = {}

    @property
    def shape(self) -> torch.Size:
        """That of the present call's result."""
        return self.call.result.shape

    def translate(self, call: Call) -> None:
        if isinstance(call.operator, str):
            raise _NoRuleError(call.operator)
        self.call, name = call, call.operator.overloadpacket.__name__.strip("_")
        if name not in _RULES:
            raise _NoRuleError(f"`{name}`")
        if call.result.dtype not in (torch.float32, torch.float64, self.image.dtype):
            raise _NoRuleError(f"`{name}` in {call.result.dtype}")
        args = mapped(View, self.value, call.args)
        kwargs = {key: mapped(View, self.value, value) for key, value in call.kwargs.items()}
        self.values[call] = self.reshape(_RULES[name](self, *args, **kwargs), self.shape)

    def value(self, view: View) -> _Value:
        whole, written, read = self.values[view.call], view.call.result, view.strided
        if read == written:
            return whole
        ends = (s.offset + sum((n - 1) * step for n, step in zip(*s[:2], strict=True)) for s in (written, read))
        memory = torch.zeros(max(ends) + 1, dtype=torch.float64, device="cpu")
        memory.as_strided(*written[:3]).copy_(_positions(written.shape))
        sources = memory.as_strided(*read[:3])
        if read.dtype != written.dtype:
            raise _NoRuleError(f"a view as {read.dtype}", view.call)
        if not sources.all():
            raise _NoRuleError("a change in place of part of a tensor", view.call)
        return self.gather(whole, sources)

    def append(self, operation: Operation, *inputs: _Value, shape: torch.Size | None = None) -> _Value:
        shape = inputs[0].shape if shape is None else shape
        return _Value(self.builder.add(operation, [x.node for x in inputs], _body(shape)), shape)

    def reshape(self, x: _Value, shape: Sequence[int]) -> _Value:
        return _Value(self.builder.reshape(x.node, _body(shape)), torch.Size(shape))

    def origin(self, x: _Value) -> tuple[_Value, Tensor]:
        """The value of which x is a rearrangement, and the positions there of x's values, in x's shape."""
        operation, inputs, _ = self.builder.nodes[x.node]
        node = inputs[0] if isinstance(operation, Reshape) else x.node
        root, sources = self.gathered.get(node) or (_Value(node, self.builder.nodes[node].shape), _positions(x.shape))
        return root, sources.reshape(x.shape)

    def gather(self, x: _Value, sources: Tensor) -> _Value:
        root, earlier = self.origin(x)
        if not torch.equal(earlier, _positions(x.shape)) or x.shape.numel() != root.shape.numel():
            x, sources = root, F.pad(earlier.flatten(), (1, 0))[sources.long()]
        if torch.equal(sources.flatten(), _positions(x.shape).flatten()):
            return self.reshape(x, sources.shape)
        places = sources.reshape(_body(sources.shape))
        whole = places.shape[1:].numel() == x.shape.numel()
        repeats = whole and bool((places.reshape(len(places), -1) == _positions(x.shape).flatten()).all())
        moved = self.append(Gather(self.upload(places), repeats), x, shape=sources.shape)
        self.gathered[moved.node] = root, sources
        return moved

    def upload(self, sources: Tensor) -> Tensor:
        if (key := (sources.shape, sources.numpy().tobytes(), self.image.device)) not in self.uploads:
            self.uploads[key] = sources.long().contiguous().to(self.image.device)
        return self.uploads[key]

    def broadcast(self, x: _Value) -> _Value:
        return x if x.shape == self.shape else self.gather(x, _positions(x.shape).expand(self.shape))

    def constant(self, value: _Operand, shape: torch.Size) -> Tensor:
        """A number or a tensor that broadcasts to `shape`, in the dimensions of that shape's node."""
        if isinstance(value, _Value):
            raise _NoRuleError(f"`{self.call.operator.overloadpacket.__name__}` of two values that depend on the image")
        tensor = value.to(self.image) if isinstance(value, Tensor) else self.image.new_full((), value)
        dimensions = len(_body(shape))
        return tensor.reshape(([1] * dimensions + list(tensor.shape))[-dimensions:])

    def scale(self, x: _Value, factor: _Operand, bias: _Operand = None) -> _Value:
        shift = None if bias is None else self.constant(bias, x.shape)
        times = None if isinstance(factor, int | float) and factor == 1 else self.constant(factor, x.shape)
        return _Value(self.builder.scale(x.node, times, shift), x.shape)

    def weighted_sum(self, *terms: tuple[_Operand, float]) -> _Value:
        (x, weight), (other, other_weight) = sorted(terms, key=lambda term: not isinstance(term[0], _Value))
        if not isinstance(other, _Value):
            shift = other if other_weight == 1 else self.constant(other, self.shape) * other_weight
            return self.scale(self.broadcast(x), weight, shift)
        return self.append(Sum(), *(self.broadcast(y if w == 1 else self.scale(y, w)) for y, w in terms))

    def add(self, x: _Operand, other: _Operand, alpha: float = 1) -> _Value:
        return self.weighted_sum((x, 1), (other, alpha))

    def mul(self, x: _Operand, other: _Operand) -> _Value:
        x, other = (x, other) if isinstance(x, _Value) else (other, x)
        return self.scale(self.broadcast(x), other)

    def div(self, x: _Operand, other: _Operand, rounding_mode: str | None = None) -> _Value:
        if isinstance(other, _Value) or rounding_mode:
            raise _NoRuleError("a division that rounds, or by a value that depends on the image")
        return self.scale(self.broadcast(x), 1 / self.constant(other, self.shape))

    def mm(self, left: _Operand, right: _Operand) -> _Value:
        """A product of matrices, of a matrix and a vector, or of two stacks of matrices."""
        x, weight = (left, right) if isinstance(left, _Value) else (right, left)
        if isinstance(weight, _Value):
            raise _NoRuleError("a product of two values that depend on the image")
        weight = weight[None] if weight.ndim == 1 else weight.mT if x is left else weight
        if x.shape.numel() == weight.shape[-1]:
            weight = weight.flatten(0, -2)
            return self.reshape(_Value(self.builder.linear(x.node, weight), weight.shape[:1]), self.shape)
        # Several vectors are the pixels of a map, under a 1 × 1 convolution with a group for each matrix of a stack.
        columns = self.gather(x, _positions(x.shape).mT) if x is left else x
        pixels = self.reshape(columns, (1, columns.shape[:-1].numel(), columns.shape[-1], 1))
        kernel, shape = weight.flatten(0, -2)[..., None, None], torch.Size([*weight.shape[:-1], columns.shape[-1]])
        conv = Conv(kernel, Slide((1, 1), (1, 1), (0, 0), (1, 1)), weight.shape[:-2].numel())
        result = self.append(conv, pixels, shape=torch.Size([1, len(kernel), shape[-1], 1]))
        return self.gather(result, _positions(shape).mT if x is left else _positions(shape))

    def addmm(self, bias: _Operand, left: _Operand, right: _Operand, beta: float = 1, alpha: float = 1) -> _Value:
        if not any(isinstance(operand, _Value) for operand in (left, right)):
            return self.weighted_sum((bias, beta), (left @ right, alpha))
        return self.weighted_sum((bias, beta), (self.mm(left, right), alpha))

    def maps(self, x: _Value) -> _Value:
        """x as a batch of one stack of maps, for an operation on each map."""
        return self.reshape(x, (1, x.shape[:-2].numel(), *x.shape[-2:]))

    def convolution(self, x: _Operand, weight: _Operand, bias: _Operand, *settings: Any) -> _Value:
        *slide, transposed, _, groups = settings[:6]
        if isinstance(weight, _Value) or isinstance(bias, _Value):
            raise _NoRuleError("a convolution whose weights depend on the image")
        if transposed or weight.ndim != 4 or x.shape[0] != 1:
            raise _NoRuleError("a convolution that is transposed, not in 2D, or on several parts of an image")
        shift = None if bias is None else bias.view(-1, 1, 1)
        conv = Conv(weight, Slide(*map(_pair, (weight.shape[2:], *slide))), groups, bias=shift)
        if x not in self.padded or conv.slide.stride != (1, 1):
            return _Value(self.builder.conv(x.node, conv, self.shape[1:]), self.shape)
        # As for `padding="same"` with an even kernel. Wider padding and a crop leave nothing in the way of the folds.
        (x, (left, right, top, bottom)), (height, width) = self.padded[x], self.shape[2:]
        down, across = max(top, bottom), max(left, right)
        wide = conv.slide._replace(padding=(conv.slide.padding[0] + down, conv.slide.padding[1] + across))
        shape = torch.Size([*self.shape[:2], height + abs(top - bottom), width + abs(left - right)])
        wider = _Value(self.builder.conv(x.node, replace(conv, slide=wide), shape[1:]), shape)
        return self.gather(wider, _positions(shape).narrow(2, down - top, height).narrow(3, across - left, width))

    def batch_norm(self, x: _Value, *settings: Any) -> _Value:
        weight, bias, mean, variance, training, _, eps = settings
        if training or any(isinstance(setting, _Value) for setting in settings):
            raise _NoRuleError("batch norm without running statistics")
        mean, variance = self.statistics.get(id(mean), (mean, variance))
        factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift, channels = (0 if bias is None else bias) - mean.clone() * factor, (-1, *[1] * (len(x.shape) - 2))
        return self.scale(x, factor.view(channels), shift.view(channels))

    def leaky_relu(self, x: _Value, slope: _Operand = 0.01) -> _Value:
        """`slope · x + (1 − slope) · relu(x)`."""
        leak = self.append(Scale(factor := self.constant(slope, x.shape)), x)
        return self.append(Sum(), leak, self.append(Scale(1 - factor), self.append(Relu(), x)))

    def clamp(self, x: _Value, low: _Operand = None, high: _Operand = None) -> _Value:
        """`max(x, low) = low + relu(x − low)`, and then `min(x, high) = high − relu(high − x)`."""
        if isinstance(low, _Value) or isinstance(high, _Value):
            raise _NoRuleError("`clamp` to a limit that depends on the image")
        for limit, sign in ((low, 1), (high, -1)):
            if isinstance(limit, Tensor) or limit not in (None, -sign * math.inf):
                limit = self.constant(limit, self.shape)
                x = self.scale(self.append(Relu(), self.scale(self.broadcast(x), sign, -sign * limit)), sign, limit)
        return x

    def max_pool(
        self, x: _Value, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> _Value:
        pool, x = MaxPool(Slide(*map(_pair, (kernel, stride or kernel, padding, dilation))), ceil_mode), self.maps(x)
        return self.append(pool, x, shape=x.shape[:2] + self.shape[-2:])

    def average_pool(self, x: _Value, *settings: Any) -> _Value:
        if len(settings) == 6 and (settings[-1] or 0) < 0:  # a negative `divisor_override`
            return self.scale(self.average_pool(x, *settings[:-1], -settings[-1]), -1)
        operator, x = self.call.operator, self.maps(x)
        return self.append(Average(lambda maps: operator(maps, *settings)), x, shape=x.shape[:2] + self.shape[-2:])

    def total(self, x: _Value, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> _Value:
        """A sum or a mean."""
        function, after = self.call.operator.overloadpacket, _body(self.shape)
        inner = [dim % max(len(x.shape), 1) + 1 for dim in dims or range(len(x.shape))]
        if not inner:
            return x
        average = Average(lambda batch: function(batch.reshape(-1, *x.shape), inner).reshape(-1, *after))
        return self.append(average, x, shape=self.shape)

    def rearrange(self, x: _Operand, *settings: Any, **keywords: Any) -> _Value:
        """Any operator that only moves values: run on their positions, it tells where each one goes."""
        if leaves(_Value, (*settings, *keywords.values())):
            raise _NoRuleError("an index that depends on the image")
        return self.gather(
            x, self.call.operator(_positions(x.shape), *mapped(Tensor, Tensor.cpu, settings), **keywords)
        )

    def pad(self, x: _Value, sizes: Sequence[int], fill: float = 0) -> _Value:
        sources = self.call.operator(_positions(x.shape), sizes)
        padded, sides = self.gather(x, sources), [*sizes, 0, 0, 0, 0]
        if fill:
            return self.scale(padded, 1, (self.upload(sources) == 0).to(self.image) * fill)
        if len(x.shape) == 4 and min(sides) >= 0 and not any(sides[4:]):
            self.padded[padded] = x, sides[:4]
        return padded

    def cat(self, parts: Sequence[_Operand], dim: int = 0) -> _Value:
        return self.joined(parts, self.call.operator.overloadpacket, dim)

    def joined(self, parts: Sequence[_Operand], join: Callable[..., Tensor], dim: int) -> _Value:
        """The sum of the parts, each padded with zeros to its place. Parts of one value are a rearrangement of it."""
        origins = [self.origin(part) for part in parts if isinstance(part, _Value)]
        if len(origins) == len(parts) and len({root for root, _ in origins}) == 1:
            return self.gather(origins[0][0], join([sources for _, sources in origins], dim))
        blanks = [0 * _positions(part.shape) for part in parts]
        placed = [
            self.gather(part, join([*blanks[:number], _positions(part.shape), *blanks[number + 1 :]], dim))
            for number, part in enumerate(parts)
            if isinstance(part, _Value) and part.shape.numel()
        ]
        joined = reduce(lambda first, second: self.append(Sum(), first, second), placed)
        if not leaves(Tensor, parts):
            return joined
        constants = [self.image.new_zeros(part.shape) if isinstance(part, _Value) else part for part in parts]
        return self.scale(joined, 1, join(constants, dim))

    def ranked(self, x: _Value, dim: int, ranks: Callable[[Tensor], Tensor]) -> _Value:
        """x sorted along `dim`. `ranks` picks from the result, whose first dimension is then `dim`, rising."""
        if not x.shape:
            return x
        places = _positions(x.shape).movedim(dim, 0)
        groups = self.gather(x, places.reshape(1, len(places), -1))
        root, sources = self.origin(groups)
        if (key := (root.node, groups.shape, sources.sort(1).values.numpy().tobytes())) not in self.sorted:
            self.sorted[key] = self.sorted_columns(groups)
        return self.gather(self.sorted[key], ranks(_positions(places.shape)))

    def sorted_columns(self, x: _Value) -> _Value:
        """In ReLUs, a pair (a, b) becomes `(a − r, b + r)`, with `r = relu(a − b)`."""
        if not self.relus:
            return self.append(Nonexpansive(lambda groups: groups.sort(1).values), x)
        if x.shape[1] != 2:
            raise _NoRuleError(f"`{self.call.operator.overloadpacket.__name__}` of {x.shape[1]} values")
        first, second = (self.gather(x, _positions(x.shape)[:, row : row + 1]) for row in (0, 1))
        excess = self.append(Relu(), self.append(Sum(), first, self.scale(second, -1)))
        signs = torch.arange(-1, 2, 2, device=self.image.device)[:, None]
        return self.append(Sum(), x, self.scale(self.gather(excess, _positions(excess.shape).expand(x.shape)), signs))

    def sort(self, x: _Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> _Value:
        return self.ranked(x, dim, lambda rising: (rising.flip(0) if descending else rising).movedim(0, dim))

    def extreme(self, rank: int, x: _Operand, other: _Operand = None, keepdim: bool = False) -> _Value:
        """The least (rank 0) or the largest (−1) of two operands, or along the one dimension that `other` names."""
        if isinstance(other, _Value | Tensor):
            x, other = (x, other) if isinstance(x, _Value) else (other, x)
            if isinstance(other, Tensor):
                return self.clamp(x, other) if rank else self.clamp(x, None, other)
            x, other = self.joined([self.broadcast(x), self.broadcast(other)], torch.stack, 0), 0
        if len(dims := leaves(int, [other])) != 1:
            raise _NoRuleError(f"`{self.call.operator.overloadpacket.__name__}` over several dimensions")
        return self.ranked(x, dims[0], lambda rising: rising[rank])

    def abs(self, x: _Value) -> _Value:
        return self.leaky_relu(x, -1) if self.relus else self.append(Nonexpansive(torch.abs), x)


_T = _Translator
_MOVES = ("flip", "roll", "repeat", "index_select", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
_MOVES_IN_MAPS = ("reflection_pad2d", "replication_pad2d", "upsample_nearest2d")
#: By the name of the ATen operator, without underscores at its ends. A view of a tensor needs no rule.
_RULES: dict[str, Callable[..., _Value]] = {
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
