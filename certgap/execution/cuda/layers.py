"""Frozen layers as one cuDNN call each, in shapes that tensor cores take.

These are what `torch.compile` would come to, without the wait for the compiler.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.execution.layers import ConvAddRelu

#: Tensor cores read half-precision channels in runs of 8.
ALIGNMENT = 8
#: A convolution of fewer input channels than this is folded. Tuned on an H100.
WIDE = 32


class Folded(NamedTuple):
    """A convolution over runs of `inputs` neighbouring pixels, which gives runs of `outputs` pixels.

    In channels-last memory, a map of width W and C channels is also one of width W/f and f·C channels. So a layer of
    few channels becomes one of many at no cost but for products with zeros, which tensor cores have to spare.
    """

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    padding: int

    @classmethod
    def of(cls, conv: nn.Conv2d, run: int) -> "Folded":
        stride, padding, dilation, kernel = conv.stride[1], int(conv.padding[1]), conv.dilation[1], conv.weight.shape[3]
        outputs, span, left = run // stride, dilation * (kernel - 1) + 1, -(-padding // run)
        runs = left + (stride * (outputs - 1) - padding + span - 1) // run + 1
        # (output pixel, output channel, input channel, kernel row, input pixel)
        wide = conv.weight.new_zeros(outputs, *conv.weight.shape[:3], runs * run)
        for pixel in range(outputs):
            first = left * run + stride * pixel - padding
            wide[pixel, ..., first : first + span : dilation] = conv.weight
        weight = wide.flatten(0, 1).unflatten(3, (runs, run)).permute(0, 2, 3, 4, 1).flatten(3).permute(0, 3, 1, 2)
        return cls(weight, None if conv.bias is None else conv.bias.repeat(outputs), run, outputs, left)


def run_length(conv: nn.Conv2d) -> int:
    """The fewest neighbouring pixels that make a thin convolution's channels aligned, or 1 to leave it as it is."""
    if conv.groups > 1 or conv.in_channels >= WIDE:
        return 1
    for run in (2, 4, 8):
        aligned = not (run * conv.in_channels % ALIGNMENT or run // conv.stride[1] * conv.out_channels % ALIGNMENT)
        if aligned and not run % conv.stride[1]:
            return run
    return 1


def _fold(x: Tensor, run: int, runs: int) -> Tensor:
    pixels = x.permute(0, 2, 3, 1)
    if missing := run * runs - x.shape[3]:
        pixels = F.pad(pixels, (0, 0, 0, missing))
    return pixels.reshape(len(x), x.shape[2], runs, -1).permute(0, 3, 1, 2)


class CudnnConv(ConvAddRelu):
    """Folds runs of `run` pixels, if that is above 1."""

    def __init__(self, conv: nn.Conv2d, relu: bool, run: int = 1) -> None:
        super().__init__(conv, relu)
        self.run = run
        self._folded: Folded | None = None

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        conv = self.conv
        if self.run == 1 or x.ndim != 4:
            return self._call(x, shortcut, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation)
        if self._folded is None or self._folded.weight.dtype != x.dtype:
            self._folded = Folded.of(conv, self.run)
        weight, bias, inputs, outputs, padding = self._folded
        span = conv.dilation[1] * (conv.weight.shape[3] - 1) + 1
        width = (x.shape[3] + 2 * int(conv.padding[1]) - span) // conv.stride[1] + 1
        gained = 2 * padding - weight.shape[3] + 1
        runs = max(-(-x.shape[3] // inputs), -(-width // outputs) - gained)
        shortcut = None if shortcut is None else _fold(shortcut, outputs, runs + gained)
        geometry = (conv.stride[0], 1), (conv.padding[0], padding), (conv.dilation[0], 1)
        result = self._call(_fold(x, inputs, runs), shortcut, weight, bias, *geometry).permute(0, 2, 3, 1)
        return result.reshape(*result.shape[:2], -1, conv.out_channels)[:, :, :width].permute(0, 3, 1, 2)

    def _call(
        self, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor | None, *geometry: object
    ) -> Tensor:
        arguments = (bias, *geometry, self.conv.groups)
        # cuDNN's fused calls have no gradient, and are slow on groups.
        if torch.is_grad_enabled() or not (self.relu and self.conv.groups == 1 and torch.cudnn_is_acceptable(x)):
            return self.finish(F.conv2d(x, weight, *arguments), shortcut)
        if shortcut is None:
            return torch.cudnn_convolution_relu(x, weight, *arguments)
        return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, *arguments)
