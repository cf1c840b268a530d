"""The layers that rewrites put into a graph on any device. All are differentiable."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

#: From a batch of images to their logits.
Forward = Callable[[Tensor], Tensor]


def channels_last(images: Tensor) -> Tensor:
    """Images with the strides that make convolutions choose channels-last, for one channel too. But not on MPS."""
    if images.ndim != 4 or images.is_mps:
        return images
    return images.permute(0, 2, 3, 1).flatten(1).unflatten(1, (*images.shape[2:], -1)).permute(0, 3, 1, 2)


class Relu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu() if x.requires_grad else x.relu_()


class Add(nn.Module):
    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other if x.requires_grad else x.add_(other)


class ConvAddRelu(nn.Module):
    """`conv(x) + shortcut`, then a ReLU if `relu` is set. Each device's subclass does that in one call."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self.conv, self.relu = conv, relu

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        return self.finish(self.conv(x), shortcut)

    def finish(self, result: Tensor, shortcut: Tensor | None) -> Tensor:
        result = result if shortcut is None else result.add_(shortcut)
        return result.relu_() if self.relu else result


class DenseLayer(nn.Module):
    """A frozen convolution on a tiny map, as one matrix that skips the taps which only meet padding."""

    def __init__(self, conv: nn.Conv2d, shape: torch.Size, pack: Callable[[nn.Linear], nn.Module]) -> None:
        super().__init__()
        channels, height, width = shape
        # Convolving a one-hot position with one-hot taps tells which tap links each pair of positions.
        positions = torch.eye(height * width).view(-1, 1, height, width)
        taps = torch.eye(math.prod(conv.kernel_size)).view(-1, 1, *conv.kernel_size)
        links = F.conv2d(positions, taps, None, conv.stride, conv.padding, conv.dilation)
        self.shape = (*links.shape[2:], conv.out_channels)
        weight = torch.einsum("pkq,oik->qopi", links.flatten(2).to(conv.weight), conv.weight.detach().flatten(2))
        linear = nn.Linear(height * width * channels, math.prod(self.shape), device="meta")
        bias = conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()
        linear.weight = nn.Parameter(weight.reshape_as(linear.weight), requires_grad=False)
        linear.bias = nn.Parameter(bias.repeat(links[0, 0].numel()), requires_grad=False)
        self.linear = pack(linear)

    def forward(self, x: Tensor) -> Tensor:
        flat = self.linear(x.permute(0, 2, 3, 1).flatten(1))
        return flat.unflatten(1, self.shape).permute(0, 3, 1, 2)
