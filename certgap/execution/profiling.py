"""Checking that a network is a deterministic classifier, and measuring what it costs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from certgap.errors import InputError, one_line
from certgap.execution.hardware import is_accelerator, is_out_of_memory
from certgap.execution.modes import true_float32

#: The largest activation of a chunk on a CUDA device, in float32.
GPU_CHUNK_BYTES = 1 << 30


@dataclass(frozen=True)
class Profile:
    """What one image costs a network, and what comes out."""

    classes: int
    multiply_adds: int
    #: The convolutions and linear layers that share those.
    layers: int
    #: The largest activation; and the outputs of all those layers, which is about what a backward pass keeps.
    activation_bytes: int
    kept_bytes: int
    weight_bytes: int
    #: The output looks like a softmax's. Votes do not care; gradients need its logarithm.
    probabilities: bool
    #: It has depthwise convolutions or layer norms, and so spends much of its time outside dense products.
    light: bool

    def chunk(self, device: torch.device) -> int:
        """Images a pass: few enough that activations stay in the cache, and enough to pay for the fixed costs."""
        if is_accelerator(device):
            return max(min(_power_of_two(_room(device) // self.activation_bytes), 1 << 15), 2)
        wanted = max(3 << 20, self.weight_bytes // 3) // self.activation_bytes
        # On large images, a network of many cheap layers would spend its time in calling them.
        wanted = max(
            wanted, min((32 << 20) * self.layers // self.multiply_adds, (24 << 20) // self.activation_bytes, 8)
        )
        chunk = min(_power_of_two(wanted), 256)
        # In a batch-last layout, a large power of two would map every row to the same cache sets.
        return chunk + 8 if chunk >= 64 else chunk

    def gradient_chunk(self, device: torch.device) -> int:
        """Images a backward pass on a GPU."""
        return max(min(self.chunk(device), _power_of_two(8 * _room(device) // self.kept_bytes)), 2)


def _room(device: torch.device) -> int:
    return GPU_CHUNK_BYTES if device.type == "cuda" else GPU_CHUNK_BYTES // 8  # a Mac's memory is shared


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)


def check_finite(all_finite: Tensor) -> None:
    """Stop unless each image's top logit is finite, which rules out any NaN and allows classes masked with −∞.

    The argmax of other logits looks like a class, and would be certified.
    """
    if not all_finite:
        raise InputError("the network returned non-finite logits (NaN or infinity), which cannot be certified")


def at_least_two(images: Tensor) -> Tensor:
    """A single image twice, since a network with a bare `squeeze()` would drop its batch dimension."""
    return torch.cat([images, images]) if len(images) == 1 else images


def logits_of(network: nn.Module, images: Tensor) -> Tensor:
    """Run a network, and refuse it unless it reads these images and returns logits."""
    count, images = len(images), at_least_two(images)
    try:
        logits = network(images.clone())
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        shape = list(images.shape[1:])
        raise InputError(f"the network cannot read images of shape {shape}: {one_line(error)}") from error
    if not isinstance(logits, Tensor):
        raise InputError(f"the network returns a {type(logits).__name__}; wrap it so that it returns the logits alone")
    if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < 2:
        raise InputError(f"the network must return logits of 2 or more classes an image, not {list(logits.shape)}")
    return logits[:count]


def run_hooked(network: nn.Module, images: Tensor, hooks: list[RemovableHandle]) -> Tensor:
    """`logits_of`, after which the hooks that watched it are removed."""
    try:
        return logits_of(network, images)
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def measured(network: nn.Module, example: Tensor) -> tuple[Profile, Tensor]:
    """Run a frozen network on a batch of two or more images. Gives what that cost, and the logits."""
    sizes, kept, multiply_adds = [example.numel()], [example.numel()], []

    def measure(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())
            if isinstance(module, nn.Conv2d | nn.Linear):
                kept.append(output.numel())
                multiply_adds.append(output.numel() * module.weight[0].numel())

    watched = [m for m in network.modules() if not isinstance(m, torch.jit.ScriptModule)]
    logits = run_hooked(network, example, [module.register_forward_hook(measure) for module in watched])
    weights = sum(parameter.numel() for parameter in network.parameters())
    cost = Profile(
        classes=logits.shape[1],
        multiply_adds=max(sum(multiply_adds) // len(example), weights, example[0].numel()),
        layers=len(multiply_adds),
        activation_bytes=4 * max(sizes) // len(example),
        kept_bytes=4 * sum(kept) // len(example),
        weight_bytes=4 * weights,
        probabilities=bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all()),
        light=any(
            isinstance(m, nn.LayerNorm) or (isinstance(m, nn.Conv2d) and m.groups == m.in_channels > 1) for m in watched
        ),
    )
    return cost, logits


@torch.no_grad()
def profile(network: nn.Module, example: Tensor) -> Profile:
    """Measure a frozen network on a batch, and refuse it unless it is a deterministic classifier."""
    example = at_least_two(example)
    with true_float32(example.device):  # TF32 rounds in another way for each size of batch
        cost, logits = measured(network, example)
        check_finite(logits.amax(1).isfinite().all())
        if not agree(network(example.clone()), logits):
            raise InputError("the network is random in eval mode: it gave different logits for the same images")
        # Companions that pass the example's extremes move any statistic of the batch, its minimum and maximum too.
        reach = example.abs().max() + 0.5
        pairs = (torch.stack([image, image + shift * reach]) for image, shift in zip(example, (2, -3), strict=False))
        if not agree(torch.stack([network(pair)[0] for pair in pairs]), logits[:2]):
            raise InputError(
                "the network's logits for an image depend on the rest of its batch, even in eval mode, "
                "as under dynamic quantisation or a maximum over the batch"
            )
    return cost


@torch.no_grad()
def has_narrow_conv(network: nn.Module, example: Tensor) -> bool:
    """Whether a padded convolution meets a map narrower than its stride.

    In bf16 on a CPU, PyTorch 2.14 fills part of such a layer's weight gradient from uninitialised memory.
    """
    found = []

    def look(conv: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        found.append(bool(inputs) and conv.padding != (0, 0) and inputs[0].shape[-1] < conv.stride[1])

    hooks = [layer.register_forward_pre_hook(look) for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    run_hooked(network, example, hooks)
    return any(found)


def agree(logits: Tensor, reference: Tensor) -> bool:
    """Equal up to the rounding that another order of float32 sums brings."""
    if logits.shape != reference.shape:
        return False
    masked = reference == -math.inf
    known = torch.where(masked, reference.amax(1, keepdim=True), reference)
    spread = (known.amax(1) - known.amin(1)).max()
    close = (logits - known).abs() <= 1e-4 * spread + 1e-5 * known.abs().max()
    return bool(torch.where(masked, logits == reference, close).all())


def has_hooks(network: nn.Module) -> bool:
    """Whether any module has a forward hook, which tracing would lose."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())


def is_made_of(network: nn.Module, packages: tuple[str, ...]) -> bool:
    """Whether only these packages' code runs. A trace would freeze other code's mode switches and random choices."""
    return all(
        not isinstance(module, torch.jit.ScriptModule)
        and (type(module).forward is nn.Sequential.forward or type(module).__module__.startswith(packages))
        for module in network.modules()
    )
