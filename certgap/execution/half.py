"""A frozen network in bf16 or fp16, with as little error as its speed allows."""

import torch
from torch import Tensor, fx, nn

from certgap.execution.cpu.fused import PackedLinear
from certgap.execution.graph import entrance, insert_after
from certgap.execution.inference import Forward, speed_up
from certgap.execution.layers import ConvAddRelu
from certgap.execution.modes import frozen_copy
from certgap.execution.profiling import run_hooked

#: fp16 serves only if the values seen on the example could grow by this factor before they overflow.
FP16_HEADROOM = 16


@torch.no_grad()
def in_half(network: nn.Module, example: Tensor, dtype: torch.dtype) -> Forward | None:
    """A version of a frozen network in `dtype`, from float32 images to float32 logits, if the network can run so."""
    fast = speed_up(frozen_copy(network), example, half=True)  # first, so that batch norm is folded in float32
    if dtype == torch.float16 and FP16_HEADROOM * _largest_value(fast.module, example) > torch.finfo(dtype).max:
        return None
    if fast.traced and isinstance(fast.module, fx.GraphModule):
        for conv, (means, steadiness) in _inputs_of_convs(fast.module, example).items():
            _round_without_drift(conv, means, steadiness, dtype)
        _convert_middle(fast.module, dtype)
    else:
        fast.module.to(dtype)

    def forward(images: Tensor) -> Tensor:
        return fast.forward(images if fast.traced else images.to(dtype)).float()

    try:
        forward(example)
    except Exception:  # the user's code may refuse half precision in any way
        return None
    return forward


def _largest_value(module: nn.Module, example: Tensor) -> float:
    """The largest finite magnitude of any weight or layer's output."""
    values = [example.abs().max(), nn.utils.get_total_norm(module.parameters(), torch.inf).to(example)]

    def measure(_: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor) and output.dtype == example.dtype:
            values.append(torch.linalg.vector_norm(output, torch.inf))

    layers = [layer for layer in module.modules() if not isinstance(layer, torch.jit.ScriptModule)]
    run_hooked(module, example, [layer.register_forward_hook(measure) for layer in layers])
    return float(torch.stack(values).nan_to_num(0, 0).max())


def _inputs_of_convs(module: nn.Module, example: Tensor) -> dict[nn.Conv2d, tuple[Tensor, Tensor]]:
    """Each convolution's mean input by channel, and the steady share of the input's power along those means."""
    found = {}

    def measure(layer: ConvAddRelu, inputs: tuple[Tensor, ...]) -> None:
        means = inputs[0].mean((0, 2, 3))
        along = inputs[0].movedim(1, -1) @ means
        found[layer.conv] = means, along.mean().square() / along.square().mean()

    layers = [layer for layer in module.modules() if isinstance(layer, ConvAddRelu) and layer.conv.groups == 1]
    run_hooked(module, example, [layer.register_forward_pre_hook(measure) for layer in layers])
    return found


def _round_without_drift(conv: nn.Conv2d, means: Tensor, steadiness: Tensor, dtype: torch.dtype) -> None:
    """Nudge the weights so that, on the mean input, their rounding errors cancel each other's and the bias's.

    Such a drift is the same at every pixel, so no pooling averages it out. It is about half of a ResNet's error.
    """
    weight = conv.weight.movedim(1, -1)
    exact, direction = weight.flatten(1), means.repeat(weight.shape[1:3].numel())
    goal = 0.0 if conv.bias is None else steadiness * (conv.bias - conv.bias.to(dtype))
    nudged = exact.clone()
    for step in (1.0, 0.7, 0.5):  # rounding is a staircase, on which full steps would not settle
        drift = (nudged.to(dtype) - exact) @ direction
        nudged.addr_(((goal - drift) / direction.square().sum()).nan_to_num(0, 0, 0), direction, alpha=step)
    conv.weight = nn.Parameter(nudged.view_as(weight).movedim(-1, 1), requires_grad=False)


def _to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16()


def _to_fp16(x: Tensor) -> Tensor:
    return x.to(torch.float16, memory_format=torch.channels_last if x.ndim == 4 else torch.preserve_format)


def _to_float32(x: Tensor) -> Tensor:
    return x.float()


def _convert_middle(module: fx.GraphModule, dtype: torch.dtype) -> None:
    """Convert all but the normalisation and a last linear layer, unless that layer is the whole network."""
    first, last = entrance(module), module.graph.output_node().all_input_nodes[0]
    ends = [first] if first.op == "call_module" else []
    if last.op == "call_module" and type(head := module.get_submodule(str(last.target))) in (nn.Linear, PackedLinear):
        features = last.all_input_nodes[0]
        if len(features.users) == 1 and len(list(module.parameters())) > len(list(head.parameters())):
            insert_after(features, _to_float32)
            ends.append(last)
    insert_after(first, _to_fp16 if dtype == torch.float16 else _to_bf16)
    copies = [frozen_copy(module.get_submodule(str(node.target))) for node in ends]  # the middle may use them too
    module.to(dtype)
    for node, layer in zip(ends, copies, strict=True):
        node.target = f"float32_{node.name}"
        module.add_module(node.target, layer)
    module.delete_all_unused_submodules()
    module.recompile()
