"""A frozen network in bf16 or fp16, with as little error as its speed allows."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, fx, nn

from certgap.errors import one_line
from certgap.execution.cpu.fused import PackedLinear
from certgap.execution.cuda.layers import HalfInput
from certgap.execution.graph import entrance, insert_after
from certgap.execution.hardware import is_accelerator
from certgap.execution.inference import FastNetwork, lay_out_weights, speed_up
from certgap.execution.layers import ConvAddRelu, Forward, channels_last
from certgap.execution.modes import frozen_copy
from certgap.execution.profiling import run_hooked
from certgap.networks.normalize import Normalize

#: fp16 serves only if the values seen on the example could grow by this factor before they overflow.
FP16_HEADROOM = 16


class Unfit(Exception):
    """The network cannot run in that type."""


@torch.no_grad()
def in_half(network: nn.Module, example: Tensor, dtype: torch.dtype, exact: FastNetwork | None = None) -> Forward:
    """A version of a frozen network in `dtype`, from float32 images to float32 logits. It may raise `Unfit`.

    It starts from a float32 rewrite, so that batch norm is folded in that precision. On a GPU, `exact` serves.
    """
    if exact and exact.method == "cudnn":
        fast = replace(exact, module=frozen_copy(exact.module))
    else:
        fast = speed_up(frozen_copy(network), example, half=True)
    if dtype == torch.float16 and FP16_HEADROOM * _largest_value(fast.module, example) > torch.finfo(dtype).max:
        raise Unfit("a weight or an activation is near its largest value")
    if fast.traced and isinstance(fast.module, fx.GraphModule):
        for conv, statistics in _inputs_of_convs(fast.module, example).items():
            _round_without_drift(conv, *statistics, dtype)
        _convert_middle(fast.module, dtype, example)
        lay_out_weights(fast.module)
    else:
        fast.module.to(dtype)

    def forward(images: Tensor) -> Tensor:
        return fast.forward(images if fast.traced else images.to(dtype)).float()

    try:
        forward(example)
    except Exception as error:  # the user's code may refuse half precision in any way
        raise Unfit(one_line(error, 120)) from error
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


def _inputs_of_convs(module: nn.Module, example: Tensor) -> dict[nn.Conv2d, tuple[Tensor, Tensor, Tensor]]:
    """Each convolution's mean input by channel, its steadiest direction, and the steady share of the power along it."""
    found = {}

    def measure(layer: ConvAddRelu, inputs: tuple[Tensor, ...]) -> None:
        variances, means = torch.var_mean(inputs[0], (0, 2, 3))
        direction = means / (variances + 0.1 * variances.mean() + 1e-4 * means.square().mean())
        along = inputs[0].movedim(1, -1) @ direction
        found[layer.conv] = means, direction, along.mean().square() / along.square().mean()

    layers = [layer for layer in module.modules() if isinstance(layer, ConvAddRelu) and layer.conv.groups == 1]
    run_hooked(module, example, [layer.register_forward_pre_hook(measure) for layer in layers])
    return found


def _round_without_drift(
    conv: nn.Conv2d, means: Tensor, direction: Tensor, steadiness: Tensor, dtype: torch.dtype
) -> None:
    """Round the weights so that, on the mean input, their rounding errors cancel each other's and the bias's.

    Such a drift is the same at every pixel, so no pooling averages it out. It is about half of a ResNet's error.
    """
    weight = conv.weight.movedim(1, -1)
    exact, taps = weight.flatten(1), weight.shape[1:3].numel()
    means, direction = means.repeat(taps), direction.repeat(taps)
    direction = (direction / (direction @ means)).nan_to_num(0, 0, 0)
    goal = 0.0 if conv.bias is None else (steadiness * (conv.bias - conv.bias.to(dtype))).nan_to_num(0)
    nudged, missing = exact, goal - (exact.to(dtype) - exact) @ means
    # First the weights nearest to a tie change sides. From the grid, a short step then moves only the small weights.
    for steps in ((1.0, 0.6), (1.0, 3.0, 1.0)):
        for step in steps:
            trial = torch.addr(nudged, missing, direction, alpha=step)
            left = goal - (trial.to(dtype) - exact) @ means
            better = left.abs() < missing.abs()
            nudged, missing = trial.where(better[:, None], nudged), left.where(better, missing)
        nudged = nudged.to(dtype).float()
    conv.weight = nn.Parameter(nudged.view_as(weight).movedim(-1, 1), requires_grad=False)


def _to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16()


def _to_fp16(x: Tensor) -> Tensor:
    return x.half()


def _to_float32(x: Tensor) -> Tensor:
    return x.float()


def _convert_middle(module: fx.GraphModule, dtype: torch.dtype, example: Tensor) -> None:
    """Convert all but the normalisation and a last linear layer, unless that layer is the whole network."""
    first, last = entrance(module), module.graph.output_node().all_input_nodes[0]
    ends, gpu = [], is_accelerator(example.device)
    if gpu and first.op == "call_module" and example.ndim == 4:
        module.add_module("half_input", HalfInput(cast(Normalize, module.get_submodule(str(first.target))), dtype))
        first.target = "half_input"
    else:
        ends += [first] * (first.op == "call_module")
        if gpu:
            insert_after(first, channels_last)
        insert_after(first, _to_fp16 if dtype == torch.float16 else _to_bf16)
    if last.op == "call_module" and type(head := module.get_submodule(str(last.target))) in (nn.Linear, PackedLinear):
        features = last.all_input_nodes[0]
        if len(features.users) == 1 and len(list(module.parameters())) > len(list(head.parameters())):
            insert_after(features, _to_float32)
            ends.append(last)
    copies = [frozen_copy(module.get_submodule(str(node.target))) for node in ends]  # the middle may use them too
    module.to(dtype)
    for node, layer in zip(ends, copies, strict=True):
        node.target = f"float32_{node.name}"
        module.add_module(node.target, layer)
    module.delete_all_unused_submodules()
    module.recompile()
