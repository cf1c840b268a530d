"""The graph of a network whose weights change at every step."""

import torch
from torch import Tensor, nn

from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.recording import Recording, leaves, memory, record
from certgap.certification.bounds.tracing import Uploads, check, translate
from certgap.errors import InputError
from certgap.execution.cuda.graphs import PACKAGES, comparable
from certgap.execution.modes import eval_mode
from certgap.execution.profiling import has_hooks, is_made_of


def is_plain(network: nn.Module) -> bool:
    """Whether only known layers run, which choose their operators by their attributes alone."""
    return is_made_of(network, PACKAGES) and not has_hooks(network)


class Retracer:
    """Gives graphs that are differentiable in the present weights, however the network derives them.

    Recording costs more than all else, so a plain network's recording is kept while it reads the weights themselves.
    """

    def __init__(self) -> None:
        self._uploads: Uploads = {}
        self._checked: set[torch.Size] = set()
        self._kept: tuple[object, Recording] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy has other weights, and so starts anew."""
        return Retracer, ()

    @torch._disable_dynamo  # a compiled training step must not compile the recorder
    def __call__(self, network: nn.Module, images: Tensor) -> Graph:
        """The graph in eval mode. For each new shape of image, it is checked against the network's logits."""
        with eval_mode(network):
            graph = translate(self._recording(network, images[:1]), images[:1], self._uploads)
            if images.shape[1:] not in self._checked:
                check(graph, network, images[:4])
                self._checked.add(images.shape[1:])
        return graph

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
