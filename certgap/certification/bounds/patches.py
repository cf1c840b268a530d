"""Where rows of coefficients lie in a node's output.

A neuron of a convolution depends on a small patch of each earlier map, so its row is stored for that patch alone.
Rows are shaped (rows, ...), but in memory that dimension comes last: patches are too small to vectorise over.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.certification.bounds.operations import Affine, Conv, Linear, Scale, Slide
from certgap.execution.hardware import is_accelerator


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
        rows = values.new_zeros(self.row_shape.numel(), len(neurons))
        return rows.scatter_(0, neurons[None], values[None]).view(*self.row_shape, -1).movedim(-1, 0)

    def take(self, values: Tensor) -> Tensor:
        """The values under each row. `values` holds each image's, or one set for all that broadcasts to the output."""
        if len(values) == 1:
            return values
        if is_accelerator(values.device):  # one call where the CPU's order in memory takes seven
            return values.index_select(0, self.owners)
        picked = values.flatten(1).T.gather(1, self.owners.expand(values[0].numel(), -1))
        return picked.view(*values.shape[1:], -1).movedim(-1, 0)

    def pull(self, operation: Affine, rows: Tensor, after: "Layout") -> Tensor:
        """`rows · W`, from the layout `after` into this one."""
        if isinstance(operation, Linear):
            return (operation.weight.T @ rows.T).view(*self.shape, -1).movedim(-1, 0)
        if not isinstance(operation, Conv) or rows.dtype != torch.float64 or is_accelerator(rows.device):
            return operation.pull(rows, self.shape)
        # A CPU has no fast convolution in float64.
        (top, left), (height, width) = operation.slide.padding, self.shape[1:]
        padded = _transposed(operation, rows, (height + 2 * top, width + 2 * left))
        return padded[..., top : top + height, left : left + width]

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
        """The vertical and the horizontal places of each row's pixels, shaped (height, rows) and (width, rows)."""
        return tuple(
            torch.add(torch.arange(offset, offset + size, device=origin.device)[:, None], origin, alpha=stride)
            for origin, stride, offset, size in zip(self.origins, *self.window, strict=True)
        )

    @cached_property
    def _inside(self) -> tuple[Tensor, Tensor]:
        """Those places, moved into the map."""
        return self._pixels[0].clamp(0, self.shape[1] - 1), self._pixels[1].clamp(0, self.shape[2] - 1)

    @cached_property
    def _cells(self) -> Tensor:
        """The same as positions in a flattened channel of the map, shaped (height, width, rows)."""
        return torch.add(self._inside[1], self._inside[0][:, None], alpha=self.shape[2])

    @cached_property
    def _owned_cells(self) -> Tensor:
        """The same in that channel of all images, laid end to end."""
        return torch.add(self._cells, self.owners, alpha=self.shape[1:].numel())

    def take(self, values: Tensor) -> Tensor:
        if values.shape[2:].numel() == 1:
            return super().take(values)
        cells = self._cells if len(values) == 1 else self._owned_cells
        channels = values.expand(-1, *self.shape).transpose(0, 1).flatten(1)
        picked = channels.gather(1, cells.flatten().expand(len(channels), -1))
        return picked.view(-1, *cells.shape).movedim(-1, 0)

    def pull(self, operation: Affine, rows: Tensor, after: Layout) -> Tensor:
        if isinstance(operation, Scale):
            return rows * after.take(operation.factor[None])
        assert isinstance(operation, Conv)
        rows = _transposed(operation, rows, self.window.size)
        if operation.slide.padding != (0, 0):
            down, across = (pixels == inside for pixels, inside in zip(self._pixels, self._inside, strict=True))
            rows.mul_((down[:, None] & across).to(rows.dtype).permute(2, 0, 1)[:, None])
        return rows

    def places(self, cells: Tensor) -> Tensor:
        top, left = (pixels[0].view(-1, 1, 1, 1) for pixels in self._pixels)
        places = (cells // self.shape[2] - top) * self.window.size[1] + cells % self.shape[2] - left
        return places.clamp(0, self.row_shape[1:].numel() - 1)  # only under coefficients that are zero

    def widen(self, rows: Tensor, wider: Layout) -> Tensor:
        if not isinstance(wider, Patches):
            whole = rows.new_zeros(self.shape[0], self.shape[1:].numel(), len(rows))
            cells = self._cells.flatten(0, 1).expand(self.shape[0], -1, -1)
            whole.scatter_add_(1, cells, rows.movedim(0, -1).flatten(1, 2))
            return whole.view(*self.shape, -1).movedim(-1, 0)
        if wider.window == self.window:
            return rows
        top, left = (self.window.offset[axis] - wider.window.offset[axis] for axis in (0, 1))
        down, across = (wider.window.size[axis] - self.window.size[axis] for axis in (0, 1))
        return F.pad(rows.movedim(0, -1), (0, 0, left, across - left, top, down - top)).movedim(-1, 0)


def _transposed(conv: Conv, rows: Tensor, size: Sequence[int]) -> Tensor:
    """`rows · W` on a map of this size that includes the padding: one product, and then a sum over the taps."""
    slide, channels = conv.slide, conv.groups * conv.weight.shape[1]
    weight = conv.weight.unflatten(0, (conv.groups, -1)).flatten(2)
    taps = weight.mT @ rows.movedim(0, -1).reshape(*weight.shape[:2], -1)
    if rows.shape[2:].numel() > 1 or tuple(size) != slide.kernel:
        targets = torch.arange(channels * math.prod(size), device=rows.device).view(channels, *size)
        for axis in (0, 1):
            targets = targets.unfold(axis + 1, slide.span(axis), slide.stride[axis])[..., :: slide.dilation[axis]]
        whole = rows.new_zeros(channels * math.prod(size), len(rows))
        taps = whole.index_add_(0, targets.permute(0, 3, 4, 1, 2).flatten(), taps.view(-1, len(rows)))
    return taps.view(channels, *size, -1).movedim(-1, 0)
