"""Layers that pass over a GPU's memory as seldom as they can, in shapes that tensor cores take.

On convolutional networks they beat `torch.compile`, without the wait for the compiler.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.execution.layers import ConvAddRelu
from certgap.networks.normalize import Normalize

#: Tensor cores read half-precision channels in runs of 8. For the image itself, cuDNN also has kernels for 4.
ALIGNMENT = 8
#: The channels from which a convolution fills tensor cores. Tuned on an H100, where 16 run at a quarter of the rate.
WIDE = 64


def run_length(conv: nn.Conv2d, width: int) -> int:
    """How many neighbouring pixels a thin convolution should take as one, or 1 to leave it as it is."""
    inputs, outputs, stride = conv.in_channels, conv.out_channels, conv.stride[1]
    if inputs >= WIDE // 2 and max(inputs, outputs) >= WIDE:
        return 1
    runs = [run for run in (2, 4, 8) if not run % stride and not run // stride * outputs % ALIGNMENT]
    runs = [run for run in runs if run * inputs == 4 or not run * inputs % ALIGNMENT]
    return min(runs, key=lambda run: (width % run > 0, run // stride * outputs < WIDE, run), default=1)


class CudnnConv(ConvAddRelu):
    """One cuDNN call where no gradient is wanted. In half precision, it folds each `run` neighbouring pixels into one.

    In channels-last memory, a map of width W and C channels is also one of width W/f and f·C channels. So a layer of
    few channels becomes one of many, at no cost but products with zeros, which tensor cores have to spare.
    """

    def __init__(self, conv: nn.Conv2d, relu: bool, run: int, frozen: bool) -> None:
        super().__init__(conv, relu)
        self.run, self.frozen = run, frozen
        self._kept: tuple[Tensor, Tensor | None] | None = None

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        conv = self.conv
        if self.run > 1 and (x.dtype != torch.float32 or torch.is_autocast_enabled("cuda")):
            return self.folded(x, shortcut)
        return self._call(x, shortcut, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation)

    def folded(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        conv, outputs, left = self.conv, self.run // self.conv.stride[1], -(-int(self.conv.padding[1]) // self.run)
        weight, bias = self._kept or self._weights(outputs, left)
        if self.frozen:
            self._kept = weight, bias
        width = (x.shape[3] + 2 * int(conv.padding[1]) - self._span()) // conv.stride[1] + 1
        gained = 2 * left - weight.shape[3] + 1
        runs = max(-(-x.shape[3] // self.run), -(-width // outputs) - gained)
        shortcut = None if shortcut is None else _fold(shortcut, outputs, runs + gained)
        geometry = (conv.stride[0], 1), (conv.padding[0], left), (conv.dilation[0], 1)
        result = self._call(_fold(x, self.run, runs), shortcut, weight, bias, *geometry).permute(0, 2, 3, 1)
        pixels = result.reshape(*result.shape[:2], -1, conv.out_channels)
        return (pixels if pixels.shape[2] == width else pixels[:, :, :width]).permute(0, 3, 1, 2)

    def _span(self) -> int:
        return self.conv.dilation[1] * (self.conv.weight.shape[3] - 1) + 1

    def _weights(self, outputs: int, left: int) -> tuple[Tensor, Tensor | None]:
        """Each of a run's `outputs` pixels gets the kernel, shifted by its stride, after `left` runs of padding."""
        conv, stride = self.conv, self.conv.stride[1]
        weight, first = conv.weight, left * self.run - int(conv.padding[1])
        if conv.dilation[1] > 1:
            weight = F.pad(weight[..., None], (0, conv.dilation[1] - 1)).flatten(3)[..., : self._span()]
        last = stride * (outputs - 1)
        pixels = self.run * -(-(first + last + self._span()) // self.run)
        shifted = F.pad(weight, (first + last, pixels - first - self._span())).unfold(3, pixels, stride).flip(3)
        # From (output, input, row, output pixel, run, input pixel), to channels-last.
        weight = shifted.unflatten(4, (-1, self.run)).permute(3, 0, 2, 4, 5, 1).flatten(4).flatten(0, 1)
        return weight.contiguous().permute(0, 3, 1, 2), None if conv.bias is None else conv.bias.repeat(outputs)

    def _call(self, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        arguments: tuple[Any, ...] = (bias, *geometry, self.conv.groups)
        # The fused calls have no gradient, and are unknown to the compiler. Their ReLU keeps a NaN.
        if (
            not self.relu
            or torch.is_grad_enabled()
            or torch.compiler.is_compiling()
            or not torch.cudnn_is_acceptable(x)
        ):
            return self.finish(F.conv2d(x, weight, *arguments), shortcut)
        if shortcut is None:
            return torch.cudnn_convolution_relu(x, weight, *arguments)
        return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, *arguments)


def _fold(x: Tensor, run: int, runs: int) -> Tensor:
    pixels = x.permute(0, 2, 3, 1)
    if missing := run * runs - x.shape[3]:
        pixels = F.pad(pixels, (0, 0, 0, missing))
    return pixels.reshape(len(x), x.shape[2], runs, -1).permute(0, 3, 1, 2)


class ReducingPool(nn.Module):
    """2×2 max pooling of a map with even sides. In half precision, a reduction saves writing 8 bytes of index."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or x.dtype == torch.float32:
            return F.max_pool2d(x, 2)
        return x.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).amax((2, 4)).permute(0, 3, 1, 2)


class HalfInput(nn.Module):
    """Normalises in float32, and writes the result in `dtype` and channels-last, all in one pass."""

    def __init__(self, normalize: Normalize, dtype: torch.dtype) -> None:
        super().__init__()
        self.scale, self.shift, self.dtype = 1 / normalize.std, -normalize.mean / normalize.std, dtype

    def forward(self, images: Tensor) -> Tensor:
        count, channels, height, width = torch.broadcast_shapes(images.shape, self.scale.shape)
        result = images.new_empty(count, height, width, channels, dtype=self.dtype).permute(0, 3, 1, 2)
        if images.requires_grad or torch.compiler.is_compiling():
            return result.copy_(torch.addcmul(self.shift, images, self.scale))
        return torch.addcmul(self.shift, images, self.scale, out=result)
