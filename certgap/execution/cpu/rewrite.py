"""The rewrites that pay on a CPU."""

import math

import torch
from torch import Tensor, fx, nn

from certgap.execution.cpu import fast_layers as fast
from certgap.execution.cpu import fourier, pooling, winograd
from certgap.execution.cpu.fused import FusedConv, PackedLinear
from certgap.execution.graph import Graph, Step
from certgap.execution.hardware import has_matrix_unit, has_slow_matmul
from certgap.execution.layers import Add, DenseLayer, Relu

_CONVS = (nn.Conv2d, FusedConv, fast.ConvStandIn, DenseLayer)
_POOLS: dict[tuple[int, ...], type[nn.Module]] = {(2, 2, 0): pooling.PairMaxPool, (3, 2, 1): pooling.StemMaxPool}


class CpuGraph(Graph):
    """With `matmuls`, convolutions may become matrix products. With `half`, the result is meant for bf16."""

    def __init__(self, network: nn.Module, example: Tensor, frozen: bool, half: bool, matmuls: bool) -> None:
        super().__init__(network, example, frozen, channels_last=True)
        self.half, self.matmuls = half, matmuls
        maps = [shape for node in self.module.graph.nodes if node.op != "get_attr" and (shape := node.meta["shape"])]
        self.most_values = max(math.prod(shape) for shape in maps) // len(example)

    def steps(self) -> list[Step]:
        steps = [self.pool_before_relu, *super().steps(), *[self.work_in_place] * self.frozen, self.replace_pool]
        if self.matmuls and self.frozen:
            steps += [self.replace_tiny_conv, self.replace_linear]
        if self.matmuls and not (has_matrix_unit() if self.half else has_slow_matmul()):
            steps += [self.replace_conv, self.pool_before_bias]
        if self.frozen and torch.backends.mkldnn.is_available():
            steps.append(lambda node: self.fuse(node, FusedConv))
        return steps

    def pack(self, linear: nn.Linear) -> nn.Module:
        return PackedLinear(linear) if has_slow_matmul() and linear.weight.numel() >= 1 << 15 else linear

    def pool_before_relu(self, node: fx.Node) -> None:
        """The two commute, and the ReLU then has a fraction of the values to read."""
        relu = self.private_input(node)
        if relu and self.is_relu(relu) and self.private_input(relu) and (pool := self.pool_of(node)):
            self.put(relu, pool)
            self.put(node, nn.ReLU())
            relu.meta["shape"] = node.meta["shape"]

    def replace_pool(self, node: fx.Node) -> None:
        if kind := _POOLS.get(self.halving_pool(node)):
            self.put(node, kind())

    def replace_linear(self, node: fx.Node) -> None:
        if type(linear := self.layer(node)) is nn.Linear:
            self.put(node, self.pack(linear), *node.all_input_nodes)

    def replace_conv(self, node: fx.Node) -> None:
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
        elif self.half or not winograd.saves_work(conv, outputs):  # its transforms would magnify bf16's rounding
            return
        elif small:
            layer = winograd.SmallMapConv(conv, *shape[1:])
        else:
            layer = winograd.TiledConv(conv)
        if self.frozen:
            layer.freeze()
        self.put(node, layer)

    def pool_before_bias(self, node: fx.Node) -> None:
        source, pool = self.private_input(node), self.layer(node)
        conv = self.layer(source)
        if source and isinstance(conv, fast.ConvStandIn) and conv.pool is None and type(pool) is pooling.PairMaxPool:
            conv.pool, source.meta["shape"] = pool, node.meta["shape"]
            node.replace_all_uses_with(source)
            self.module.graph.erase_node(node)

    def may_fuse_sum(self, shortcut: fx.Node, conv: fx.Node) -> bool:
        """oneDNN overwrites the shortcut, so it must share its memory with nothing, and have no later reader."""
        readers = shortcut.users.keys() - {conv.next}
        return isinstance(self.layer(shortcut), (*_CONVS, Relu, Add)) and all(
            reader < conv and reader.args == (shortcut,) and isinstance(self.layer(reader), _CONVS)
            for reader in readers
        )
