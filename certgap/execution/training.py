"""Faster ways to train a network, which leave it as it is."""

import logging

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from certgap.execution.hardware import is_accelerator
from certgap.execution.inference import speed_up
from certgap.execution.layers import Forward
from certgap.execution.profiling import profile
from certgap.networks.normalize import Normalize

#: The largest activation of a piece of a training batch on a CPU.
PIECE_BYTES = 12 << 20


def for_training(network: nn.Module, example: Tensor, half: bool) -> Forward:
    """A faster way to train a network, which is now in eval mode.

    A large batch runs in pieces, unless a layer keeps statistics. The allocator would get larger activations from
    the system at every step, and faulting their pages in takes longer than the arithmetic.
    """
    fast = speed_up(network, example, frozen=False, half=half)
    for cause in fast.passed_over:
        logging.getLogger(__name__).info("Training does without a rewrite, %s", cause)
    if is_accelerator(example.device) or not fast.traced or any(map(_keeps_statistics, network.modules())):
        return fast.forward
    piece = max(PIECE_BYTES // profile(network, example).activation_bytes, 16)

    def forward(images: Tensor) -> Tensor:
        if len(images) <= piece:
            return fast.forward(images)
        return torch.cat([fast.forward(part) for part in images.chunk(-(-len(images) // piece))])

    return forward


def _keeps_statistics(layer: nn.Module) -> bool:
    """Whether a training pass may pool its images, or update a state as spectral normalisation does."""
    return isinstance(layer, _NormBase) or (type(layer) is not Normalize and bool(list(layer.buffers(recurse=False))))
