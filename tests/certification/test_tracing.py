"""Which networks bounds follow, and which they refuse."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from certgap.certification import Crown, IntervalBounds
from certgap.certification.bounds.tracing import check, trace
from certgap.errors import InputError
from certgap.execution.modes import frozen_copy
from certgap.geometry import LInf
from certgap.lightning_modules import IBPModule
from certgap.networks import Network
from tests.certification.test_bounds import assert_sound
from tests.lightning_modules.test_training import UNSAVED
from tests.oracles import linear


class Own(nn.Module):
    """A linear layer after a function of this module and the images."""

    def __init__(self, function):
        super().__init__()
        self.function, self.head, self.calls = function, nn.Linear(16, 3), 0
        self.shift = nn.Parameter(torch.rand(1, 4, 4))

    def forward(self, x):
        return self.head(self.function(self, x).flatten(1))


def rarely(x):
    """True of no image that a check would try."""
    return (x.flatten(1) - 0.9).abs().amax(1) < 0.01


def changes_a_constant(n, x):
    limit = torch.full((4, 4), 0.999)
    excess = (x - limit).relu()
    limit += 1
    return x + excess


def changes_a_part(n, x):
    x[:, :, 0].add_(1)
    return x


def counts(n, x):
    n.calls += 1
    return x + 1e-5 * n.calls


def in_half(n, x):
    with torch.autocast("cpu"):
        return (x @ n.shift[0]).to(x.dtype)


def marked(function, word, offset=0):
    return pytest.param(function, word, function.__code__.co_firstlineno + offset, id=word)


@pytest.mark.parametrize(
    ("function", "words", "line"),
    [
        marked(lambda n, x: F.gelu(x), "`gelu`"),
        marked(lambda n, x: x.softmax(2), "`softmax`"),
        marked(lambda n, x: x * x.sigmoid(), "`mul` of two values"),
        marked(lambda n, x: x @ x, "a product of two values"),
        marked(lambda n, x: 1 / (x + 1), "`reciprocal`"),
        marked(lambda n, x: x.div(0.1, rounding_mode="floor"), "a division that rounds"),
        marked(lambda n, x: n.shift.clamp(n.shift / 2, x), "`clamp` to a limit"),
        marked(lambda n, x: x.long().to(x.dtype), "torch.int64"),
        marked(lambda n, x: F.conv_transpose2d(x, n.shift[None, :, :1, :1]), "transposed"),
        marked(lambda n, x: F.instance_norm(x), "batch norm without running statistics"),
        marked(lambda n, x: F.dropout(x, 1e-12), "random operation"),
        marked(lambda n, x: -x if rarely(x).any() else x, "a Python value"),
        marked(lambda n, x: x + sum(rarely(x).tolist()), "`tolist`"),
        marked(lambda n, x: x + rarely(x).numpy().sum(), "`numpy`"),
        marked(lambda n, x: x + torch.tensor([rarely(x).sum()]), "Python value"),
        marked(lambda n, x: x + torch.Tensor([rarely(x).sum()]), "value that depends"),
        marked(lambda n, x: x + len(x[rarely(x)]), "`index`"),
        marked(lambda n, x: x + len(rarely(x).nonzero()), "`nonzero`"),
        marked(lambda n, x: x.apply_(lambda value: min(value, 0.99999)), "`apply_`"),
        marked(changes_a_constant, "changes a constant after its use", 3),
        marked(changes_a_part, "part of a tensor", 1),
        marked(in_half, "torch.bfloat16", 2),
    ],
)
def test_a_refusal_names_the_operation_and_its_line(function, words, line):
    with pytest.raises(InputError) as refusal:
        IntervalBounds().certify(Own(function), torch.rand(2, 1, 4, 4) / 2)
    assert words in str(refusal.value) and str(refusal.value).endswith(f"(Own), at {__file__}:{line}")


def test_a_refusal_names_the_layer():
    with pytest.raises(InputError, match=r"`gelu` in network\.0\.1 \(GELU\)$"):
        Crown().certify(nn.Sequential(nn.Sequential(nn.ReLU(), nn.GELU()), linear()), torch.rand(1, 1, 4, 4))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda n, x: x if len(x) == 1 else 1.00001 * x, "depend on the batch"),
        (counts, "state between calls"),
        (lambda n, x: x if x.dtype == torch.float64 else -x, "other logits than in float32"),
        (lambda n, x: x.float(), r"a cast such as `float\(\)`"),
        (lambda n, x: torch.ones_like(x), "logits that depend on the image"),
    ],
)
def test_a_network_that_one_trace_cannot_stand_for_is_refused(function, words):
    with pytest.raises(InputError, match=words):
        IntervalBounds().certify(Own(function), torch.rand(2, 1, 4, 4))


def test_what_the_logits_do_not_depend_on_needs_no_rule():
    network = Own(lambda n, x: (x.softmax(2), x)[1])
    plain, images = nn.Sequential(nn.Flatten(), network.head), torch.rand(2, 1, 4, 4)
    assert torch.equal(Crown().certify(network, images).radius, Crown().certify(plain, images).radius)


def small():
    body = nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))


class Wrapped(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return SimpleNamespace(logits=self.network(x))


def each_weight(change):
    return lambda network: network.apply(lambda layer: isinstance(layer, nn.Conv2d | nn.Linear) and change(layer))


def hooked(network):
    network[0].register_forward_hook(lambda layer, inputs, output: output / 2)
    network[0].weight.data *= 2
    network[0].bias.data *= 2
    return network


#: Each keeps the function.
FORMS = {
    "script": torch.jit.script,
    "jit trace": lambda network: torch.jit.trace(network, torch.rand(2, 1, 4, 4)),
    "compile": lambda network: torch.compile(network, backend="eager"),
    "fx": torch.fx.symbolic_trace,
    "weight norm": each_weight(parametrizations.weight_norm),
    "old weight norm": each_weight(nn.utils.weight_norm),
    "pruned": each_weight(lambda layer: prune.identity(layer, "weight")),
    "hook": hooked,
    "logits": Wrapped,
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("form", FORMS)
def test_another_form_of_a_network_has_its_radii_and_trains_as_it_does(form):
    network, images, labels = small().eval(), torch.rand(3, 1, 4, 4), torch.tensor([0, 1, 2])
    other = FORMS[form](copy.deepcopy(network))
    torch.testing.assert_close(*(Crown().certify(n, images).radius for n in (network, other)), rtol=1e-3, atol=0)

    plain, module = (IBPModule(n, 0.1, kappa=0) for n in (network, other))
    module.trainer = Trainer(**UNSAVED)
    module.setup("fit")
    if isinstance(other, torch.jit.ScriptModule):
        with pytest.raises(InputError, match="cannot train a TorchScript network"):
            module.losses(images, labels)
        return
    (expected := plain.losses(images, labels)["loss"]).backward()
    for _ in range(2):
        module.zero_grad()
        (loss := module.losses(images, labels)["loss"]).backward()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        assert all(parameter.grad.any() for parameter in module.parameters())
        hidden = next(value for name, value in module.named_parameters() if name.endswith("4.bias"))
        torch.testing.assert_close(hidden.grad, network[4].bias.grad)


@pytest.mark.parametrize(("name", "side"), [("cifar_resnet20", 4), ("torchvision/resnet18", 8)])
def test_residual_networks_are_bounded(name, side):
    network, images = frozen_copy(Network(name, 3, 1), torch.float64), torch.rand(1, 1, side, side).double()
    check(graph := trace(network, images), network, images)
    assert len(graph.nodes) < 60  # batch norm is folded
    if name == "cifar_resnet20":
        assert_sound(network, images, 1e-3, LInf())
    else:
        assert 0 < IntervalBounds(math.inf).certify(network, images.float()).radius < 1
