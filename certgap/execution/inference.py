"""The fastest variant of a network that still gives its logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from certgap.errors import one_line
from certgap.execution.cpu.rewrite import CpuGraph
from certgap.execution.cuda.rewrite import GpuGraph
from certgap.execution.graph import Graph
from certgap.execution.hardware import is_accelerator, keep_freed_memory
from certgap.execution.layers import channels_last
from certgap.execution.modes import true_float32
from certgap.execution.profiling import agree, at_least_two, has_hooks, is_made_of, logits_of

_CPU_GRAPHS, _GPU_GRAPHS = ("matmuls", "folded"), {"cudnn": GpuGraph, "folded": Graph}


@dataclass(frozen=True)
class FastNetwork:
    """A network, the name of the speed-up behind it, and why each faster one gave way."""

    module: nn.Module
    method: str
    passed_over: tuple[str, ...] = ()

    def forward(self, images: Tensor) -> Tensor:
        """The logits. The images stay as they are, even if the network works in place."""
        if self.traced:
            return self.module(images)
        return self.module(channels_last(images.clone()) if self.method == "channels_last" else images.clone())

    @property
    def traced(self) -> bool:
        """A traced graph holds no state, so threads may share it. Code that we could not trace may hold some."""
        return self.method in (*_CPU_GRAPHS, *_GPU_GRAPHS)


@torch.no_grad()
def speed_up(network: nn.Module, example: Tensor, *, frozen: bool = True, half: bool = False) -> FastNetwork:
    """The first of several ever plainer variants of a network in eval mode that gives its logits on `example`.

    With `frozen`, `network` must be our own copy. Without, it is left as it is, and the result trains it.
    `half` chooses the rewrites that pay in half precision; the caller converts the result, or uses autocast.
    """
    keep_freed_memory()
    example = at_least_two(example)
    graphs: dict[str, Callable[[], Graph]]
    known: tuple[str, ...]
    if is_accelerator(example.device):
        # cuDNN's kernels for true float32 are 1.4 times as fast in the usual layout.
        last, known = half or not frozen, ("torch.nn.", "certgap.", "torchvision.models.resnet")
        graphs = {name: partial(kind, network, example[:2], frozen, last) for name, kind in _GPU_GRAPHS.items()}
    else:
        last, known = True, ("torch.nn.", "certgap.")
        graphs = {
            name: partial(CpuGraph, network, example[:2], frozen, half, name == "matmuls") for name in _CPU_GRAPHS
        }
    if has_hooks(network) or not (frozen or is_made_of(network, known)):
        graphs = {}
    passed_over: list[str] = []
    with true_float32(example.device):  # TF32 alone would make a variant differ
        reference = logits_of(network, example)
        for method in (*graphs, *["channels_last"] * last):
            try:
                module = graphs[method]().rewritten() if method in graphs else network
                if frozen and last:
                    lay_out_weights(module)
                if agree((fast := FastNetwork(module, method, tuple(passed_over))).forward(example), reference):
                    return fast
                passed_over.append(f"{method}: other logits")
            except Exception as error:  # tracing runs the user's code on stand-ins, and can fail in any way
                passed_over.append(f"{method}: {one_line(error, 120)}")
    for parameter in network.parameters() if frozen else ():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return FastNetwork(network, "plain", tuple(passed_over))


def lay_out_weights(module: nn.Module) -> None:
    """Make the convolutions' weights channels-last."""
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d):
            conv.to(memory_format=torch.channels_last)
