"""The fastest variant of a network that still gives its logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from certgap.execution.cpu.fast_layers import channels_last
from certgap.execution.hardware import keep_freed_memory
from certgap.execution.profiling import agree, logits_of, profile
from certgap.execution.rewrite import has_hooks, rewrite
from certgap.networks.normalize import Normalize

Forward = Callable[[Tensor], Tensor]
#: The largest activation of a piece of a training batch on a CPU.
PIECE_BYTES = 12 << 20


@dataclass(frozen=True)
class FastNetwork:
    """A network, and the name of the speed-up behind it."""

    module: nn.Module
    method: str

    def forward(self, images: Tensor) -> Tensor:
        return self.module(channels_last(images) if self.method == "channels_last" else images)

    @property
    def traced(self) -> bool:
        """A traced graph holds no state, so threads may share it. Code that we could not trace may hold some."""
        return self.method in ("matmuls", "folded")


@torch.no_grad()
def speed_up(network: nn.Module, example: Tensor, *, frozen: bool = True, bf16: bool = False) -> FastNetwork:
    """The first of several ever plainer variants of a network in eval mode that gives its logits on `example`.

    With `frozen`, `network` must be our own copy. Without, it is left as it is, and the result trains it.
    `bf16` chooses the rewrites that pay in that precision; the caller converts the result, or uses autocast.
    """
    keep_freed_memory()
    reference = logits_of(network, example)

    methods = ["channels_last"]
    if not has_hooks(network) and (frozen or _is_plain_sequence(network)):
        methods = ["matmuls"] * (example.device.type == "cpu") + ["folded", *methods]
    for method in methods:
        try:
            module = network
            if method != "channels_last":
                module = rewrite(network, example[:2], frozen=frozen, matmuls=method == "matmuls", bf16=bf16)
            for conv in module.modules() if frozen else ():
                if isinstance(conv, nn.Conv2d):
                    conv.to(memory_format=torch.channels_last)
            if agree((fast := FastNetwork(module, method)).forward(example.clone()), reference):
                return fast
        except Exception:  # tracing runs the user's code on stand-ins, and can fail in any way
            continue
    for parameter in network.parameters() if frozen else ():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return FastNetwork(network, "plain")


def for_training(network: nn.Module, example: Tensor, bf16: bool) -> Forward:
    """A faster way to train a network, which is now in eval mode.

    A large batch runs in pieces, unless a layer keeps statistics. The allocator would get larger activations from
    the system at every step, and faulting their pages in takes longer than the arithmetic.
    """
    fast = speed_up(network, example, frozen=False, bf16=bf16)
    if example.device.type != "cpu" or not fast.traced or any(map(_keeps_statistics, network.modules())):
        return fast.forward
    piece = max(PIECE_BYTES // profile(network, example).activation_bytes, 16)

    def forward(images: Tensor) -> Tensor:
        if len(images) <= piece:
            return fast.forward(images)
        return torch.cat([fast.forward(part.clone()) for part in images.chunk(-(-len(images) // piece))])

    return forward


def _keeps_statistics(layer: nn.Module) -> bool:
    """Whether a training pass may pool its images, or update a state as spectral normalisation does."""
    return isinstance(layer, _NormBase) or (type(layer) is not Normalize and bool(list(layer.buffers(recurse=False))))


def _is_plain_sequence(network: nn.Module) -> bool:
    """Whether no code but PyTorch's runs. A trace would freeze other code's mode switches and random choices."""
    return all(
        type(module).forward is nn.Sequential.forward or type(module).__module__.startswith(("torch.nn.", "certgap."))
        for module in network.modules()
    )
