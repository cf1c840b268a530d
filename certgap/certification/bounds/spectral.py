"""Upper bounds on spectral norms. A power iteration approaches from below, and so must never certify."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

#: Far above the relative error of a singular value in float64.
ROUNDING = 1e-10


def of_matrices(matrices: Tensor) -> Tensor:
    """The largest singular value of any of the matrices."""
    return torch.linalg.matrix_norm(matrices, 2).max() * (1 + ROUNDING)


def of_convolution(
    weight: Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int, outputs: Sequence[int]
) -> Tensor:
    """For any zero padding, and so many outputs down and across (Sedghi et al., https://arxiv.org/abs/1805.10408).

    Each phase of a stride becomes a channel of its own, which leaves a stride of 1. That convolution is a submatrix of
    a circular one on a map large enough not to wrap, whose singular values are those of its matrix at each frequency.
    """
    spans = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    taps = [math.ceil(span / step) for span, step in zip(spans, stride, strict=True)]
    kernel = weight.new_zeros(*weight.shape[:2], *spans)
    kernel[..., :: dilation[0], :: dilation[1]] = weight
    kernel = F.pad(kernel, (0, taps[1] * stride[1] - spans[1], 0, taps[0] * stride[0] - spans[0]))
    phases = kernel.view(groups, len(weight) // groups, -1, taps[0], stride[0], taps[1], stride[1])
    phases = phases.permute(3, 5, 0, 1, 2, 4, 6).flatten(4)
    down, across = (count + size - 1 if size > 1 else 1 for count, size in zip(outputs, taps, strict=True))
    rows = torch.fft.rfft(phases, down, dim=0)
    return torch.stack([of_matrices(torch.fft.fft(row, across, dim=0)) for row in rows]).max()
