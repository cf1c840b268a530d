"""Certificates from a global Lipschitz constant (Leino et al., 2021, https://arxiv.org/abs/2102.08452).

If the features are L-Lipschitz in L2, and the affine layers after them have the rows w, then no rival j overtakes the
class y within `(logit[y] − logit[j]) / (L · ‖w_y − w_j‖)`. L multiplies along the graph, and adds at each sum.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification.base import CertifiedModel, Certifier, Guarantee, Job
from certgap.certification.bounds.deterministic import DeterministicModel
from certgap.certification.bounds.graph import Builder, Graph, Node, OperatorNorm, upper_bound
from certgap.certification.bounds.intervals import HEAD_VALUES
from certgap.certification.bounds.operations import Affine, Conv, Linear, Sum
from certgap.certification.bounds.spectral import ROUNDING
from certgap.geometry import L2, Norm
from certgap.logits import pick


@dataclass(frozen=True)
class Lipschitz(Certifier):
    """An L2 certificate for one forward pass. Every layer's norm is bounded from above, once, in float64.

    It holds for any network that bounds can trace, and is useful on one that was trained for it.
    """

    norm: ClassVar[Norm] = L2()  # type: ignore[misc]

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(self.norm, error=0.0)

    def bind(self, network: nn.Module, job: Job) -> CertifiedModel:
        return _LipschitzModel(network, job)


class _LipschitzModel(DeterministicModel):
    def __init__(self, network: nn.Module, job: Job) -> None:
        super().__init__(network, job, L2(), relus=False)
        self.rows = (1 + ROUNDING) * scaled_rows(self.graph, job.sample[:1].to(self.prover).double())
        self.group_size = min(self.chunk, 256)

    def radii(self, points: Tensor, classes: Tensor, logits: Tensor, decide: bool) -> Tensor:
        constants = torch.cdist(self.rows[classes], self.rows, compute_mode="donot_use_mm_for_euclid_dist")
        constants = constants.clamp_min(1e-150)  # below this, the squares in a distance may have underflowed
        distances = ((pick(logits, classes)[:, None] - logits) / constants).scatter(1, classes[:, None], math.inf)
        return distances.nan_to_num(0).amin(1).clamp(0, self.ceiling)


def scaled_rows(graph: Graph, image: Tensor, norm_of: OperatorNorm = upper_bound) -> Tensor:
    """L · w, shaped (classes, features). The distance between two rows is a Lipschitz constant of their margin.

    `image` gives only the type and the device.
    """
    builder = Builder(graph.nodes[0].shape)
    builder.nodes = [_merged(graph, node) for node in graph.nodes]
    operation, inputs, shape = builder.nodes[position := len(graph.nodes) - 1]
    if isinstance(operation, Linear):
        rows, position = operation.weight, inputs[0]
    else:
        rows = torch.eye(shape.numel(), dtype=image.dtype, device=image.device)
    while isinstance(operation := (node := builder.nodes[position]).operation, Affine):
        if len(rows) * (before := builder.nodes[node.inputs[0]].shape).numel() > HEAD_VALUES:
            break
        rows, position = operation.pull(rows.unflatten(1, node.shape), before).flatten(1), node.inputs[0]
    return builder.graph(position).lipschitz(image, norm_of)[-1] * rows


def _merged(graph: Graph, node: Node) -> Node:
    """`x + conv(x)` as one kernel, and likewise for a linear layer. Its norm may be far below the sum of the two."""
    for source, other in (node.inputs, node.inputs[::-1]) if isinstance(node.operation, Sum) else ():
        layer, inputs, _ = graph.nodes[other]
        if not (isinstance(layer, Conv | Linear) and inputs == (source,)):
            continue
        identity = torch.eye(len(layer.weight), dtype=layer.weight.dtype, device=layer.weight.device)
        if isinstance(layer, Conv):
            kernel, stride, padding, dilation = layer.slide
            if (layer.groups, stride, dilation) != (1, (1, 1), (1, 1)) or kernel != tuple(2 * p + 1 for p in padding):
                continue
            identity = F.pad(identity[..., None, None], (padding[1], padding[1], padding[0], padding[0]))
        return Node(replace(layer, weight=layer.weight + identity), inputs, node.shape)
    return node
