"""A traced network, and the rewrites that pay on any device. Each looks at one node, and keeps the function."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from certgap.execution.layers import Add, ConvAddRelu, DenseLayer, Relu, channels_last
from certgap.networks.normalize import Normalize

Step = Callable[[fx.Node], None]
#: Layers and functions that make no NaN of finite values, as a root or a logarithm may. No case, and no underscores.
_TAME = re.compile(
    r"conv2d|linear|normalize|batchnorm([12]d)?|(adaptive)?(avg|max)pool2d|dropout(2d)?|identity"
    r"|relu6?|(hard)?(sigmoid|swish)|silu|gelu|add|sub|mul|cat|mean"
    r"|pad|flatten|view|reshape|permute|transpose|contiguous|chunk|split|size|getitem|getattr|floordiv"
)


def entrance(module: fx.GraphModule) -> fx.Node:
    """The images, after their normalisation if that comes first."""
    images = next(iter(module.graph.nodes))
    first, *others = images.users
    normalises = first.op == "call_module" and type(module.get_submodule(str(first.target))) is Normalize
    return first if normalises and not others else images


def insert_after(node: fx.Node, function: Callable[[Tensor], Tensor]) -> None:
    """Pass a node's result through `function` before anything reads it."""
    with node.graph.inserting_after(node):
        new = node.graph.call_function(function, (node,))
    node.replace_all_uses_with(new, lambda reader: reader is not new)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) is Normalize or super().is_leaf_module(module, name)


class _Shapes(fx.Interpreter):
    def run_node(self, node: fx.Node) -> object:
        result = super().run_node(node)
        node.meta["shape"] = getattr(result, "shape", None)
        called = type(self.fetch_attr(str(node.target))) if node.op == "call_module" else node.target
        name = getattr(called, "__name__", str(called)).lower().replace("_", "")
        tame = not node.op.startswith("call") or bool(_TAME.fullmatch(name))
        node.meta["tame"] = tame and all(source.meta["tame"] for source in node.all_input_nodes)
        return result


