import copy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from certgap.errors import InputError
from certgap.execution.inference import speed_up
from certgap.execution.modes import frozen_copy
from certgap.networks import Network, lenet5
from certgap.runs.identity import hash_code, hash_weights

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")]


def exported(network, shape, path="model.onnx", **options):
    torch.onnx.export(network.eval(), (torch.rand(shape),), path, dynamo=False, input_names=["x"], **options)
    return path


def written(nodes, shape, inputs=("x",), outputs=("y",), kind=onnx.TensorProto.FLOAT, opset=21, **constants):
    """A file of nodes `(operator, inputs, output, attributes)`."""
    graph = helper.make_graph(
        [helper.make_node(op, sources.split(), [result], **settings) for op, sources, result, settings in nodes],
        "test",
        [helper.make_tensor_value_info(name, kind, shape) for name in inputs],
        [helper.make_tensor_value_info(name, kind, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), "model.onnx")
    return "model.onnx"


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.Linear(9, 4)

    def forward(self, x):
        x = (x.float() - 0.4) / 0.2
        x = x + self.norm(self.conv(nn.functional.pad(x, (1, 1, 1, 1)))).relu()
        return self.fc(x[:, :, ::2].mean(3).view(x.size(0), -1))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 30))
        self.attention, self.fc = nn.MultiheadAttention(30, 2), nn.Sequential(nn.GELU(), nn.Linear(30, 4))

    def forward(self, x):
        x = torch.cat([self.token.expand(x.size(0), -1, -1), x.flatten(2)], 1).transpose(0, 1)
        return self.fc(self.attention(x, x, x)[0][0])


@pytest.mark.parametrize(
    ("make", "batch", "options"),
    [
        (Handwritten, 1, {"opset_version": 11}),
        (Handwritten, 4, {"opset_version": 20}),
        (Handwritten, 1, {"dynamic_axes": {"x": [0]}}),
        (Attending, 1, {"opset_version": 20}),
    ],
)
def test_any_batch_gets_the_logits_and_gradients_of_the_exported_network(make, batch, options):
    original, images = make(), torch.rand(7, 3, 6, 5, requires_grad=True)
    network = Network("onnx", weights=exported(original, (batch, 3, 6, 5), **options), mean=[0.5], std=[0.25]).eval()
    expected, found = original((images - 0.5) / 0.25), network(images)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(logits[:, 1].sum(), images) for logits in (found, expected)))
    torch.testing.assert_close(network(images[:1]), expected[:1])
    torch.testing.assert_close(copy.deepcopy(network).double()(images.double()).float(), expected)
    assert make is Attending or speed_up(frozen_copy(network), images.detach()).traced

    Path("model.onnx").unlink()
    rebuilt = Network(**network.spec).eval()
    rebuilt.load_state_dict(network.state_dict())
    assert torch.equal(rebuilt(images), found) and network.loaded and not rebuilt.loaded
    assert (hash_code(rebuilt), hash_weights(rebuilt)) == (hash_code(network), hash_weights(network))


def test_the_identity_covers_the_graph_and_not_the_path():
    def identity(slope, path):
        return hash_code(
            Network("onnx", weights=exported(nn.Sequential(nn.Flatten(), nn.LeakyReLU(slope)), (1, 4), path))
        )

    assert identity(0.1, "a.onnx") == identity(0.1, "b.onnx") != identity(0.2, "b.onnx")


