"""Layers that are 1-Lipschitz in L2 by construction.

No certificate rests on that: the `Lipschitz` certifier bounds the norms of the weights that come out. PyTorch's own
parametrisations do not serve here, since they cannot be pickled, as spawning a process needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

#: Keeps a factorisation or a root from failing in float32, and can only shrink a layer's norm.
RIDGE = 1e-5


class MaxMin(nn.Module):
    """Sorts each channel of the first half with its twin in the second (Anil et al., 2019, arXiv:1811.05381)."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], 1)


class FirstValues(nn.Module):
    """Keeps the first `count` channels or features."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.count]


class Constrained(nn.Module, ABC):
    """A layer that applies a function of its `weight`, in place of the weight itself."""

    weight: Tensor
    _held: Tensor

    @abstractmethod
    def constrain(self, weight: Tensor) -> Tensor:
        """Weights whose operator norm is at most 1."""

    def constrained(self) -> Tensor:
        if hasattr(self, "_held"):
            return self._held
        with torch.autocast(self.weight.device.type, enabled=False):
            precise = self.weight.to(torch.promote_types(self.weight.dtype, torch.float32))
            return self.constrain(precise).to(self.weight.dtype)

    def reset_parameters(self) -> None:
        """Start as an isometry: the identity where the layer keeps its size, and a random one elsewhere."""
        nn.init.zeros_(self.weight)
        centre = self.weight.detach()
        while centre.ndim > 2:
            centre = centre[..., centre.shape[-1] // 2]
        centre.copy_((nn.init.eye_ if len(centre) == centre.shape[1] else nn.init.orthogonal_)(centre.clone()))
        if isinstance(self.bias, Tensor):
            nn.init.zeros_(self.bias)


class _Linear(Constrained, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.constrained(), self.bias)


class OrthogonalLinear(_Linear):
    """Orthonormal rows, or columns if those are fewer: `L⁻¹W`, with `LLᵀ = WWᵀ` (Hu et al., 2024, arXiv:2310.02513)."""

    def constrain(self, weight: Tensor) -> Tensor:
        if weight.shape[0] > weight.shape[1]:
            return self.constrain(weight.T).T
        gram = weight @ weight.T
        gram = gram + torch.diag(RIDGE * gram.diagonal().mean().detach().expand(len(gram)))
        return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, weight, upper=False)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.orthogonal_(self.weight)


class AOLLinear(_Linear):
    """Divides column j by the root of `Σᵢ |WᵀW|ᵢⱼ` (Prach and Lampert, 2022, https://arxiv.org/abs/2208.03160)."""

    def constrain(self, weight: Tensor) -> Tensor:
        return weight * ((weight.T @ weight).abs().sum(0) + RIDGE).rsqrt()


class AOLConv2d(Constrained, nn.Conv2d):
    """`AOLLinear` as a convolution with zero padding, whose sum also runs over the kernel's offsets."""

    def constrain(self, weight: Tensor) -> Tensor:
        taps = weight.unflatten(0, (self.groups, -1)).transpose(1, 2)
        offsets = [side - 1 for side in self.kernel_size]
        sums = torch.stack([F.conv2d(group, group, padding=offsets).abs().sum((1, 2, 3)) for group in taps])
        return (taps * (sums + RIDGE).rsqrt()[..., None, None, None]).transpose(1, 2).flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.constrained(), self.bias)


def _constrained(network: nn.Module) -> list[Constrained]:
    return [layer for layer in network.modules() if isinstance(layer, Constrained)]


@contextmanager
def constrained_once(network: nn.Module) -> Iterator[None]:
    """Within this block, all passes share one computation of each layer's weights."""
    layers = [layer for layer in _constrained(network) if not layer._forward_pre_hooks]
    try:
        for layer in layers:
            layer._held = layer.constrained()
        yield
    finally:
        for layer in layers:
            vars(layer).pop("_held", None)


def freeze(*copies: nn.Module) -> None:
    """Give copies of a network, whose weights never change, the first one's constrained weights for good."""
    for first, *others in zip(*map(_constrained, copies), strict=True):
        if not first._forward_pre_hooks:  # which may set the weight, as pruning does
            weight = first.constrained().detach().contiguous()
            for layer in (first, *others):
                layer.register_buffer("_held", weight.to(layer.weight.device).to(layer.weight.dtype), persistent=False)
