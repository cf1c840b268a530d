"""Backward substitution: from a linear function of one node to a linear function of the image."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from certgap.certification.bounds.graph import Graph, Node
from certgap.certification.bounds.operations import Activation, Affine, Conv, MaxPool, Relu, Scale, Sigmoid, Sum
from certgap.certification.bounds.patches import Layout, Patches, Window
from certgap.execution.hardware import is_accelerator
from certgap.geometry import dots

#: The values in the coefficients of one backward pass: few enough to stay near a CPU's cache, or enough to fill a GPU.
PASS_VALUES, GPU_PASS_VALUES = 1 << 19, 1 << 26
#: A patch that covers this share of its map costs as much as the whole map.
WIDEST_PATCH = 0.8
#: Takes an activation's position, rows on its output, their layout and the layout of its input. Returns rows on that
#: input, and a constant for each or None.
Through = Callable[[int, Tensor, Layout, Layout], tuple[Tensor, Tensor | None]]


class Substituted(NamedTuple):
    """The function `rows · image + constant`."""

    rows: Tensor
    layout: Layout
    constant: Tensor


class _Plan(NamedTuple):
    #: For each node on the way back, in that order, the window of its rows, or None for whole rows.
    windows: dict[int, Window | None]
    #: The most values that one row has at any time.
    values: int


def _window_before(node: Node, window: Window | None) -> Window | None:
    if window and isinstance(node.operation, Conv | MaxPool):
        return window.before(node.operation.slide)
    return window if isinstance(node.operation, Scale | Sum | Relu | Sigmoid) else None


def _plan(graph: Graph, start: int) -> _Plan:
    if (key := ("plan", start)) not in graph.cache:
        asked, windows, most = {start: Window() if len(graph.nodes[start].shape) == 3 else None}, {}, 1
        while asked:
            node = graph.nodes[position := max(asked)]
            window = asked.pop(position)
            most = max(most, node.shape[0] * math.prod(window.size) if window else node.shape.numel())
            wide = window and math.prod(window.size) >= WIDEST_PATCH * node.shape[1:].numel()
            if wide or (position and not _window_before(node, window)):
                window, most = None, max(most, node.shape.numel())
            if isinstance(conv := node.operation, Conv):  # a product for each tap
                pixels = math.prod(window.size if window else node.shape[1:])
                most = max(most, pixels * conv.groups * conv.weight[0].numel() // 2)
            windows[position], before = window, _window_before(node, window)
            for source in node.inputs:
                asked[source] = before and before.union(asked.get(source, before))
        graph.cache[key] = _Plan(windows, most)
    return graph.cache[key]


def passes(graph: Graph, start: int, count: int, device: torch.device) -> Iterator[slice]:
    """So many rows on a node, cut into the parts that go back together."""
    step = max((GPU_PASS_VALUES if is_accelerator(device) else PASS_VALUES) // _plan(graph, start).values, 1)
    return (slice(first, first + step) for first in range(0, count, step))


def substitute(
    graph: Graph,
    start: int,
    owners: Tensor,
    neurons: Tensor,
    signs: Tensor,
    through: Through,
    less: Tensor | None = None,
) -> Substituted:
    """Take `sign · output[neuron] − output[less]` of node `start` back to the image, for each owner image.

    Where branches join, both get the rows. Where they fork, their rows add. `less` is only for the logits.
    """
    windows, shape = _plan(graph, start).windows, graph.nodes[start].shape
    origins = (neurons // shape[2] % shape[1], neurons % shape[2]) if windows[start] else (neurons, neurons)
    layouts: dict[tuple[torch.Size, Window | None], Layout] = {}

    def layout(position: int, window: Window | None) -> Layout:
        if (key := (graph.nodes[position].shape, window)) not in layouts:
            layouts[key] = Patches(owners, key[0], window, origins) if window else Layout(owners, key[0])
        return layouts[key]

    first = layout(start, windows[start])
    waiting, constant = {start: first.unit_rows(neurons, signs)}, torch.zeros_like(signs)
    if less is not None:
        waiting[start] -= first.unit_rows(less, torch.ones_like(signs))
    for position, window in windows.items():
        node, rows, after = graph.nodes[position], waiting.pop(position), layout(position, window)
        if not position:
            break
        before = layout(node.inputs[0], _window_before(node, window))
        if isinstance(operation := node.operation, Affine):
            if operation.bias is not None:
                constant = constant + dots(rows, after.take(operation.bias[None]))
            rows = before.pull(operation, rows, after)
        elif isinstance(operation, Activation):
            rows, offset = through(position, rows, after, before)
            constant = constant if offset is None else constant + offset
        for source in node.inputs:
            wider = before.widen(rows, layout(source, windows[source]))
            waiting[source] = waiting[source] + wider if source in waiting else wider
    return Substituted(rows, after, constant)
