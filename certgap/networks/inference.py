"""A private, checked and fast copy of a user's network."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certgap.errors import InputError, one_line
from certgap.networks.fast_layers import channels_last
from certgap.networks.hardware import keep_freed_memory
from certgap.networks.rewrite import has_hooks, rewrite

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Profile:
    """What one image costs a network, and what comes out."""

    classes: int
    multiply_adds: int
    activation_bytes: int
    weight_bytes: int
    #: The output looks like a softmax's. Votes do not care; gradients need its logarithm.
    probabilities: bool

    def chunk(self, device: torch.device) -> int:
        """Images a pass: few enough that activations stay in the cache, and enough to pay for reading the weights."""
        if device.type == "cpu":
            wanted, most = max(3 << 20, self.weight_bytes // 3) // self.activation_bytes, 256
        else:
            wanted, most = (512 << 20) // self.activation_bytes, 8192
        chunk = min(1 << max(wanted.bit_length() - 1, 0), most)
        # In a batch-last layout, a large power of two would map every row to the same cache sets.
        return chunk + 8 if device.type == "cpu" and chunk >= 64 else chunk


@dataclass(frozen=True)
class FastNetwork:
    """A network, and the name of the speed-up behind it."""

    module: nn.Module
    method: str

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images if self.method == "plain" else channels_last(images))

    @property
    def thread_safe(self) -> bool:
        """A traced graph holds no state. Code that we could not trace may."""
        return self.method in ("matmuls", "folded")


def frozen_copy(network: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A copy in eval mode that takes no gradients. The user's own module is never run or changed."""
    try:
        return copy.deepcopy(network).to(dtype).eval().requires_grad_(False)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"certgap works on a copy of the network, and copy.deepcopy failed: {one_line(error)}"
        ) from error


def check_finite(all_finite: Tensor) -> None:
    """Stop on non-finite logits: their argmax looks like a class, and would be certified."""
    if not all_finite:
        raise InputError("the network returned non-finite logits (NaN or infinity), which cannot be certified")


def logits_of(network: nn.Module, images: Tensor) -> Tensor:
    """Run a network, and refuse it unless it reads these images and returns logits."""
    try:
        logits = network(images.clone())
    except (RuntimeError, AssertionError) as error:
        shape = list(images.shape[1:])
        raise InputError(f"the network cannot read images of shape {shape}: {one_line(error)}") from error
    if not isinstance(logits, Tensor):
        raise InputError(f"the network returns a {type(logits).__name__}; wrap it so that it returns the logits alone")
    if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < 2:
        raise InputError(f"the network must return logits of 2 or more classes an image, not {list(logits.shape)}")
    return logits


@torch.no_grad()
def profile(network: nn.Module, example: Tensor) -> Profile:
    """Run a frozen network on a batch, refuse it unless it is a deterministic classifier, and measure it."""
    sizes, multiply_adds = [example.numel()], [0]

    def measure(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())
            if isinstance(module, nn.Conv2d | nn.Linear):
                multiply_adds.append(output.numel() * module.weight[0].numel())

    watched = [m for m in network.modules() if not isinstance(m, torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(measure) for module in watched]
    try:
        logits = logits_of(network, example)
    finally:
        for hook in hooks:
            hook.remove()
    check_finite(logits.isfinite().all())
    if not _agree(network(example.clone()), logits):
        raise InputError("the network is random in eval mode: it gave different logits for the same images")
    if not _agree(network(example[:2].clone()), logits[:2]):
        raise InputError("the network's logits for an image depend on the rest of its batch, even in eval mode")
    weights = sum(parameter.numel() for parameter in network.parameters())
    return Profile(
        classes=logits.shape[1],
        multiply_adds=max(sum(multiply_adds) // len(example), weights, example[0].numel()),
        activation_bytes=4 * max(sizes) // len(example),
        weight_bytes=4 * weights,
        probabilities=bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all()),
    )


def _agree(logits: Tensor, reference: Tensor) -> bool:
    """Equal up to the rounding that another order of float32 sums brings."""
    spread = (reference.amax(1) - reference.amin(1)).max()
    return logits.shape == reference.shape and bool(
        (logits - reference).abs().max() <= 1e-4 * spread + 1e-5 * reference.abs().max()
    )


@torch.no_grad()
def speed_up(network: nn.Module, example: Tensor, *, frozen: bool = True, matmuls: bool = True) -> FastNetwork:
    """The first of several ever plainer variants of a network in eval mode that gives its logits on `example`.

    With `frozen`, `network` must be our own copy. Without, it is left as it is, and the result trains it.
    """
    keep_freed_memory()
    reference = logits_of(network, example)

    methods = ["channels_last"]
    if not has_hooks(network) and (frozen or _is_plain_sequence(network)):
        methods = ["matmuls"] * (matmuls and example.device.type == "cpu") + ["folded", *methods]
    for method in methods:
        try:
            module = network
            if method != "channels_last":
                module = rewrite(network, example[:2], frozen=frozen, matmuls=method == "matmuls")
            for conv in module.modules() if frozen else ():
                if isinstance(conv, nn.Conv2d):
                    conv.to(memory_format=torch.channels_last)
            if _agree((fast := FastNetwork(module, method)).forward(example.clone()), reference):
                return fast
        except Exception:  # tracing runs the user's code on stand-ins, and can fail in any way
            continue
    for parameter in network.parameters() if frozen else ():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return FastNetwork(network, "plain")


def _is_plain_sequence(network: nn.Module) -> bool:
    """Whether no code but PyTorch's runs. A trace would freeze other code's mode switches and random choices."""
    return all(
        type(module).forward is nn.Sequential.forward or type(module).__module__.startswith(("torch.nn.", "certgap."))
        for module in network.modules()
    )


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
