"""Graph rewrites that keep a network's function and make it faster. Callers check the result before they use it."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from certgap.execution.cpu import fast_layers as fast
from certgap.execution.cpu import fourier, pooling, winograd
from certgap.execution.cpu.fused import FusedConv, PackedLinear
from certgap.execution.hardware import has_matrix_unit, has_slow_matmul
from certgap.networks.normalize import Normalize

_CONVS = (nn.Conv2d, FusedConv, fast.ConvStandIn, fast.DenseLayer)
#: Layers and functions that make no NaN of finite values, as a root or a logarithm may. No case, and no underscores.
_TAME = re.compile(
    r"conv2d|linear|normalize|batchnorm([12]d)?|(adaptive)?(avg|max)pool2d|dropout(2d)?|identity"
    r"|relu6?|(hard)?(sigmoid|swish)|silu|gelu|add|sub|mul|cat|mean"
    r"|pad|flatten|view|reshape|permute|transpose|contiguous|chunk|split|size|getitem|getattr|floordiv"
)


def has_hooks(network: nn.Module) -> bool:
    """Whether any module has a forward hook, which tracing would lose."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())


def rewrite(network: nn.Module, example: Tensor, *, frozen: bool, matmuls: bool, bf16: bool) -> fx.GraphModule:
    """A faster graph of `network` for inputs shaped like `example`. It shares layers, and changes none.

    Args:
        network: A network that torch.fx can trace; any other raises.
        example: A batch of inputs.
        frozen: The weights stay as they are, so they may be folded and rearranged.
        matmuls: Allow convolutions as matrix products on the CPU.
        bf16: The graph is meant to be run in bf16, where other rewrites pay.
    """
    graph = _Graph(network, example)
    steps: list[Callable[[fx.Node], None]] = [graph.allow_any_layout, graph.pool_before_relu]
    if frozen:
        steps += [graph.fold_batch_norm, graph.work_in_place]
    if example.device.type == "cpu":
        steps.append(graph.replace_pool)
        if matmuls and frozen:
            steps += [graph.replace_tiny_conv, graph.replace_linear]
        if matmuls and not (has_matrix_unit() if bf16 else has_slow_matmul()):
            steps += [lambda node: graph.replace_conv(node, frozen, bf16), graph.pool_before_bias]
        if frozen and torch.backends.mkldnn.is_available():
            steps.append(graph.fuse_conv)
    for node in list(graph.module.graph.nodes)[::-1]:  # backward, so that what fed a check is unused by its turn
        graph.drop_identity(node)
    for step in steps:
        for node in graph.module.graph.nodes:  # which skips the nodes that a step erases
            step(node)
    graph.lay_out_input()
    graph.module.delete_all_unused_submodules()
    graph.module.recompile()
    return graph.module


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


def _packed(linear: nn.Linear) -> nn.Module:
    return PackedLinear(linear) if has_slow_matmul() and linear.weight.numel() >= 1 << 15 else linear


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


class _Relu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu() if x.requires_grad else x.relu_()


class _Add(nn.Module):
    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other if x.requires_grad else x.add_(other)


