"""A frozen network in bf16, but for the two ends, where float32 costs little and spares much of the error."""

import torch
from torch import Tensor, fx, nn

from certgap.networks.fused import PackedLinear
from certgap.networks.inference import Forward, speed_up
from certgap.networks.modes import frozen_copy
from certgap.networks.rewrite import entrance, insert_after


def in_bf16(network: nn.Module, example: Tensor) -> Forward | None:
    """A bf16 version of a frozen network, from float32 images to float32 logits, if the network can run so."""
    fast = speed_up(frozen_copy(network), example, bf16=True)  # first, so that batch norm is folded in float32
    if isinstance(fast.module, fx.GraphModule) and fast.traced:
        _lower_middle(fast.module)
    else:
        fast.module.bfloat16()

    def forward(images: Tensor) -> Tensor:
        return fast.forward(images if fast.traced else images.bfloat16()).float()

    try:
        with torch.no_grad():
            forward(example.clone())
    except RuntimeError:
        return None
    return forward


def _to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16()


def _to_float32(x: Tensor) -> Tensor:
    return x.float()


def _lower_middle(module: fx.GraphModule) -> None:
    """Convert all but the normalisation and a last linear layer, unless that is all the network has."""
    first, last = entrance(module), module.graph.output_node().all_input_nodes[0]
    ends = [first] if first.op == "call_module" else []
    if last.op == "call_module" and type(head := module.get_submodule(str(last.target))) in (nn.Linear, PackedLinear):
        features = last.all_input_nodes[0]
        if len(features.users) == 1 and len(list(module.parameters())) > len(list(head.parameters())):
            insert_after(features, _to_float32)
            ends.append(last)
    insert_after(first, _to_bf16)
    # Copies, since the middle may share these layers' weights.
    kept = [frozen_copy(module.get_submodule(str(node.target))) for node in ends]
    module.bfloat16()
    for node, layer in zip(ends, kept, strict=True):
        node.target = f"float32_{node.name}"
        module.add_module(node.target, layer)
    module.delete_all_unused_submodules()
    module.recompile()
