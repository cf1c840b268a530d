"""Where CROWN's rows of coefficients lie in a layer's output.

A neuron of a convolution depends on a small window of each earlier map, so its row is stored for that window alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certgap.certification.layer_rules import Affine, Elementwise, Geometry, Layer, MaxPool, Relu, Weighted, transpose


@dataclass(frozen=True)
class Frame:
    """Rows that span a whole output of `shape`, each for one image."""

    owners: Tensor
    shape: torch.Size

    def __getitem__(self, part: slice) -> "Frame":
        return Frame(self.owners[part], self.shape)

    @property
    def row_shape(self) -> torch.Size:
        return self.shape

    def unit_rows(self, neurons: Tensor, like: Tensor) -> Tensor:
        """The rows that pick these neurons."""
        rows = like.new_zeros(len(neurons), self.row_shape.numel())
        return rows.scatter_(1, neurons[:, None], 1.0).view(-1, *self.row_shape)

    def take(self, values: Tensor) -> Tensor:
        """The values under each row. `values` holds each image's, or one set for all."""
        return values if len(values) == 1 else values[self.owners]

    def before(self, layer: Layer, shape: torch.Size) -> "Frame":
        """The frame in the input of `layer`, which has this shape."""
        return Frame(self.owners, shape)

    def pull(self, layer: Affine, rows: Tensor) -> Tensor:
        """`rows · W`, into this frame."""
        if isinstance(layer, Weighted):
            return layer.transposed(rows, self.shape)
        return transpose(layer.apply, rows, self.row_shape)

    def places(self, cells: Tensor) -> Tensor:
        """From positions in a flattened channel of the map to those in a flattened channel of each row."""
        return cells


@dataclass(frozen=True)
class Windows(Frame):
    """Rows that span all channels, but only `size` pixels from their `corners`. They are zero outside the map."""

    corners: Tensor
    size: tuple[int, int] = (1, 1)

    @classmethod
    def around(cls, owners: Tensor, shape: torch.Size, neurons: Tensor) -> "Windows":
        return cls(owners, shape, torch.stack([neurons // shape[2] % shape[1], neurons % shape[2]], 1))

    def __getitem__(self, part: slice) -> "Windows":
        return Windows(self.owners[part], self.shape, self.corners[part], self.size)

    @property
    def row_shape(self) -> torch.Size:
        return torch.Size([self.shape[0], *self.size])

    def unit_rows(self, neurons: Tensor, like: Tensor) -> Tensor:
        return super().unit_rows(neurons // self.shape[1:].numel(), like)

    def _along(self, axis: int) -> tuple[Tensor, Tensor]:
        """Each row's pixels along an axis, moved into the map, and whether they were in it."""
        pixels = self.corners[:, axis, None] + torch.arange(self.size[axis], device=self.corners.device)
        inside = pixels.clamp(0, self.shape[1 + axis] - 1)
        return inside, inside == pixels

    def take(self, values: Tensor) -> Tensor:
        channels, height, width = self.shape
        down = self._along(0)[0] + (0 if len(values) == 1 else height * self.owners[:, None])
        cells = width * down[:, :, None] + self._along(1)[0][:, None]
        pixels = values.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, cells.flatten())
        return pixels.view(*cells.shape, channels).permute(0, 3, 1, 2)

    def before(self, layer: Layer, shape: torch.Size) -> "Windows":
        if (sliding := _sliding(layer)) is None:
            return Windows(self.owners, shape, self.corners, self.size)
        slide = Geometry.of(sliding)
        height, width = ((self.size[axis] - 1) * slide.stride[axis] + slide.span(axis) for axis in (0, 1))
        corners = self.corners * self.corners.new_tensor(slide.stride) - self.corners.new_tensor(slide.padding)
        return Windows(self.owners, shape, corners, (height, width))

    def pull(self, layer: Affine, rows: Tensor) -> Tensor:
        if not isinstance(conv := _sliding(layer), nn.Conv2d):
            return super().pull(layer, rows)
        # On maps this small, a product and a scattered sum are many times faster than a transposed convolution.
        weight = conv.weight.unflatten(0, (conv.groups, -1))
        taps = torch.einsum("rgohw,goiab->rhwgiab", rows.unflatten(1, (conv.groups, -1)), weight).flatten(1)
        targets = torch.arange(self.row_shape.numel(), device=rows.device).view(*self.size, -1)
        slide = Geometry.of(conv)
        for axis in (0, 1):
            targets = targets.unfold(axis, slide.span(axis), slide.stride[axis])[..., :: slide.dilation[axis]]
        rows = rows.new_zeros(len(rows), self.row_shape.numel())
        rows.scatter_add_(1, targets.flatten().expand_as(taps), taps)
        rows = rows.view(len(rows), *self.size, -1).permute(0, 3, 1, 2)
        return rows.mul_(self._along(0)[1][:, None, :, None] & self._along(1)[1][:, None, None])

    def places(self, cells: Tensor) -> Tensor:
        top, left = self.corners.T[..., None, None, None]
        places = (cells // self.shape[2] - top) * self.size[1] + cells % self.shape[2] - left
        return places.clamp(0, self.size[0] * self.size[1] - 1)  # only under coefficients that are zero


def _sliding(layer: Layer) -> nn.Conv2d | nn.MaxPool2d | None:
    if isinstance(layer, Weighted) and isinstance(layer.layer, nn.Conv2d) and not isinstance(layer.layer.padding, str):
        return layer.layer
    return layer.apply if isinstance(layer, MaxPool) else None


def row_values(frame: Frame, layers: Sequence[Layer], shapes: Sequence[torch.Size]) -> tuple[int, int]:
    """The values in one row on its way back from `frame`: summed over the layers, and the most at one time."""
    total = most = frame.row_shape.numel()
    for position, layer in reversed(list(enumerate(layers))):
        if isinstance(frame, Windows) and isinstance(conv := _sliding(layer), nn.Conv2d):
            most = max(most, math.prod(frame.size) * conv.groups * conv.weight[0].numel())  # the taps of `pull`
        frame = frame.before(layer, shapes[position])
        total, most = total + frame.row_shape.numel(), max(most, frame.row_shape.numel())
    return total, most


def windows_apply(layers: Sequence[Layer], shapes: Sequence[torch.Size]) -> bool:
    """Whether every layer maps a window of a map to a window."""
    maps = all(len(shape) == 3 for shape in shapes[: len(layers) + 1])
    return maps and all(isinstance(layer, Elementwise | Relu) or _sliding(layer) for layer in layers)
