"""A convolution on a small map through the discrete Fourier transform, with every step a real matrix product.

The frequencies are odd multiples of half a turn over the period. None of them is real, so all take the same steps,
and half of one side's are enough. What wraps around changes its sign, but meets only padding or unused outputs.
"""

import math

import torch
from torch import Tensor, nn

from certgap.execution.cpu.fast_layers import ConvStandIn, times

#: The most values an image may have in any layer. Beyond it, chunks hold under 16 images, too few to vectorise.
MOST_VALUES = 48 << 10


def period(conv: nn.Conv2d, side: int) -> int:
    """The least even length on which a side's two ends can share their padding."""
    padding = int(conv.padding[0])
    length = max(side + padding, side + 2 * padding - conv.kernel_size[0] + 1)
    return length + length % 2


def saves_work(conv: nn.Conv2d, inputs: torch.Size, outputs: torch.Size) -> bool:
    """Compare multiply-adds. For 3×3 kernels, Winograd's tiles need fewer."""
    down, across = (period(conv, side) for side in inputs)
    transforms = sum(
        channels * down * width * (height + 2 * across)
        for channels, (height, width) in ((conv.in_channels, inputs), (conv.out_channels, outputs))
    )
    work = transforms + 2 * down * across * conv.in_channels * conv.out_channels
    return conv.kernel_size[0] > 3 and work < 0.5 * conv.weight.numel() * outputs.numel()


def _waves(length: int, positions: Tensor) -> Tensor:
    """The transform's matrix, shaped (frequency, position)."""
    return torch.exp(-2j * math.pi / length * torch.outer(torch.arange(length).double() + 0.5, positions.double()))


def _real(factors: Tensor) -> Tensor:
    """Complex factors as 2×2 matrices, in two new last dimensions, that act on (real, imaginary) pairs."""
    return torch.view_as_real(torch.stack([factors, 1j * factors], -1)).mT.float()


class FourierConv(ConvStandIn):
    """For a square kernel of stride 1, on a map of a fixed size. The batch lies last, and no step copies."""

    def __init__(self, conv: nn.Conv2d, height: int, width: int) -> None:
        super().__init__(conv)
        inputs, filters, outputs = [], [], []
        for side in (height, width):
            length = period(conv, side)
            inputs.append(_waves(length, torch.arange(side) + self.padding))
            filters.append(_waves(length, -torch.arange(self.kernel)))
            outputs.append(_waves(length, -torch.arange(side + 2 * self.padding - self.kernel + 1)) / length)
        half = len(inputs[0]) // 2
        # Subscripts: frequencies p and q, positions h and w, and parts r (out) and s (in).
        self.down_in = nn.Buffer(torch.einsum("phr->prh", _real(inputs[0][:half])[..., 0]).flatten(0, 1))
        self.across_in = nn.Buffer(torch.einsum("qwrs->qrsw", _real(inputs[1])).reshape(-1, 2 * width))
        self.filters = _real(torch.kron(filters[0][:half], filters[1]))
        self.across_out = nn.Buffer(torch.einsum("qwrs->rwqs", _real(outputs[1])).reshape(-1, len(self.across_in)))
        self.down_out = nn.Buffer(torch.einsum("phs->hps", _real(2 * outputs[0][:half])[..., 0, :]).flatten(1))

    def arrange(self, weight: Tensor) -> Tensor:
        blocks = torch.einsum("fkrs,oik->frosi", self.filters, weight.flatten(2))
        return blocks.reshape(len(blocks), 2 * len(weight), -1)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        x = self.down_in @ x.permute(2, 3, 1, 0).reshape(height, -1)
        x = times(self.across_in, x.view(-1, 2 * width, channels * batch))
        x = torch.bmm(self.matrix(), x.view(-1, 2 * channels, batch))
        x = times(self.across_out, x.view(-1, len(self.across_in), self.conv.out_channels * batch))
        x = self.down_out @ x.view(len(self.down_in), -1)
        return self.finish(x.view(len(x), -1, self.conv.out_channels, batch).permute(3, 2, 0, 1))
