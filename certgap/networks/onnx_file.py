"""Reading an ONNX classifier, and restating it as a static graph that onnx2torch can convert for any batch size."""

import base64
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import ModelProto, NodeProto, helper, numpy_helper

from certgap.errors import InputError, one_line

#: The last operator set that onnx2torch knows. Later ones mostly add types, and the result is checked in any case.
LAST_OPSET = 17
#: A constant of more values is left out of `without_weights`. Smaller ones may be settings, such as a clip's limits.
MOST_SETTING_VALUES = 8
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
#: Operators that read the values of only so many inputs, and no more than the shape or the type of the rest.
_INPUTS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}


def read(path: Path, size: int | None) -> ModelProto:
    """A model with one input, all of whose dimensions are known, and one output, without a final softmax."""
    if not path.is_file():
        raise InputError(f"the ONNX file {path} does not exist")
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf, and the reader of external weights, have errors of their own
        raise InputError(f"{path} is truncated or is no ONNX file: {one_line(error, 200)}") from error
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    for kind, values in (("inputs", inputs), ("outputs", graph.output)):
        if len(values) != 1:
            raise InputError(
                f"{path} has {len(values)} {kind} {[value.name for value in values]}, and a classifier has one: "
                "cut it from the images to the logits with onnx.utils.extract_model"
            )
    tensor = inputs[0].type.tensor_type
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        raise InputError(
            f"{path} reads {onnx.TensorProto.DataType.Name(tensor.elem_type)} values: export it in float32"
        )
    dims = tensor.shape.dim
    open_dims = [dim for dim in dims[1:] if dim.dim_value < 1]
    if len(dims) < 2 or len(open_dims) not in (0, 2):
        raise InputError(f"{path} reads a shape of {[d.dim_value or '?' for d in dims]}, which is no batch of images")
    if open_dims and not size:
        raise InputError(f"{path} leaves the height and width of its images open: give `size`")
    if size and not open_dims:
        raise InputError(f"{path} fixes the shape of its input, {[d.dim_value or '?' for d in dims]}: give no `size`")
    for dim in open_dims:
        dim.dim_value = size or 0
    dims[0].dim_value = max(dims[0].dim_value, 1)
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # the first in which a weight need not be an input
    _drop_softmax(model)
    return onnx.inliner.inline_selected_functions(model, [("", "Gelu"), ("", "Mish")], inline_schema_functions=True)


def input_shape(model: ModelProto) -> tuple[int, ...]:
    """The shape of a batch."""
    return tuple(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim)


def _drop_softmax(model: ModelProto) -> None:
    """A softmax over the classes changes no prediction, and bounds and attacks work better on the logits."""
    makers = {name: node for node in model.graph.node for name in node.output}
    last = makers.get(model.graph.output[0].name)
    while last and last.op_type == "Identity":
        last = makers.get(last.input[0])
    if last and last.op_type in ("Softmax", "LogSoftmax"):
        axis = next((attribute.i for attribute in last.attribute if attribute.name == "axis"), -1)
        rank = len(onnx.shape_inference.infer_shapes(model).graph.output[0].type.tensor_type.shape.dim)
        if axis == 1 or (axis == -1 and rank == 2):
            last.op_type = "Identity"
            del last.attribute[:]


def run(model: ModelProto, batches: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
    """ONNX Runtime's value of each node's results, for each batch."""
    exposed = ModelProto()
    exposed.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = [{model.graph.input[0].name: batch} for batch in batches]
    return [feed | dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]


def static(model: ModelProto, values: dict[str, np.ndarray]) -> ModelProto:
    """The model with all that does not depend on the pixels as constants, given its `values` on one batch.

    Each change of shape becomes a `Reshape` whose first dimension is free, and each node is named by its position.
    """
    graph = model.graph
    values = values | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    variable = {graph.input[0].name}
    nodes: list[NodeProto] = []
    for node in graph.node:
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if has_subgraph or not variable.isdisjoint(node.input[: _INPUTS_READ.get(node.op_type)]):
            variable.update(filter(None, node.output))
            nodes.append(_restated(node, f"{node.op_type.lower()}{len(nodes)}", values))
    constants = {name: values[name] for node in nodes for name in node.input if name and name not in variable}
    output = graph.output[0].name
    outputs = [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, values[output].shape)]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    opsets = [helper.make_opsetid(opset.domain, min(opset.version, LAST_OPSET)) for opset in model.opset_import]
    return helper.make_model(helper.make_graph(nodes, "static", graph.input, outputs, weights), opset_imports=opsets)


def _restated(node: NodeProto, name: str, values: dict[str, np.ndarray]) -> NodeProto:
    """A node in the form that onnx2torch reads. A constant that it needs is added to `values`."""
    kind, inputs = node.op_type, list(node.input)
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if kind in _RESHAPES:
        kind, inputs, attributes = "Reshape", [inputs[0], f"{name}:shape"], {}
        values[inputs[1]] = np.array([-1, *values[node.output[0]].shape[1:]], np.int64)
    elif kind in ("Cast", "CastLike") and values[inputs[0]].dtype == values[node.output[0]].dtype:
        kind, inputs, attributes = "Identity", inputs[:1], {}  # a cast would undo `double()`
    elif kind == "Sum" and len(inputs) == 2:  # onnx2torch's sum works in place, which `vmap` refuses
        kind = "Add"
    elif kind == "Slice" and len(inputs) == 4:
        inputs.append(f"{name}:steps")
        values[inputs[4]] = np.ones_like(values[inputs[3]])
    elif kind == "MatMul" and values[inputs[0]].ndim == values[inputs[1]].ndim == 2:  # which becomes `nn.Linear`
        kind = "Gemm"
    elif kind.startswith("Reduce") and kind != "ReduceSum" and inputs[1:] not in ([], [""]):
        attributes = {"keepdims": attributes.get("keepdims", 1), "axes": values[inputs.pop()].tolist()}
    return helper.make_node(kind, inputs, node.output, name, domain=node.domain, **attributes)


def without_weights(model: ModelProto) -> str:
    """A static model as a short text, with zeros for its weights."""
    bare = ModelProto()
    bare.CopyFrom(model)
    for tensor in bare.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > MOST_SETTING_VALUES:
            tensor.ClearField("raw_data")
    return base64.b64encode(zlib.compress(bare.SerializeToString())).decode()


def from_text(text: str) -> ModelProto:
    """The inverse of `without_weights`. It reads no file, whatever the text says."""
    model = onnx.load_from_string(zlib.decompress(base64.b64decode(text)))
    for tensor in model.graph.initializer:
        tensor.ClearField("data_location")
        if not tensor.HasField("raw_data"):
            tensor.raw_data = np.zeros(tensor.dims, np.float32).tobytes()
    return model
