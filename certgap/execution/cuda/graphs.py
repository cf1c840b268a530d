"""A training step's loss and gradients as one CUDA graph, in place of hundreds of launches from Python."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call

from certgap.errors import one_line
from certgap.execution.profiling import has_hooks, is_made_of

Losses = Callable[[Tensor, Tensor], dict[str, Tensor]]
#: A graph repeats what Python chose while it was captured. These packages' layers choose by their attributes alone.
PACKAGES = ("torch.nn.modules.", "torchvision.", "certgap.")
#: The equal steps in a row after which one is captured. A ramp changes every step, and so runs without a graph.
PATIENCE = 3


class ReplayedLosses:
    """Runs `losses` as it is until its inputs' shapes and all settings have settled, and from then on as a graph."""

    def __init__(self) -> None:
        self._latest: object = None
        self._repeats = 0
        self._pending: _Graph | None = None
        self._captured: tuple[object, _Graph | None] = (None, None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy has other weights, and so starts anew."""
        return ReplayedLosses, ()

    def __call__(
        self, network: nn.Module, losses: Losses, images: Tensor, labels: Tensor, settings: object, direct: bool
    ) -> dict[str, Tensor]:
        """`losses(images, labels)`, which may depend on nothing but `network`, `settings` and the GPU's generator.

        With `direct`, the loss may come without a gradient, which `backward` then hands over. Autograd would take a
        third of a short step.
        """
        key = (settings, images.shape, images.dtype, labels.shape, labels.dtype, _state(network))
        self._repeats, self._latest = self._repeats + 1 if key == self._latest else 1, key
        if self._repeats == PATIENCE and key != self._captured[0]:
            self._captured = (key, None)  # which frees the last graph's memory
            self._captured = (key, _capture(network, losses, images, labels))
        known, graph = self._captured
        self._pending = None
        if not (graph and key == known):
            return losses(images, labels)
        if direct and all(map(_is_ordinary, graph.parameters)):
            self._pending = graph
        return graph.replay(images, labels, direct=self._pending is not None)

    def backward(self, weight: float) -> bool:
        """Stand in for the backward pass of `weight` times the last loss, if that loss has left it to us."""
        graph, self._pending = self._pending, None
        if graph:
            graph.hand_over(weight)
        return graph is not None


def _is_ordinary(parameter: Tensor) -> bool:
    return parameter.is_contiguous() and not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def comparable(value: object) -> object:
    """A setting, such as a mode or a dropout rate, in a form that shows whether a callback has changed it."""
    if isinstance(value, (int, float, tuple, str)):
        return value
    if isinstance(value, Tensor) and value.is_cuda:  # a graph reads it anew from that place
        return value.data_ptr()
    return value.tolist() if isinstance(value, (Tensor, np.ndarray, np.generic)) else id(value)


def _state(network: nn.Module) -> list[object]:
    return [
        (
            id(layer),
            [comparable(value) for name, value in vars(layer).items() if name[0] != "_"],
            len(layer._forward_hooks) + len(layer._forward_pre_hooks) + len(layer._backward_hooks),
            [
                (t.data_ptr(), t.requires_grad)
                for t in (*layer._parameters.values(), *layer._buffers.values())
                if t is not None
            ],
        )
        for layer in network.modules()
    ]


def _capture(network: nn.Module, losses: Losses, images: Tensor, labels: Tensor) -> "_Graph | None":
    foreign = any(layer._backward_hooks or isinstance(layer, nn.SyncBatchNorm) for layer in network.modules())
    # A graph keeps its activations' memory to itself. A step that needs much of it is too long to gain anyway.
    large = 4 * torch.cuda.max_memory_allocated(images.device) > torch.cuda.mem_get_info(images.device)[1]
    if foreign or large or has_hooks(network) or not is_made_of(network, PACKAGES):
        return None
    try:
        return _Graph(network, losses, images, labels)
    except RuntimeError as error:
        warnings.warn(f"Training goes on without a CUDA graph, more slowly: {one_line(error, 200)}", stacklevel=2)
        return None


class _Step(nn.Module):
    def __init__(self, network: nn.Module, losses: Losses) -> None:
        super().__init__()
        self.network, self.forward = network, losses


class _Graph:
    def __init__(self, network: nn.Module, losses: Losses, images: Tensor, labels: Tensor) -> None:
        step, self.inputs = _Step(network, losses), (images.clone(), labels.clone())
        trained = {name: parameter for name, parameter in step.named_parameters() if parameter.requires_grad}
        autocast = torch.is_autocast_enabled("cuda")

        def run(buffers: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[bool], Tensor]:
            # The parameters' own autograd nodes belong to another stream, and carry DDP's hooks.
            aliases = {name: parameter.detach().requires_grad_() for name, parameter in trained.items()}
            with torch.autocast("cuda", enabled=autocast, cache_enabled=False):
                terms = functional_call(step, aliases | buffers, self.inputs)
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(terms["loss"], list(aliases.values()), allow_unused=True)
            flat = torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
            return {name: term.detach() for name, term in terms.items()}, [g is not None for g in gradients], flat

        # A trial that leaves no trace. It warms the stream up, and finds any wait, which would break the capture.
        stream = torch.cuda.Stream(images.device)
        torch.cuda.synchronize(images.device)
        with torch.random.fork_rng([images.device], device_type="cuda"), torch.cuda.stream(stream), _waits_refused():
            run({name: buffer.clone() for name, buffer in step.named_buffers()})
        self.graph = torch.cuda.CUDAGraph()
        # A loader's or NCCL's own thread may call CUDA meanwhile.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.terms, used, self.gradients = run({})
        self.parameters = [parameter for parameter, is_used in zip(trained.values(), used, strict=True) if is_used]

    def hand_over(self, weight: float) -> None:
        """Add the last replay's gradients to the parameters', as `backward` would without hooks."""
        for parameter, gradient in zip(self.parameters, _parts(weight * self.gradients, self.parameters), strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def replay(self, images: Tensor, labels: Tensor, direct: bool) -> dict[str, Tensor]:
        self.inputs[0].copy_(images)
        self.inputs[1].copy_(labels)
        self.graph.replay()
        if direct:
            return self.terms | {"loss": self.terms["loss"].clone()}
        return self.terms | {"loss": _KnownGradients.apply(self.terms["loss"], self.gradients, *self.parameters)}


class _KnownGradients(torch.autograd.Function):
    """Hands the gradients over through autograd, so that DDP's and any other hooks see them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Tensor, *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.parameters = gradients, parameters
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_parts(weight * ctx.gradients, ctx.parameters)


def _parts(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split_with_sizes([parameter.numel() for parameter in parameters])
    return [part if like.ndim == 1 else part.view_as(like) for part, like in zip(parts, parameters, strict=True)]


@contextmanager
def _waits_refused() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
