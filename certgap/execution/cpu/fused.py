"""Frozen layers as one oneDNN call each, with the weights laid out for it once.

These are the operators that `torch.compile` would choose, without the wait for the compiler.
"""

import torch
from torch import Tensor, nn

from certgap.execution.hardware import has_bf16
from certgap.execution.layers import ConvAddRelu


class _Packed(nn.Module):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self._packed: dict[torch.dtype, Tensor] = {}

    def __getstate__(self) -> dict[str, object]:
        """Packed weights cannot be copied or pickled."""
        return super().__getstate__() | {"_packed": {}}

    @staticmethod
    def applies(x: Tensor) -> bool:
        return not torch.is_grad_enabled() and (x.dtype == torch.float32 or has_bf16(x.device))


class PackedLinear(_Packed):
    """A linear layer, for processors on which oneDNN's matrix products are faster than MKL's."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        if not self.applies(x):
            return self.linear(x)
        if x.dtype not in self._packed:
            rows = x.shape[:-1].numel()
            self._packed = {x.dtype: torch.ops.mkldnn._reorder_linear_weight(self.linear.weight.contiguous(), rows)}
        return torch.ops.mkldnn._linear_pointwise(x, self._packed[x.dtype], self.linear.bias, "none", [], "")


class FusedConv(_Packed, ConvAddRelu):
    """The result may overwrite the shortcut."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__(conv, relu)
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if not self.applies(x):
            return super().forward(x, shortcut)
        ops = torch.ops.mkldnn
        if x.dtype not in self._packed:
            self._packed = {x.dtype: ops._reorder_convolution_weight(self.conv.weight, *self.geometry, x.shape)}
        arguments = (x, self._packed[x.dtype], self.conv.bias, *self.geometry)
        if shortcut is None:
            return ops._convolution_pointwise(*arguments, "relu" if self.relu else "none", [], "")
        shortcut = shortcut.contiguous(memory_format=torch.channels_last)
        return ops._convolution_pointwise_.binary(
            shortcut, *arguments, "add", None, "relu" if self.relu else None, [], ""
        )
