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
        # Doubled along the width, and laid out as `x` is, these give loops long enough to vectorise in any layout.
        maxima, weights, spread = torch.empty_like(rows), torch.empty_like(rows), torch.empty_like(x)
        for column in (0, 1):
            torch.maximum(rows[..., 0::2], rows[..., 1::2], out=maxima[..., column::2])
            weights[..., column::2] = gradient
        winners = torch.eq(x.unflatten(2, (-1, 2)), maxima[:, :, :, None], out=spread.unflatten(2, (-1, 2)))
        winners.mul_(weights[:, :, :, None])
        return spread


class PairMaxPool(nn.Module):
    """2×2 max pooling of a map with even sides.

    Equal maxima each receive the whole gradient, so it is meant for noisy inputs, where they are rare.
    """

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