class _Graph:
    """A traced network, and rewrites that each look at one node."""

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        root = nn.Sequential(network)  # so that a network which is a single layer stays a leaf
        self.module = fx.GraphModule(root, _Tracer().trace(root))
        with torch.no_grad():
            _Shapes(self.module).run(example.clone())
        maps = [shape for node in self.module.graph.nodes if node.op != "get_attr" and (shape := node.meta["shape"])]
        self.most_values = max(math.prod(shape) for shape in maps) // len(example)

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

    def drop_identity(self, node: fx.Node) -> None:
        """Remove what only stands between layers that could be fused: identities, and checks of a known shape."""
        if type(self.layer(node)) is nn.Identity:
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif node.target is not torch._assert and (node.users or node.target not in (getattr, operator.eq)):
            return
        self.module.graph.erase_node(node)

    def lay_out_input(self) -> None:
        """Change to channels-last only after the normalisation, which does not vectorise over three channels."""
        insert_after(entrance(self.module), fast.channels_last)

    def allow_any_layout(self, node: fx.Node) -> None:
        if node.op == "call_method" and node.target == "view":
            node.target = "reshape"

    def pool_before_relu(self, node: fx.Node) -> None:
        """The two commute, and the ReLU then has a fraction of the values to read."""
        relu = self.private_input(node)
        if relu and self.is_relu(relu) and self.private_input(relu) and (pool := self.pool_of(node)):
            self.put(relu, pool)
            self.put(node, nn.ReLU())
            relu.meta["shape"] = node.meta["shape"]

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
        if source is None or type(self.layer(source)) not in (nn.Conv2d, nn.Linear, nn.MaxPool2d, _Add):
            return
        if self.is_relu(node):
            self.put(node, _Relu())
        elif (
            node.target is operator.add
            and len(node.all_input_nodes) == 2
            and node.meta["shape"] == source.meta["shape"]
        ):
            self.put(node, _Add(), *node.all_input_nodes)

    def replace_pool(self, node: fx.Node) -> None:
        if pool := self.pool_of(node):
            shape = node.all_input_nodes[0].meta["shape"]
            if len(shape) != 4 or shape[2:] != tuple(2 * side for side in node.meta["shape"][2:]):
                return
            found = (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
            for kind, wanted in ((pooling.PairMaxPool, (2, 2, 0, 1)), (pooling.StemMaxPool, (3, 2, 1, 1))):
                if all(value in (size, (size, size)) for value, size in zip(found, wanted, strict=True)):
                    self.put(node, kind())

    def replace_linear(self, node: fx.Node) -> None:
        if type(linear := self.layer(node)) is nn.Linear:
            self.put(node, _packed(linear), *node.all_input_nodes)

    def plain_conv(self, node: fx.Node) -> nn.Conv2d | None:
        conv = self.layer(node)
        if type(conv) is nn.Conv2d and (conv.groups, conv.padding_mode, len(node.meta["shape"])) == (1, "zeros", 4):
            return conv
        return None

    def replace_tiny_conv(self, node: fx.Node) -> None:
        if conv := self.plain_conv(node):
            shape = node.all_input_nodes[0].meta["shape"][1:]
            if shape[1:].numel() < math.prod(conv.kernel_size) and node.meta["shape"][2:].numel() <= 4:
                self.put(node, fast.DenseLayer(conv, shape, _packed))

    def replace_conv(self, node: fx.Node, frozen: bool, bf16: bool) -> None:
        if not (conv := self.plain_conv(node)):
            return
        shape = node.all_input_nodes[0].meta["shape"][1:]
        kernel, outputs = conv.kernel_size[0], node.meta["shape"][2:]
        square = conv.kernel_size[1] == kernel and isinstance(conv.padding, tuple) and len(set(conv.padding)) == 1
        if not square or conv.stride != (1, 1) or conv.dilation != (1, 1):
            return
        layer: fast.ConvStandIn
        small = max(shape[1:]) <= winograd.SMALL_SIDE
        if conv.in_channels == 1 and conv.out_channels < 32 and 3 <= kernel <= 7 and outputs.numel() <= 32 * 32:
            layer = fast.ThinConv(conv)
        elif small and self.most_values <= fourier.MOST_VALUES and fourier.saves_work(conv, shape[1:], outputs):
            layer = fourier.FourierConv(conv, *shape[1:])
        elif bf16 or not winograd.saves_work(conv, outputs):  # its transforms would magnify bf16's rounding
            return
        elif small:
            layer = winograd.SmallMapConv(conv, *shape[1:])
        else:
            layer = winograd.TiledConv(conv)
        if frozen:
            layer.freeze()
        self.put(node, layer)

    def pool_before_bias(self, node: fx.Node) -> None:
        source, pool = self.private_input(node), self.layer(node)
        conv = self.layer(source)
        if source and isinstance(conv, fast.ConvStandIn) and conv.pool is None and type(pool) is pooling.PairMaxPool:
            conv.pool, source.meta["shape"] = pool, node.meta["shape"]
            node.replace_all_uses_with(source)
            self.module.graph.erase_node(node)

    def fuse_conv(self, node: fx.Node) -> None:
        """Give a convolution the sum and the ReLU that come straight after it."""
        conv, inputs, chain = self.layer(node), node.all_input_nodes, [node]
        if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return

        def followed_by(kind: type) -> bool:
            return list(chain[-1].users) == [chain[-1].next] and type(self.layer(chain[-1].next)) is kind

        if followed_by(_Add):
            (shortcut,) = set(node.next.all_input_nodes) - {node}
            if shortcut.meta["shape"] == node.meta["shape"] and self.is_spent(shortcut, node):
                inputs, chain = [*inputs, shortcut], [node, node.next]
        # oneDNN's ReLU turns NaN into 0, which would hide it from the check of the logits.
        if relu := followed_by(_Relu) and chain[-1].meta["tame"]:
            chain.append(chain[-1].next)
        self.put(chain[-1], FusedConv(conv, relu), *inputs)
        for fused in reversed(chain[:-1]):
            self.module.graph.erase_node(fused)

    def is_spent(self, source: fx.Node, conv: fx.Node) -> bool:
        """Whether `source` shares its memory with nothing, and only the sum after `conv` has still to read it."""
        readers = source.users.keys() - {conv.next}
        return isinstance(self.layer(source), (*_CONVS, _Relu, _Add)) and all(
            reader < conv and reader.args == (source,) and isinstance(self.layer(reader), _CONVS) for reader in readers
        )
