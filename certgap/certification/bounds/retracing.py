"""The graph of a network whose weights change at every step."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.recording import Recording, leaves, memory, record
from certgap.certification.bounds.rules import Statistics
from certgap.certification.bounds.tracing import check, translate
from certgap.certification.bounds.values import Uploads
from certgap.errors import InputError
from certgap.execution.cuda.graphs import PACKAGES, comparable
from certgap.execution.hardware import keep_freed_memory
from certgap.execution.layers import channels_last
from certgap.execution.modes import eval_mode
from certgap.execution.profiling import has_hooks, is_made_of


def is_plain(network: nn.Module) -> bool:
    """Whether only known layers run, which choose their operators by their attributes alone."""
    return is_made_of(network, PACKAGES) and not has_hooks(network)


class _Moments(torch.autograd.Function):
    """Each channel's mean and biased variance. `var_mean` and its gradient are slow on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.mean(others := (0, *range(2, x.ndim)), keepdim=True)
        ctx.save_for_backward(deviations := x - mean)
        return mean.flatten(), deviations.square().mean(others)

    @staticmethod
    def backward(ctx: Any, for_mean: Tensor, for_variance: Tensor) -> Tensor:
        (deviations,) = ctx.saved_tensors
        channels, share = (-1, *[1] * (deviations.ndim - 2)), deviations.shape[1] / deviations.numel()
        return (deviations * (2 * share * for_variance).view(channels)).add_((share * for_mean).view(channels))


def training_pass(network: nn.Module, images: Tensor) -> tuple[Tensor, Statistics]:
    """The network's logits as it is, and what each batch norm in training mode normalised by. All is differentiable."""
    # Other code may need the usual layout for a `view`. Any may change its input in place, as `x -= mean` does.
    inputs = images.clone(memory_format=torch.contiguous_format)
    inputs = channels_last(inputs) if is_plain(network) else inputs
    found: Statistics = {}

    def gather(layer: _BatchNorm, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x = (*args, *kwargs.values())[0]
        found[id(layer.running_mean)] = _Moments.apply(x.to(layer.running_mean))

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, _BatchNorm) and layer.training and layer.running_mean is not None:
                hooks.enter_context(layer.register_forward_pre_hook(gather, with_kwargs=True))
        return network(inputs), found


class Retracer:
    """Gives graphs that are differentiable in the present weights, however the network derives them.

    Recording costs more than all else, so a plain network's recording is kept while it reads the weights themselves.
    """

    def __init__(self, relus: bool = True) -> None:
        self._relus = relus
        self._uploads: Uploads = {}
        self._checked: set[torch.Size] = set()
        self._kept: tuple[object, Recording] | None = None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        """A copy has other weights, and so starts anew."""
        return Retracer, (self._relus,)

    @torch._disable_dynamo  # a compiled training step must not compile the recorder
    def __call__(self, network: nn.Module, images: Tensor, statistics: Statistics | None = None) -> Graph:
        """The graph in eval mode, but for `statistics`. Each new shape of image is checked against the logits."""
        with eval_mode(network):
            graph = partial(translate, self._recording(network, images[:1]), images[:1], self._uploads, self._relus)
            if images.shape[1:] not in self._checked:
                keep_freed_memory()
                check(graph({}), network, images[:4])
                self._checked.add(images.shape[1:])
        return graph(statistics or {})

    def _recording(self, network: nn.Module, image: Tensor) -> Recording:
        if not is_plain(network):
            # Once it has optimised itself, TorchScript hands its operators detached weights.
            if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules()):
                raise InputError("bounds cannot train a TorchScript network: train it before it is scripted")
            return record(network, image)
        weights = {id(t): (memory(t), t.requires_grad) for t in (*network.parameters(), *network.buffers())}
        settings = [
            (layer, [comparable(value) for name, value in vars(layer).items() if name[0] != "_"])
            for layer in network.modules()
        ]
        key = (image.shape, image.dtype, weights, settings)
        if self._kept and self._kept[0] == key:
            return self._kept[1]
        recording = record(network, image)
        constants = leaves(Tensor, [call.args for call in recording.calls])
        direct = all(id(constant) in weights or id(constant._base) in weights for constant in constants)
        self._kept = (key, recording) if direct else None
        return recording
