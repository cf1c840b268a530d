"""Running a network in eval mode and true float32, without changing the user's own."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from certgap.errors import InputError, one_line
from certgap.networks.outputs import return_logits


@torch.no_grad()
def frozen_copy(
    network: nn.Module, dtype: torch.dtype = torch.float32, device: torch.device | None = None
) -> nn.Module:
    """A copy in eval mode that takes no gradients and returns plain logits. The original is never run or changed."""
    try:
        # Pruning and weight normalisation leave a weight that is the result of a sum, which cannot be copied as it is.
        values = (value for module in network.modules() for value in vars(module).values())
        derived = {id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and value.grad_fn}
        copied = copy.deepcopy(network, derived)
        copied = (copied.to(device) if device else copied).to(dtype)  # in this order, since MPS has no float64
        return_logits(copied)
        return nn.Module.requires_grad_(copied.eval(), False)  # TorchScript hides the method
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
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as undo:
        for switch in switches:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # PyTorch's older flags raise when they are read while they disagree with the newer ones, so both are set.
        with suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
