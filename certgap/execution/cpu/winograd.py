"""Winograd's minimal filtering: a convolution as matrix products, with a quarter of the multiplications or fewer."""

import cmath
import math
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.execution.cpu.fast_layers import ConvStandIn, times

# Kernel size: (outputs along a tile's side, interpolation points). A complex point stands for a conjugate pair.
# Points on the unit circle cost a few more products than real ones, and keep a large tile as exact as float32.
TILINGS: dict[int, tuple[int, tuple[complex, ...]]] = {
    3: (4, (0, math.inf, 1, -1, 0.5, -2)),
    5: (8, (0, math.inf, 1, -1, *(cmath.rect(1, math.pi * k / 5) for k in range(1, 5)))),
}
#: The longest side of a map that is transformed whole.
SMALL_SIDE = 16


@cache
def toom_cook(kernel: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Matrices with which `correlate(signal, taps) = outputs @ ((filters @ taps) * (inputs @ signal))`."""
    tile, points = TILINGS[kernel]

    def evaluation(terms: int) -> np.ndarray:
        rows: list[np.ndarray] = []
        for point in points:
            powers = np.eye(terms)[-1] if point == math.inf else point ** np.arange(terms)
            # Karatsuba's three real products give one complex product.
            rows += [powers.real, powers.imag, powers.real + powers.imag] if point.imag else [powers]
        return np.stack(rows).astype(float)

    filters, outputs = evaluation(kernel), evaluation(tile).T
    products = (outputs[:, None] * filters.T).reshape(tile * kernel, -1)
    wanted = np.eye(tile + kernel - 1)[np.add.outer(np.arange(tile), np.arange(kernel)).ravel()]
    return np.linalg.lstsq(products, wanted, rcond=None)[0], filters, outputs


def saves_work(conv: nn.Conv2d, outputs: torch.Size) -> bool:
    """Compare multiply-adds. The transforms are bound by memory: one value through them costs about 32."""
    if (kernel := conv.kernel_size[0]) not in TILINGS:
        return False
    points, tile = len(toom_cook(kernel)[0]), TILINGS[kernel][0]
    values = points**2 * -(-outputs[0] // tile) * -(-outputs[1] // tile)
    tiled = values * (conv.in_channels * conv.out_channels + 32 * (conv.in_channels + conv.out_channels))
    return tiled < 0.7 * conv.weight.numel() * outputs.numel()


class TiledConv(ConvStandIn):
    """For square 3×3 and 5×5 kernels of stride 1: cuts the map into overlapping tiles, and transforms each."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        inputs, filters, outputs = toom_cook(self.kernel)
        self.inputs, self.outputs = (torch.tensor(matrix, dtype=torch.float32) for matrix in (inputs, outputs))
        self.filters = torch.tensor(np.kron(filters, filters), dtype=torch.float32)

    def arrange(self, weight: Tensor) -> Tensor:
        taps = weight.permute(3, 2, 1, 0).reshape(self.kernel**2, -1)
        return (self.filters @ taps).view(-1, self.conv.in_channels, self.conv.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels = x.shape[:2]
        tile, span, pad = len(self.outputs), self.inputs.shape[1], self.padding
        height, width = (side + 2 * pad - self.kernel + 1 for side in x.shape[2:])
        down, across = -(-height // tile), -(-width // tile)
        x = F.pad(x.permute(0, 2, 3, 1), (0, 0, pad, pad + across * tile - width, pad, pad + down * tile - height))
        tiles = x.unfold(1, span, tile).unfold(2, span, tile).permute(5, 4, 0, 1, 2, 3)
        spectrum = _along_both_sides(self.inputs, tiles)
        products = torch.bmm(spectrum.view(-1, batch * down * across, channels), self.matrix())
        result = _along_both_sides(self.outputs, products).view(tile, tile, batch, down, across, -1)
        result = result.permute(2, 3, 1, 4, 0, 5).reshape(batch, down * tile, across * tile, -1)
        return self.finish(result[:, :height, :width].permute(0, 3, 1, 2))


class SmallMapConv(TiledConv):
    """The same on a small map of a fixed size. One matrix a side pads, cuts and transforms, which spares the copies."""

    def __init__(self, conv: nn.Conv2d, height: int, width: int) -> None:
        super().__init__(conv)
        self.down_in, self.down_out = self._whole_side(height)
        self.across_in, _ = self._whole_side(width)

    def _whole_side(self, side: int) -> tuple[Tensor, Tensor]:
        """The matrices from a side's values to its (point, tile) pairs, and from those to its outputs."""
        tile, span, length = len(self.outputs), self.inputs.shape[1], side + 2 * self.padding - self.kernel + 1
        windows = F.pad(torch.eye(side), (self.padding, self.padding + -length % tile)).unfold(1, span, tile)
        outputs = torch.einsum("op,tu->topu", self.outputs, torch.eye(windows.shape[1])).flatten(2).flatten(0, 1)
        return torch.einsum("pk,stk->pts", self.inputs, windows).flatten(0, 1).contiguous(), outputs[:length]

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        points, positions = len(self.inputs), batch * self.conv.out_channels
        x = times(self.across_in, x.permute(2, 3, 0, 1).reshape(height, width, -1))
        spectrum = times(self.down_in, x.view(height, points, -1).transpose(0, 1))
        products = torch.bmm(spectrum.view(points**2, -1, channels), self.matrix())
        x = times(self.down_out, products.view(points, len(self.down_in), -1))
        x = times(self.outputs, x.view(points, -1, positions).transpose(0, 1))
        x = x.view(len(self.down_out), -1, batch, self.conv.out_channels)
        x = x[:, : width + 2 * self.padding - self.kernel + 1]
        return self.finish(x.permute(2, 3, 0, 1))


def _along_both_sides(matrix: Tensor, tiles: Tensor) -> Tensor:
    rows, side = matrix.shape
    return times(matrix, (matrix @ tiles.reshape(side, -1)).view(rows, side, -1))
