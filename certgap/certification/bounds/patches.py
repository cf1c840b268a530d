"""Where rows of coefficients lie in a node's output.

A neuron of a convolution depends on a small patch of each earlier map, so its row is stored for that patch alone.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.certification.bounds.operations import Affine, Conv, Scale, Slide


class Window(NamedTuple):
    """The patch of a neuron at pixel p starts at `p · stride + offset`. Each field is given down and across."""

    stride: tuple[int, ...] = (1, 1)
    offset: tuple[int, ...] = (0, 0)
    size: tuple[int, ...] = (1, 1)

    def before(self, slide: Slide) -> "Window":
        """The pixels that a kernel reads for this window."""
        return Window(
            tuple(self.stride[axis] * slide.stride[axis] for axis in (0, 1)),
            tuple(self.offset[axis] * slide.stride[axis] - slide.padding[axis] for axis in (0, 1)),
            tuple((self.size[axis] - 1) * slide.stride[axis] + slide.span(axis) for axis in (0, 1)),
        )

    def union(self, other: "Window | None") -> "Window | None":
        """The least window that holds both, if they move together."""
        if other is None or other.stride != self.stride:
            return None
        starts = tuple(map(min, self.offset, other.offset))
        ends = (max(window.offset[axis] + window.size[axis] for window in (self, other)) for axis in (0, 1))
        return Window(self.stride, starts, tuple(end - start for start, end in zip(starts, ends, strict=True)))


@dataclass(frozen=True)
class Layout:
    """Rows that span a whole output of `shape`, each for the image `owners` names."""

    owners: Tensor
    shape: torch.Size

    @property
    def row_shape(self) -> torch.Size:
        return self.shape

    def unit_rows(self, neurons: Tensor, values: Tensor) -> Tensor:
        """Rows that hold one value each, at these flat positions of the output."""
        rows = values.new_zeros(len(neurons), self.row_shape.numel())
        return rows.scatter_(1, neurons[:, None], values[:, None]).view(-1, *self.row_shape)

    def take(self, values: Tensor) -> Tensor:
        """The values under each row. `values` holds each image's, or one set for all that broadcasts to the output."""
        return values if len(values) == 1 else values.index_select(0, self.owners)

    def pull(self, operation: Affine, rows: Tensor, after: "Layout") -> Tensor:
        """`rows · W`, from the layout `after` into this one."""
        return operation.pull(rows, self.shape)

    def places(self, cells: Tensor) -> Tensor:
        """From positions in a flattened channel of the map to those in a flattened channel of each row."""
        return cells

    def widen(self, rows: Tensor, wider: "Layout") -> Tensor:
        """The same rows in a layout that holds this one."""
        return rows


@dataclass(frozen=True)
class Patches(Layout):
    """Rows that span all channels, but only a window of pixels. They are zero outside the map."""

    window: Window
    #: The vertical and the horizontal place of the neuron that each row started from.
    origins: tuple[Tensor, Tensor]

    @property
    def row_shape(self) -> torch.Size:
        return torch.Size([self.shape[0], *self.window.size])

    def unit_rows(self, neurons: Tensor, values: Tensor) -> Tensor:
        return super().unit_rows(neurons // self.shape[1:].numel(), values)

    @cached_property
    def _pixels(self) -> tuple[Tensor, ...]:
        """The vertical and the horizontal places of each row's pixels, shaped (rows, height) and (rows, width)."""
        return tuple(
            torch.add(torch.arange(offset, offset + size, device=origin.device), origin[:, None], alpha=stride)
            for origin, stride, offset, size in zip(self.origins, *self.window, strict=True)
        )

    @cached_property
    def _inside(self) -> tuple[Tensor, Tensor]:
        """Those places, moved into the map."""
        return self._pixels[0].clamp(0, self.shape[1] - 1), self._pixels[1].clamp(0, self.shape[2] - 1)

    @cached_property
    def _cells(self) -> Tensor:
        """The same as positions in a flattened channel of the map, shaped (rows, height, width)."""
        return torch.add(self._inside[1][:, None], self._inside[0][..., None], alpha=self.shape[2])

    def take(self, values: Tensor) -> Tensor:
        if values.shape[2:].numel() == 1:
            return super().take(values)
        cells = self._cells if len(values) == 1 else self._cells + self.shape[1:].numel() * self.owners.view(-1, 1, 1)
        pixels = values.expand(-1, *self.shape).permute(0, 2, 3, 1).reshape(-1, self.shape[0])
        return pixels.index_select(0, cells.flatten()).view(*cells.shape, -1).permute(0, 3, 1, 2)

    def pull(self, operation: Affine, rows: Tensor, after: Layout) -> Tensor:
        if isinstance(operation, Scale):
            return rows * after.take(operation.factor[None])
        assert isinstance(operation, Conv)
        # On maps this small, a product and a scattered sum are many times faster than a transposed convolution.
        slide, groups = operation.slide, (operation.groups, -1)
        taps = torch.einsum("rgohw,goiab->rhwabgi", rows.unflatten(1, groups), operation.weight.unflatten(0, groups))
        taps = taps.flatten(1)
        if after.row_shape[1:].numel() > 1 or slide.dilation != (1, 1):
            targets = torch.arange(self.row_shape.numel(), device=rows.device).view(*self.window.size, -1)
            for axis in (0, 1):
                targets = targets.unfold(axis, slide.span(axis), slide.stride[axis])[..., :: slide.dilation[axis]]
            targets = targets.movedim(2, -1).flatten().expand_as(taps)
            taps = rows.new_zeros(len(rows), self.row_shape.numel()).scatter_add_(1, targets, taps)
        rows = taps.view(len(rows), *self.window.size, -1)
        if slide.padding != (0, 0):
            down, across = (pixels == inside for pixels, inside in zip(self._pixels, self._inside, strict=True))
            rows.mul_((down[..., None] & across[:, None]).to(rows.dtype)[..., None])
        return rows.permute(0, 3, 1, 2)

    def places(self, cells: Tensor) -> Tensor:
        top, left = (pixels[:, 0].view(-1, 1, 1, 1) for pixels in self._pixels)
        places = (cells // self.shape[2] - top) * self.window.size[1] + cells % self.shape[2] - left
        return places.clamp(0, self.row_shape[1:].numel() - 1)  # only under coefficients that are zero

    def widen(self, rows: Tensor, wider: Layout) -> Tensor:
        if not isinstance(wider, Patches):
            whole = rows.new_zeros(len(rows), self.shape[0], self.shape[1:].numel())
            cells = self._cells.flatten(1)[:, None].expand(-1, self.shape[0], -1)
            return whole.scatter_add_(2, cells, rows.flatten(2)).view(-1, *self.shape)
        if wider.window == self.window:
            return rows
        top, left = (self.window.offset[axis] - wider.window.offset[axis] for axis in (0, 1))
        down, across = (wider.window.size[axis] - self.window.size[axis] for axis in (0, 1))
        return F.pad(rows, (left, across - left, top, down - top))
