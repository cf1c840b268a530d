"""An ONNX classifier as a PyTorch module, converted by onnx2torch and checked against ONNX Runtime."""

import math
import operator
from pathlib import Path

import numpy as np
import onnx2torch
import torch
from onnx import ModelProto, helper
from onnx2torch.node_converters import get_converter
from torch import Tensor, fx, nn

from certgap.errors import InputError, one_line
from certgap.networks import onnx_file
from certgap.networks.built import Architecture

#: Batches of random images on which the conversion must give ONNX Runtime's logits, to this share of the largest.
CHECKED_BATCHES, TOLERANCE = 3, 1e-4
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
#: Marks a graph that is right only for one image at a time.
_ONE_BY_ONE = {"batch": "one by one"}


class OnnxNetwork(nn.Module):
    """A static ONNX model that reads images shaped (N, C, H, W), for any N, and returns logits shaped (N, classes)."""

    def __init__(self, model: ModelProto, channels: int | None) -> None:
        super().__init__()
        self.image_shape: tuple[int, ...]
        self.graph = _converted(model)
        self.one_by_one = {entry.key: entry.value for entry in model.metadata_props} == _ONE_BY_ONE
        self.file_shape = shape = onnx_file.input_shape(model)[1:]
        #: A vector holds an image of any height and width, one channel after another.
        self.is_vector = math.prod(shape) == max(shape)
        usual = (1, 3, channels)
        self.channels_last = len(shape) == 3 and shape[0] not in usual and shape[2] in usual and not self.is_vector
        if self.is_vector:
            self.image_shape = (channels or 1, math.prod(shape) // (channels or 1))
            self.complaint = f"the ONNX file reads {math.prod(shape)} values in `channels`={channels or 1}"
        elif len(shape) in (2, 3):
            self.image_shape = (shape[2], *shape[:2]) if self.channels_last else (1, *shape)[-3:]
            self.complaint = f"the ONNX file reads images of shape {list(self.image_shape)}"
        else:
            raise InputError(f"the ONNX file reads a shape of {list(shape)}, which is no image")

    def forward(self, images: Tensor) -> Tensor:
        torch._assert((images.flatten(2) if self.is_vector else images).shape[1:] == self.image_shape, self.complaint)
        if self.channels_last:
            images = images.permute(0, 2, 3, 1)
        return self.logits(images.reshape(-1, *self.file_shape))

    def logits(self, batch: Tensor) -> Tensor:
        """For a batch in the file's own layout."""
        return (torch.vmap(self.graph)(batch[:, None]) if self.one_by_one else self.graph(batch)).flatten(1)


class _WithIndices(nn.Module):
    """A layer with its constant integer arguments, which stay on the host, where the layer reads them."""

    def __init__(self, layer: nn.Module, indices: dict[int, Tensor]) -> None:
        super().__init__()
        self.layer, self.indices = layer, indices

    def forward(self, *arguments: Tensor | None) -> Tensor:
        return self.layer(*(self.indices.get(position, value) for position, value in enumerate(arguments)))


def _converted(model: ModelProto) -> fx.GraphModule:
    """onnx2torch's module, with plain operators where its own layers would stop tracing or wait for a GPU."""
    module = onnx2torch.convert(model)
    kinds = {node.name: node.op_type for node in model.graph.node}
    for node in (node for node in module.graph.nodes if node.op == "call_module"):
        kind, layer = kinds[node.target], module.get_submodule(node.target)
        constants = {i: module.get_buffer(arg.target) for i, arg in enumerate(node.args) if arg.op == "get_attr"}
        indices = {position: value for position, value in constants.items() if value.dtype == torch.int64}
        if kind == "Reshape":
            node.op, node.target, node.args = "call_method", "reshape", (node.args[0], *indices[1].tolist())
        elif kind == "Slice" and len(indices) == 4 and (index := _index(*(row.tolist() for row in indices.values()))):
            node.op, node.target, node.args = "call_function", operator.getitem, (node.args[0], index)
        elif kind in _ARITHMETIC and not indices:
            node.op, node.target = "call_function", _ARITHMETIC[kind]
        elif indices and kind in ("Slice", "Pad", "Split", "Resize", "Expand", "Tile"):
            module.add_module(node.target, _WithIndices(layer, indices))
            node.args = tuple(None if position in indices else arg for position, arg in enumerate(node.args))
    module.graph.eliminate_dead_code()
    module.delete_all_unused_submodules()
    module.recompile()
    return module


def _index(starts: list[int], ends: list[int], axes: list[int], steps: list[int]) -> tuple[slice, ...] | None:
    """A `Slice` in Python's terms, if PyTorch's indexing can do it as it is."""
    if min(axes) < 0 or min(steps) < 0:
        return None
    slices = dict(zip(axes, map(slice, starts, ends, steps), strict=True))
    return tuple(slices.get(axis, slice(None)) for axis in range(max(axes) + 1))


def from_file(path: Path, channels: int | None, size: int | None) -> Architecture:
    """The classifier in an ONNX file. It is refused unless it gives ONNX Runtime's logits on a batch."""
    model = onnx_file.read(path, size)
    batches = np.random.default_rng(0).random((CHECKED_BATCHES, *onnx_file.input_shape(model)), np.float32)
    try:
        values = onnx_file.run(model, list(batches))
    except Exception as error:  # its errors share no base class
        raise InputError(f"ONNX Runtime cannot run {path}: {one_line(error)}") from error
    outputs = [found[model.graph.output[0].name] for found in values]
    shape = outputs[0].shape
    if outputs[0].dtype != np.float32 or shape[:1] != batches.shape[1:2] or sum(side > 1 for side in shape[1:]) != 1:
        raise InputError(f"{path} must return logits of 2 or more classes, not {outputs[0].dtype} of {list(shape)}")
    model = onnx_file.static(model, values[0])
    _check_operators(model, path)
    inputs, expected = torch.from_numpy(batches).flatten(0, 1), torch.from_numpy(np.concatenate(outputs)).flatten(1)
    # Batches are stacked where that is right, since it is faster. Attention, for one, moves the batch dimension.
    for marks in ({}, _ONE_BY_ONE):
        helper.set_model_props(model, marks)
        try:
            body = OnnxNetwork(model, channels)
            _check_logits(body, inputs, expected)
        except InputError:
            raise
        except Exception as error:  # a converter can fail in any way
            failure = error
        else:
            return _architecture(body, model, trained=True)
    raise InputError(f"{path} cannot be converted to PyTorch: {one_line(failure)}") from failure


def from_definition(definition: str, channels: int | None) -> Architecture:
    """The architecture that `from_file` found, without its weights."""
    try:
        model = onnx_file.from_text(definition)
        return _architecture(OnnxNetwork(model, channels), model, trained=False)
    except Exception as error:
        raise InputError(f"the `definition` of the ONNX network cannot be read: {one_line(error)}") from error


def _architecture(body: OnnxNetwork, model: ModelProto, trained: bool) -> Architecture:
    classes = math.prod(dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim[1:])
    definition = onnx_file.without_weights(model)
    return Architecture(body.train(), classes, body.image_shape[0], trained=trained, definition=definition)


def _check_operators(model: ModelProto, path: Path) -> None:
    versions, unknown = {opset.domain: opset.version for opset in model.opset_import}, set()
    for node in model.graph.node:
        try:
            get_converter(node.op_type, versions[node.domain], node.domain)
        except NotImplementedError:
            unknown.add(node.op_type)
    if unknown:
        raise InputError(f"{path} has operators that onnx2torch cannot convert: {', '.join(sorted(unknown))}")


@torch.no_grad()
def _check_logits(body: OnnxNetwork, inputs: Tensor, expected: Tensor) -> None:
    found = body.eval().logits(inputs)
    if found.shape != expected.shape or not (found - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise ValueError("its logits differ from ONNX Runtime's")
