"""Max poolings without the indices that PyTorch's always works out on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _PairMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        rows = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])
        ctx.save_for_backward(x, rows)  # not the result, which an in-place ReLU may overwrite
        return torch.maximum(rows[..., 0::2], rows[..., 1::2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, rows = ctx.saved_tensors
        return _to_winners(_to_winners(gradient.mT, rows.mT).mT, x)


def _to_winners(gradient: Tensor, x: Tensor) -> Tensor:
    """Give the gradient of each pair of rows to the larger one, or to the first of two equals."""
    spread = torch.empty_like(x)
    first = torch.ge(x[:, :, 0::2], x[:, :, 1::2], out=spread[:, :, 0::2]).mul_(gradient)
    torch.sub(gradient, first, out=spread[:, :, 1::2])
    return spread


class PairMaxPool(nn.Module):
    """2×2 max pooling of a map with even sides."""

    def forward(self, x: Tensor) -> Tensor:
        return _PairMax.apply(x)


class StemMaxPool(nn.Module):
    """3×3 max pooling of stride 2 and padding 1, as at the start of a ResNet, of a map with even sides."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return F.max_pool2d(x, 3, 2, 1)
        for _ in range(2):
            pooled = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])
            torch.maximum(pooled[:, :, 1:], x[:, :, 1:-1:2], out=pooled[:, :, 1:])
            x = pooled.mT
        return x