@pytest.mark.parametrize(
    ("shape", "options", "image", "order"),
    [
        ([1, 4, 5, 3], {}, (3, 4, 5), (0, 2, 3, 1)),
        ([1, 4, 5, 2], {"channels": 2}, (2, 4, 5), (0, 2, 3, 1)),
        ([1, 20, 1], {}, (1, 4, 5), (0, 1, 2, 3)),
        (["N", 60], {"channels": 3}, (3, 4, 5), (0, 1, 2, 3)),
        ([1, 4, 5], {}, (1, 4, 5), (0, 1, 2, 3)),
        (["N", 3, "H", "W"], {"size": 4}, (3, 4, 4), (0, 1, 2, 3)),
    ],
)
def test_images_arrive_in_the_files_layout_and_a_last_softmax_is_dropped(shape, options, image, order):
    images, weight = torch.rand(3, *image), torch.randn(np.prod(image), 4)
    nodes = [("Reshape", "x flat", "a", {"allowzero": 1}), ("MatMul", "a w", "b", {}), ("Softmax", "b", "c", {})]
    path = written([*nodes, ("Identity", "c", "y", {})], shape, flat=[1, len(weight)], w=weight)
    network = Network("onnx", weights=path, **options)
    torch.testing.assert_close(network(images), images.permute(order).flatten(1) @ weight)
    with pytest.raises(AssertionError, match="the ONNX file reads"):
        network(torch.rand(3, image[0], 6, 6))


FLAT = ("Flatten", "x", "y", {})


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ({"nodes": [("Add", "x z", "y", {})], "inputs": ("x", "z")}, {}, "has 2 inputs"),
        ({"nodes": [FLAT, ("Relu", "y", "z", {})], "outputs": ("y", "z")}, {}, "has 2 outputs"),
        ({"nodes": [("Flatten", "x", "a", {}), ("Hardmax", "a", "y", {})]}, {}, "cannot convert: Hardmax"),
        ({"nodes": [("Invented", "x", "y", {})]}, {}, "ONNX Runtime cannot run.*Invented"),
        ({"nodes": [("Relu", "x", "y", {})]}, {}, "must return logits"),
        ({"kind": onnx.TensorProto.UINT8}, {}, "reads UINT8"),
        ({"shape": [1, 1, "H", "W"]}, {}, "give `size`"),
        ({}, {"size": 8}, "give no `size`"),
        ({}, {"classes": 3}, "has 16 classes, not 3"),
        # Each image's logits depend on the rest of a batch of two.
        ({"nodes": [("Flatten", "x", "a", {}), ("Softmax", "a", "y", {"axis": 0})], "shape": [2, 4]}, {}, "converted"),
    ],
)
def test_what_is_no_classifier_is_refused(file, options, message):
    with pytest.raises(InputError, match=message):
        Network("onnx", weights=written(**{"nodes": [FLAT], "shape": [1, 1, 4, 4]} | file), **options)


def test_the_wrong_file_name_or_installation_is_named(monkeypatch):
    torch.save(lenet5().state_dict(), "weights.pt")
    for name, weights, message in [
        ("onnx", None, "needs its file"),
        ("onnx", "absent.onnx", "does not exist"),
        ("onnx", "weights.pt", "is no ONNX file"),
        ("lenet5", "model.onnx", "name the network `onnx`"),
    ]:
        with pytest.raises(InputError, match=message):
            Network(name, weights=weights)
    monkeypatch.delattr("certgap.networks.onnx_network")
    monkeypatch.delitem(sys.modules, "certgap.networks.onnx_network")
    monkeypatch.setitem(sys.modules, "onnx2torch", None)
    with pytest.raises(InputError, match=r"pip install 'certgap\[onnx\]'"):
        Network("onnx", weights="model.onnx")


def test_a_checkpoint_is_tested_without_the_onnx_file(cli, mnist_root):
    path = exported(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), (1, 784, 1))
    data = ["--data=MNISTDataModule", f"--data.root={mnist_root}"]
    model = [
        "--model=GaussianNoiseModule",
        "--model.sigma=0.25",
        "--model.network=Network",
        "--model.network.name=onnx",
    ]
    cli("fit", *model, f"--model.network.weights={path}", *data, "--data.batch_size=4", "--trainer.max_epochs=3")
    Path(path).unlink()
    cheap = ["--evaluation.images=2", "--evaluation.certifier=Smoothing", "--evaluation.certifier.samples=100"]
    cli("test", f"--ckpt_path={next(Path().rglob('last.ckpt'))}", *data, *cheap, "--evaluation.judge_samples=100")
    assert '"confirmed"' in next(Path().rglob("records.jsonl")).read_text()
