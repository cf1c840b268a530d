"""The rewrites that pay on a GPU, where the aim is to pass over memory as seldom as possible."""

import copy

from torch import fx, nn

from certgap.execution.cuda.layers import CudnnConv, ReducingPool, run_length
from certgap.execution.graph import Graph, Step
from certgap.execution.layers import Add


class GpuGraph(Graph):
    """The same graph serves float32 and half precision. Its layers fall back on plain operators, and run anywhere."""

    def steps(self) -> list[Step]:
        frozen = [
            self.relu_before_pool,
            self.work_in_place,
            self.replace_tiny_conv,
            self.join_biases,
            self.replace_pool,
        ]
        return [*super().steps(), *frozen * self.frozen, self.fuse_conv]

    def replace_pool(self, node: fx.Node) -> None:
        if self.halving_pool(node) == (2, 2, 0):
            self.put(node, ReducingPool())

    def relu_before_pool(self, node: fx.Node) -> None:
        """The two commute, and the ReLU is free inside a convolution."""
        source = self.private_input(node)
        if source and self.is_relu(node) and self.private_input(source) and (pool := self.pool_of(source)):
            self.put(source, nn.ReLU())
            self.put(node, pool)
            source.meta["shape"] = source.all_input_nodes[0].meta["shape"]

    def join_biases(self, node: fx.Node) -> None:
        """In a sum of two convolutions only the later one is fused, so it takes the other's bias too."""
        terms = sorted(node.all_input_nodes)
        if type(self.layer(node)) is not Add or any(len(term.users) > 1 for term in terms):
            return
        early, late = (self.plain_conv(term) for term in terms)
        if early and late and early.bias is not None and early.out_channels == late.out_channels:
            joined = early.bias.clone() if late.bias is None else early.bias + late.bias
            early, late = copy.deepcopy(early), copy.deepcopy(late)  # the network may use them elsewhere
            early.bias, late.bias = None, nn.Parameter(joined, requires_grad=False)
            for term, conv in zip(terms, (early, late), strict=True):
                self.put(term, conv)

    def fuse_conv(self, node: fx.Node) -> None:
        if conv := self.plain_conv(node):  # the fused calls are not made for groups
            run = run_length(conv, node.all_input_nodes[0].meta["shape"][3])
            self.fuse(node, lambda conv, relu: CudnnConv(conv, relu, run, self.frozen))
