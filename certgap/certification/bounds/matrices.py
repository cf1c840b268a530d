"""Matrices that multiply many columns at once, kept dense or sparse, whichever is faster."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.execution.hardware import is_accelerator

#: A CPU multiplies a matrix as a sparse one if no more than this share of it is filled. Measured with AVX2.
SPARSE = 0.35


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
    rows, columns = matrix.nonzero(as_tuple=True)
    values, order = matrix[rows, columns], columns.argsort(stable=True)

    def packed(rows: Tensor, columns: Tensor, values: Tensor, height: int) -> Sparse:
        return Sparse(torch.searchsorted(rows.contiguous(), torch.arange(height)).int(), columns.int(), values)

    height, width = matrix.shape
    return packed(rows, columns, values, height), packed(columns[order], rows[order], values[order], width)
