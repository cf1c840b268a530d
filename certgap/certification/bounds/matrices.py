"""Matrices that multiply many columns at once, kept dense or sparse, whichever is faster."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.execution.hardware import is_accelerator

#: A CPU multiplies a matrix as a sparse one if no more than this share of it is filled. Measured with AVX2.
SPARSE = 0.35
#: A matrix is packed so many values at a time, since the indices of all would take more memory than the result.
PACKED_VALUES = 1 << 18


class Sparse(NamedTuple):
    """Compressed rows."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    def float(self) -> "Sparse":
        return self._replace(values=self.values.float())

    def __matmul__(self, other: Tensor) -> Tensor:
        """A weighted sum of embeddings is this product, and is twice as fast as that of `torch.sparse`."""
        return F.embedding_bag(self.columns, other, self.starts, mode="sum", per_sample_weights=self.values)


Matrix = Tensor | Sparse


def both_ways(matrix: Tensor) -> tuple[Matrix, Matrix]:
    """The matrix and its transpose."""
    if is_accelerator(matrix.device) or matrix.count_nonzero() > SPARSE * matrix.numel():
        return (dense := matrix.contiguous()), dense.T
    return _packed(matrix), _packed(matrix.T)


def in_float32(matrix: Matrix, transposed: Matrix) -> tuple[Matrix, Matrix]:
    """The same pair. A dense matrix still shares its memory with its transpose."""
    rough = matrix.float()
    return rough, rough.T if isinstance(rough, Tensor) else transposed.float()


def _packed(matrix: Tensor) -> Sparse:
    def entries(part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = (part := part.contiguous()).nonzero(as_tuple=True)
        return rows.bincount(minlength=len(part)), columns.int(), part[rows, columns]

    parts = map(entries, matrix.split(max(PACKED_VALUES // matrix.shape[1], 1)))
    counts, columns, values = map(torch.cat, zip(*parts, strict=True))
    return Sparse((counts.cumsum(0) - counts).int(), columns, values)
