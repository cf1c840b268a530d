"""Running a network in eval mode and true float32, without changing the user's own."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from certgap.errors import InputError, one_line


@torch.no_grad()
def frozen_copy(network: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A copy in eval mode that takes no gradients. The user's own module is never run or changed."""
    try:
        return nn.Module.requires_grad_(copy.deepcopy(network).to(dtype).eval(), False)  # TorchScript hides the method
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"certgap works on a copy of the network, and copy.deepcopy failed: {one_line(error)}"
        ) from error


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Put a network in eval mode, and afterwards give each layer the mode that it had."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Switch off autocast, TF32 and every other silent loss of precision that the caller may have enabled."""
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value
