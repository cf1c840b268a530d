"""Where CROWN's rows of coefficients lie in a layer's output.

A neuron of a convolution depends on a small patch of each earlier map, so its row is stored for that patch alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from certgap.certification.bounds.layer_rules import (
    Affine,
    Elementwise,
    Geometry,
    Layer,
    MaxPool,
    Relu,
    Weighted,
    transpose,
)


@dataclass(frozen=True)
class Layout:
    """Rows that span a whole output of `shape`, each for one image."""

    owners: Tensor
    shape: torch.Size

    def __getitem__(self, part: slice) -> "Layout":
        return Layout(self.owners[part], self.shape)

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

    def before(self, layer: Layer, shape: torch.Size) -> "Layout":
        """The layout in the input of `layer`, which has this shape."""
        return Layout(self.owners, shape)

    def pull(self, layer: Affine, rows: Tensor) -> Tensor:
        """`rows · W`, into this layout."""
        if isinstance(layer, Weighted):
            return layer.transposed(rows, self.shape)
        return transpose(layer.apply, rows, self.row_shape)

    def places(self, cells: Tensor) -> Tensor:
        """From positions in a flattened channel of the map to those in a flattened channel of each row."""
        return cells


@dataclass(frozen=True)
class Patches(Layout):
    """Rows that span all channels, but only `size` pixels from their `corners`. They are zero outside the map."""

    #: The top and the left pixel of each row.
    corners: tuple[Tensor, Tensor]
    size: tuple[int, int] = (1, 1)

    @classmethod
    def around(cls, owners: Tensor, shape: torch.Size, neurons: Tensor) -> "Patches":
        return cls(owners, shape, (neurons // shape[2] % shape[1], neurons % shape[2]))

    def __getitem__(self, part: slice) -> "Patches":
        return Patches(self.owners[part], self.shape, (self.corners[0][part], self.corners[1][part]), self.size)

    @property
    def row_shape(self) -> torch.Size:
        return torch.Size([self.shape[0], *self.size])

    def unit_rows(self, neurons: Tensor, like: Tensor) -> Tensor:
        return super().unit_rows(neurons // self.shape[1:].numel(), like)

    @cached_property
    def _pixels(self) -> tuple[Tensor, Tensor]:
        """The vertical and the horizontal place of each row's pixels, which broadcast to (rows, height, width)."""
        down, across = (torch.arange(size, device=self.owners.device) for size in self.size)
        return self.corners[0].view(-1, 1, 1) + down[:, None], self.corners[1].view(-1, 1, 1) + across

    @cached_property
    def _inside(self) -> tuple[Tensor, Tensor]:
        """Those places, moved into the map."""
        return self._pixels[0].clamp(0, self.shape[1] - 1), self._pixels[1].clamp(0, self.shape[2] - 1)

    @cached_property
    def _cells(self) -> Tensor:
        """The same as positions in a flattened channel of the map."""
        return torch.add(self._inside[1], self._inside[0], alpha=self.shape[2])

    def take(self, values: Tensor) -> Tensor:
        cells = self._cells if len(values) == 1 else self._cells + self.shape[1:].numel() * self.owners.view(-1, 1, 1)
        pixels = values.permute(0, 2, 3, 1).reshape(-1, self.shape[0]).index_select(0, cells.flatten())
        return pixels.view(*cells.shape, -1).permute(0, 3, 1, 2)

    def before(self, layer: Layer, shape: torch.Size) -> "Patches":
        if (sliding := _sliding(layer)) is None:
            return Patches(self.owners, shape, self.corners, self.size)
        slide = Geometry.of(sliding)
        height, width = ((self.size[axis] - 1) * slide.stride[axis] + slide.span(axis) for axis in (0, 1))
        top, left = (self.corners[axis] * slide.stride[axis] - slide.padding[axis] for axis in (0, 1))
        return Patches(self.owners, shape, (top, left), (height, width))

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
        return rows.mul_(((self._pixels[0] == self._inside[0]) & (self._pixels[1] == self._inside[1]))[:, None])

    def places(self, cells: Tensor) -> Tensor:
        top, left = (corner.view(-1, 1, 1, 1) for corner in self.corners)
        places = (cells // self.shape[2] - top) * self.size[1] + cells % self.shape[2] - left
        return places.clamp(0, self.size[0] * self.size[1] - 1)  # only under coefficients that are zero


def _sliding(layer: Layer) -> nn.Conv2d | nn.MaxPool2d | None:
    if isinstance(layer, Weighted) and isinstance(layer.layer, nn.Conv2d) and not isinstance(layer.layer.padding, str):
        return layer.layer
    return layer.apply if isinstance(layer, MaxPool) else None


def row_values(layout: Layout, layers: Sequence[Layer], shapes: Sequence[torch.Size]) -> tuple[int, int]:
    """The values in one row on its way back from `layout`: summed over the layers, and the most at one time."""
    total = most = layout.row_shape.numel()
    for position, layer in reversed(list(enumerate(layers))):
        if isinstance(layout, Patches) and isinstance(conv := _sliding(layer), nn.Conv2d):
            most = max(most, math.prod(layout.size) * conv.groups * conv.weight[0].numel())  # the taps of `pull`
        layout = layout.before(layer, shapes[position])
        total, most = total + layout.row_shape.numel(), max(most, layout.row_shape.numel())
    return total, most


def patches_apply(layers: Sequence[Layer], shapes: Sequence[torch.Size]) -> bool:
    """Whether every layer maps a patch of a map to a patch."""
    maps = all(len(shape) == 3 for shape in shapes[: len(layers) + 1])
    return maps and all(isinstance(layer, Elementwise | Relu) or _sliding(layer) for layer in layers)
