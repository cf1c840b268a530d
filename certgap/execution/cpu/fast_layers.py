"""Faster ways to compute a convolution on a CPU. All are differentiable.

Each takes and returns a logical (batch, channel, height, width) tensor, in whichever memory layout suits it.
Elementwise operations keep that layout, so two such layers in a row copy nothing between them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.execution.cpu.pooling import PairMaxPool


def times(matrix: Tensor, batch: Tensor) -> Tensor:
    """`matrix @ batch`, without the copies that `matmul` makes to turn it into one product."""
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


class ConvStandIn(nn.Module):
    """Computes what `conv` does, from `conv`'s own parameters, so that it can be trained as well."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.kernel, self.padding = conv.kernel_size[0], int(conv.padding[0])
        #: A max pooling that follows. It commutes with the bias, which then has a quarter of the values to shift.
        self.pool: PairMaxPool | None = None
        self._frozen: Tensor | None
        self.register_buffer("_frozen", None)

    def arrange(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def freeze(self) -> None:
        """Arrange the weights once; they must not change afterwards."""
        self._frozen = self.arrange(self.conv.weight.detach()).contiguous()

    def matrix(self) -> Tensor:
        return self.arrange(self.conv.weight) if self._frozen is None else self._frozen

    def finish(self, result: Tensor) -> Tensor:
        if self.pool:
            result = self.pool(result)
        if self.conv.bias is None:
            return result
        bias = self.conv.bias.view(-1, 1, 1).to(result.dtype)
        return result + bias if result.requires_grad else result.add_(bias)


def _sum_over_rows(weight: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Correlate `rows` (height, inputs, n) down its height with `weight` (outputs, kernel × inputs), by views."""
    windows = rows.flatten(0, 1).unfold(0, weight.shape[1], rows.shape[1]).mT
    if windows.dtype != torch.float32:  # only MKL reads overlapping matrices; oneDNN would make a far slower copy
        windows = windows.contiguous()
    return times(weight, windows), windows


class _ThinProduct(torch.autograd.Function):
    """Correlates (height, width, batch) with (outputs, kernel, kernel), to (height, outputs, width × batch)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        kernel = weight.shape[1]
        width = x.shape[1] - kernel + 1
        shifted = torch.stack([x[:, shift : shift + width] for shift in range(kernel)], 1)
        result, windows = _sum_over_rows(weight.flatten(1), shifted.flatten(2))
        ctx.save_for_backward(weight, windows)
        ctx.sizes = len(result), width, x.shape[2]
        return result  # not a view of it, which an in-place layer could not overwrite

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight, windows = ctx.saved_tensors
        kernel, (height, width, batch) = weight.shape[1], ctx.sizes
        for_input = for_weight = None
        if ctx.needs_input_grad[0]:
            padded = F.pad(rows, (0, 0, 0, 0, kernel - 1, kernel - 1))
            shifted, _ = _sum_over_rows(weight.flip(1).permute(2, 1, 0).flatten(1), padded)
            for_input = rows.new_zeros(height + kernel - 1, width + kernel - 1, batch)
            for shift in range(kernel):
                for_input[:, shift : shift + width] += shifted[:, shift].view(-1, width, batch)
        if ctx.needs_input_grad[1]:
            for_weight = torch.bmm(rows, windows.mT).sum(0).view_as(weight)
        return for_input, for_weight


class ThinConv(ConvStandIn):
    """A convolution of stride 1 over one channel, vectorised along the batch, where there are too few channels."""

    def arrange(self, weight: Tensor) -> Tensor:
        return weight[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        x, weight = x[:, 0].permute(1, 2, 0), self.matrix()
        if torch.is_autocast_enabled("cpu"):  # which does not reach the backward pass
            x, weight = (part.to(torch.get_autocast_dtype("cpu")) for part in (x, weight))
        x = F.pad(x, (0, 0, *[self.padding] * 4)) if self.padding else x.contiguous()
        return self.finish(_ThinProduct.apply(x, weight).unflatten(2, (-1, x.shape[2])).permute(3, 1, 0, 2))
