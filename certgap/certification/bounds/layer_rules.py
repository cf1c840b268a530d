"""The closed table of layers that bounds can pass through, and what each does to a bound."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from certgap.errors import InputError
from certgap.networks import Normalize

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Affine:
    """`x ↦ Wx + b`, for a W that need not be written out."""

    apply: Map
    #: `x ↦ |W|x`, which maps half-widths.
    absolute: Map


@dataclass(frozen=True)
class Elementwise(Affine):
    """Scales and shifts each channel, or reshapes: every output depends on one input."""


@dataclass(frozen=True)
class Weighted(Affine):
    """A convolution or linear layer: `product(x, weight) + bias`."""

    product: Callable[[Tensor, Tensor], Tensor]
    #: `(rows, input shape) ↦ rows · W`.
    transposed: Callable[[Tensor, torch.Size], Tensor]
    layer: nn.Conv2d | nn.Linear


@dataclass(frozen=True)
class Relu:
    apply: Map = torch.relu


@dataclass(frozen=True)
class MaxPool:
    apply: nn.MaxPool2d


Layer = Affine | Relu | MaxPool


class Geometry(NamedTuple):
    """How a kernel slides, down and across."""

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    @classmethod
    def of(cls, layer: nn.Conv2d | nn.MaxPool2d) -> "Geometry":
        """As PyTorch reads it: a convolution's kernel is its weight's, and one number serves both axes."""
        kernel = layer.weight.shape[2:] if isinstance(layer, nn.Conv2d) else layer.kernel_size
        values: tuple[Any, ...] = (kernel, layer.stride or kernel, layer.padding, layer.dilation)
        return cls(*((value, value) if isinstance(value, Integral) else (value[0], value[-1]) for value in values))  # type: ignore[arg-type]

    def span(self, axis: int) -> int:
        """The pixels from the kernel's first tap to its last."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1


def _linear(layer: nn.Linear) -> Weighted:
    weight = layer.weight
    return Weighted(layer, lambda x: F.linear(x, weight.abs()), F.linear, lambda rows, _: rows @ weight, layer)


def _conv(layer: nn.Conv2d) -> Weighted:
    if layer.padding_mode != "zeros":
        raise InputError(f"bounds cannot pass through a Conv2d with padding_mode {layer.padding_mode!r}")
    geometry: dict[str, Any] = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    product = partial(F.conv2d, **geometry)

    def transposed(rows: Tensor, shape: torch.Size) -> Tensor:
        if isinstance(layer.padding, str):
            return transpose(lambda x: product(x, layer.weight), rows, shape)
        return conv2d_input((len(rows), *shape), layer.weight, rows, **geometry)

    return Weighted(layer, lambda x: product(x, layer.weight.abs()), product, transposed, layer)


def _batch_norm(layer: nn.BatchNorm1d | nn.BatchNorm2d) -> Elementwise:
    if layer.running_mean is None or layer.running_var is None:
        raise InputError(f"bounds cannot pass through a {type(layer).__name__} without running statistics")
    scale = (layer.running_var + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
    shift = (layer.bias if layer.affine else 0) - layer.running_mean.clone() * scale

    def channels(values: Tensor, x: Tensor) -> Tensor:
        return values.view(-1, *[1] * (x.ndim - 2))

    return Elementwise(lambda x: x * channels(scale, x) + channels(shift, x), lambda x: x * channels(scale.abs(), x))


def _normalize(layer: Normalize) -> Elementwise:
    if any(values.shape[-2:].numel() > 1 for values in (layer.mean, layer.std)):
        raise InputError("bounds cannot pass through a Normalize with more than one mean and std a channel")
    return Elementwise(layer, lambda x: x / layer.std.abs())


def _skip(_: nn.Module) -> None:
    """The identity in eval mode."""


_RULES: dict[type, Callable[[Any], Layer | None]] = {
    nn.Linear: _linear,
    nn.Conv2d: _conv,
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    Normalize: _normalize,
    nn.Flatten: lambda layer: Elementwise(layer, layer),
    nn.AvgPool2d: lambda layer: Affine(layer, lambda x: layer(x).abs()),  # its `divisor_override` may be negative
    nn.AdaptiveAvgPool2d: lambda layer: Affine(layer, layer),
    nn.ReLU: lambda _: Relu(),
    nn.MaxPool2d: MaxPool,
    nn.Dropout: _skip,
    nn.Dropout2d: _skip,
    nn.Identity: _skip,
}


def layers_of(network: nn.Module, name: str = "network") -> list[Layer]:
    """The rules for a network of nested `nn.Sequential`s. Any layer whose computation we do not know is refused."""
    kind = type(network)
    if network._forward_hooks or network._forward_pre_hooks or "forward" in vars(network):
        raise InputError(f"bounds cannot pass through {name} ({kind.__name__}): a hook or patch may change its output")
    if isinstance(network, nn.Sequential) and kind.forward is nn.Sequential.forward:
        # `named_children` would list a layer that is used twice only once.
        children = network._modules.items()
        return [layer for key, child in children if child is not None for layer in layers_of(child, f"{name}.{key}")]
    if kind not in _RULES:
        known = ", ".join(known.__name__ for known in _RULES)
        raise InputError(f"unsupported layer for bounds: {name} is a {kind.__name__}; use an nn.Sequential of {known}")
    return [layer] if (layer := _RULES[kind](network)) else []


def transpose(apply: Map, rows: Tensor, shape: torch.Size) -> Tensor:
    """`rows · W` for any affine map on inputs of `shape`."""
    with torch.enable_grad():
        inputs = rows.new_zeros(len(rows), *shape).requires_grad_()
        return torch.autograd.grad(apply(inputs), inputs, rows)[0]