class Graph:
    """A network that torch.fx can trace; any other raises.

    Args:
        network: In eval mode.
        example: A batch of the inputs that the result is for.
        frozen: The weights stay as they are, so they may be folded and rearranged.
        channels_last: Lay the maps out so.
    """

    def __init__(self, network: nn.Module, example: Tensor, frozen: bool, channels_last: bool) -> None:
        self.frozen, self.channels_last = frozen, channels_last
        root = nn.Sequential(network)  # so that a network which is a single layer stays a leaf
        self.module = fx.GraphModule(root, _Tracer().trace(root))
        with torch.no_grad():
            _Shapes(self.module).run(example.clone())

    def steps(self) -> list[Step]:
        """The rewrites in their order. A device's subclass adds its own."""
        return [self.allow_any_layout, *[self.fold_batch_norm] * self.frozen]

    def rewritten(self) -> fx.GraphModule:
        """The faster graph. It shares layers with the network, and changes none."""
        for node in list(self.module.graph.nodes)[::-1]:  # backward, so that what fed a check is unused by its turn
            self.drop_identity(node)
        for step in self.steps():
            for node in self.module.graph.nodes:  # which skips the nodes that a step erases
                step(node)
        self.lay_out_input()
        self.module.delete_all_unused_submodules()
        self.module.recompile()
        return self.module

    def pack(self, linear: nn.Linear) -> nn.Module:
        """A frozen linear layer as this device runs it best."""
        return linear

    def layer(self, node: object) -> nn.Module | None:
        is_layer = isinstance(node, fx.Node) and node.op == "call_module"
        return self.module.get_submodule(str(node.target)) if is_layer else None  # type: ignore[attr-defined]

    def put(self, node: fx.Node, layer: nn.Module, *inputs: fx.Node) -> None:
        name = f"fast_{node.name}"
        self.module.add_module(name, layer)
        node.op, node.target, node.args, node.kwargs = "call_module", name, inputs or node.args[:1], {}

    def private_input(self, node: fx.Node) -> fx.Node | None:
        """The node's first input, if nothing else reads it."""
        source = node.args[0] if node.args else None
        return source if isinstance(source, fx.Node) and len(source.users) == 1 else None

    def is_relu(self, node: fx.Node) -> bool:
        called = node.op != "call_module" and node.target in (F.relu, torch.relu, "relu")
        return called or type(self.layer(node)) is nn.ReLU

    def pool_of(self, node: fx.Node) -> nn.MaxPool2d | None:
        if node.target is F.max_pool2d and len(node.all_input_nodes) == 1:
            return nn.MaxPool2d(*node.args[1:], **node.kwargs) if len(node.args) <= 5 else None  # type: ignore[arg-type]
        pool = self.layer(node)
        return pool if type(pool) is nn.MaxPool2d and not pool.return_indices else None

    def halving_pool(self, node: fx.Node) -> tuple[int, ...]:
        """The kernel, stride and padding of a square max pooling that exactly halves its map; or nothing."""
        if not (pool := self.pool_of(node)):
            return ()
        shape = node.all_input_nodes[0].meta["shape"]
        pairs = [
            torch.tensor(value).expand(2).tolist()
            for value in (pool.kernel_size, pool.stride or pool.kernel_size, pool.padding)
        ]
        halves = len(shape) == 4 and shape[2:] == tuple(2 * side for side in node.meta["shape"][2:])
        plain = pool.dilation in (1, (1, 1)) and all(down == across for down, across in pairs)
        return tuple(down for down, _ in pairs) if halves and plain else ()

    def drop_identity(self, node: fx.Node) -> None:
        """Remove what only stands between layers that could be fused: identities, and checks of a known shape."""
        if type(self.layer(node)) is nn.Identity:
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif node.target is not torch._assert and (node.users or node.target not in (getattr, operator.eq)):
            return
        self.module.graph.erase_node(node)

    def lay_out_input(self) -> None:
        """Change to channels-last only after the normalisation, which does not vectorise over three channels."""
        first = entrance(self.module)
        if self.channels_last:
            insert_after(first, channels_last)
        if first.op == "placeholder":  # a layer that works in place must not change the caller's images
            insert_after(first, torch.clone)

    def allow_any_layout(self, node: fx.Node) -> None:
        if node.op == "call_method" and node.target == "view":
            node.target = "reshape"

    def fold_batch_norm(self, node: fx.Node) -> None:
        source, norm = self.private_input(node), self.layer(node)
        conv = self.layer(source)
        if source is None or type(conv) is not nn.Conv2d:
            return
        statistics: list[Any]
        if type(norm) is nn.BatchNorm2d and norm.running_mean is not None:
            statistics = [norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias]
        elif node.target is F.batch_norm and not node.kwargs["training"]:  # as timm's fused norm layers trace
            parts = [*node.args[1:3], node.kwargs["eps"], node.kwargs["weight"], node.kwargs["bias"]]
            statistics = [
                operator.attrgetter(str(p.target))(self.module) if isinstance(p, fx.Node) else p for p in parts
            ]
        else:
            return
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, True, conv.padding_mode)
        folded = nn.Conv2d(conv.in_channels, conv.out_channels, *geometry, device="meta")  # type: ignore[arg-type]
        folded.weight, folded.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        self.put(source, folded.requires_grad_(False))
        node.replace_all_uses_with(source)
        inputs = node.all_input_nodes
        self.module.graph.erase_node(node)
        for unread in (part for part in inputs if not part.users):  # statistics, which would stand in a fusion's way
            self.module.graph.erase_node(unread)

    def work_in_place(self, node: fx.Node) -> None:
        """Overwrite a result that is known to be a fresh tensor and to have no other reader."""
        source = self.private_input(node)
        if source is None or type(self.layer(source)) not in (nn.Conv2d, nn.Linear, nn.MaxPool2d, Add):
            return
        if self.is_relu(node):
            self.put(node, Relu())
        elif (
            node.target is operator.add
            and len(node.all_input_nodes) == 2
            and node.meta["shape"] == source.meta["shape"]
        ):
            self.put(node, Add(), *node.all_input_nodes)

    def plain_conv(self, node: fx.Node) -> nn.Conv2d | None:
        conv = self.layer(node)
        if type(conv) is nn.Conv2d and (conv.groups, conv.padding_mode, len(node.meta["shape"])) == (1, "zeros", 4):
            return conv
        return None

    def replace_tiny_conv(self, node: fx.Node) -> None:
        if conv := self.plain_conv(node):
            shape = node.all_input_nodes[0].meta["shape"][1:]
            if shape[1:].numel() < math.prod(conv.kernel_size) and node.meta["shape"][2:].numel() <= 4:
                self.put(node, DenseLayer(conv, shape, self.pack))

    def fuse(self, node: fx.Node, make: Callable[[nn.Conv2d, bool], ConvAddRelu]) -> None:
        """Give a convolution the sum and the ReLU that come straight after it."""
        conv, inputs, chain = self.layer(node), node.all_input_nodes, [node]
        if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return

        def followed_by(kind: type) -> bool:
            return list(chain[-1].users) == [chain[-1].next] and type(self.layer(chain[-1].next)) is kind

        if followed_by(Add):
            (shortcut,) = set(node.next.all_input_nodes) - {node}
            if shortcut.meta["shape"] == node.meta["shape"] and self.may_fuse_sum(shortcut, node):
                inputs, chain = [*inputs, shortcut], [node, node.next]
        # A library's fused ReLU may turn NaN into 0, which would hide it from the check of the logits.
        if relu := followed_by(Relu) and chain[-1].meta["tame"]:
            chain.append(chain[-1].next)
        self.put(chain[-1], make(conv, relu), *inputs)
        for fused in reversed(chain[:-1]):
            self.module.graph.erase_node(fused)

    def may_fuse_sum(self, shortcut: fx.Node, conv: fx.Node) -> bool:
        """Whether the device's fused convolution can take this shortcut."""
        return True
