"""The Lipschitz certifier against Jacobians, searched pairs and closed forms, and the layers that are made for it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from certgap.attacks import CAAPlus
from certgap.certification import Job, Lipschitz
from certgap.errors import InputError
from certgap.networks import AOLConv2d, AOLLinear, MaxMin, Network, Normalize, OrthogonalLinear
from tests.certification.test_graphs import SIDE, STEPS, RandomGraph
from tests.oracles import at_distances, attack_records, linear

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def constants(network, *shape):
    """The certifier's Lipschitz constant of each margin."""
    rows = Lipschitz().bind(network, Job(torch.rand(2, *shape), 2)).rows
    return (rows[:, None] - rows).norm(dim=2)


class Function(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(x, self.layer)


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_no_pair_of_inputs_beats_the_constant_of_a_margin(seed):
    network = RandomGraph(seed, STEPS)
    bounds = constants(network, 3, SIDE, SIDE)
    x, rows = torch.rand(48, 3, SIDE, SIDE).double().requires_grad_(), torch.arange(48)
    first, second = rows % 3, (rows + 1 + rows // 3 % 2) % 3

    def margins(points):
        return (logits := network(points))[rows, first] - logits[rows, second]

    steepest = F.normalize(torch.autograd.grad(margins(x).sum(), x)[0].flatten(1)).view_as(x)
    for length in (1e-4, 0.3, 3):
        assert ((margins(x + length * steepest) - margins(x)).abs() <= length * bounds[first, second] + 1e-12).all()


def test_a_linear_networks_radius_is_its_distance_whatever_its_normalisation():
    images, labels = at_distances(distances := [0.7, -0.2, 0.01])
    network = nn.Sequential(Normalize([0.25], [0.5]), nn.ReLU(), linear(scale=30))
    network[2][1].bias.data[1] = -network[2][1].weight[1].sum() / 2
    found = Lipschitz().certify(network, images)
    assert torch.equal(found.prediction, labels)
    torch.testing.assert_close(found.radius, torch.tensor(distances).abs().double(), rtol=1e-4, atol=0)
    assert Lipschitz().certify(linear(scale=0), images[:1]).prediction.tolist() == [-1]
    constant = linear(scale=0)
    constant[1].bias.data[0] = 1
    assert Lipschitz().certify(constant, images[:1]).radius.tolist() == [4.0]


def pairs(x):
    return x.unflatten(1, (-1, 2))


@pytest.mark.parametrize(
    "activation",
    [
        MaxMin(),
        Function(lambda x: torch.stack([torch.min(x[:, 1::2], x[:, ::2]), torch.max(x[:, ::2], x[:, 1::2])], 2)),
        Function(lambda x: torch.cat([pairs(x).max(2).values, pairs(x).amin(2)], 1)),
        Function(lambda x: x.unflatten(1, (2, 4)).sort(2, descending=True).values),
        Function(torch.abs),
        nn.LeakyReLU(0.3),
        nn.Tanh(),
    ],
)
def test_an_activation_that_is_1_lipschitz_costs_nothing(activation):
    network = nn.Sequential(OrthogonalLinear(8, 8), activation, nn.Flatten(), head := nn.Linear(8, 3))
    expected = (head.weight[:, None] - head.weight).norm(dim=2).double()
    torch.testing.assert_close(constants(network, 8), expected, rtol=1e-4, atol=0)


def test_a_maximum_that_is_used_twice_is_counted_twice():
    network = Function(lambda x: torch.cat([torch.max(x[:, :2], x[:, 2:]), torch.max(x[:, 2:], x[:, :2])], 1).relu())
    assert constants(network, 4)[0, 1].item() == pytest.approx(2)


@pytest.mark.parametrize("padding", [(1, 1), (0, 2)])
def test_a_linear_residual_block_is_bounded_as_one_kernel(padding):
    conv = nn.Conv2d(2, 2, tuple(2 * p + 1 for p in padding), padding=padding)
    conv.weight.data /= 10
    conv.weight.data[..., padding[0], padding[1]] -= 1.5 * torch.eye(2)
    block = Function(lambda x, layer: x + layer(x), conv)
    true = torch.linalg.matrix_norm(torch.func.jacrev(block)(torch.rand(1, 2, 6, 6)).view(72, 72), 2)
    assert true <= constants(nn.Sequential(block, nn.ReLU(), nn.Flatten()), 2, 6, 6).max() / 2**0.5 <= 1.1 * true


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: OrthogonalLinear(7, 4), (7,)),
        (lambda: OrthogonalLinear(4, 7, bias=False), (4,)),
        (lambda: AOLLinear(5, 6), (5,)),
        (lambda: AOLConv2d(3, 4, 3, padding=1), (3, 5, 6)),
        (lambda: AOLConv2d(4, 6, (2, 3), 2, 2, groups=2), (4, 6, 5)),
        (lambda: AOLConv2d(2, 2, 3, dilation=2, padding=1), (2, 7, 7)),
    ],
)
@pytest.mark.parametrize("scale", [0.01, 30])
def test_a_layer_is_1_lipschitz_for_any_weights(make, shape, scale):
    (layer := make()).weight.data.normal_(std=scale)
    x = torch.rand(1, *shape)
    values = torch.linalg.svdvals(torch.func.jacrev(layer)(x).reshape(-1, x.numel()))
    assert 0.3 < values[0] <= 1 + 1e-5 and (values[-1] > 0.99 or not isinstance(layer, OrthogonalLinear))
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), layer(x))


@pytest.mark.parametrize("pruned", [False, True])
def test_a_network_that_also_reads_a_layers_own_weight_is_certified_as_it_is(pruned):
    (layer := AOLLinear(4, 4)).weight.data.normal_(std=3)
    if pruned:
        prune.l1_unstructured(layer, "weight", 0.3)
    network, images = Function(lambda x, own: x - own(x - 0.5).relu() @ own.weight, layer), torch.rand(200, 4)
    assert torch.equal(Lipschitz().certify(network, images).prediction, network(images).argmax(1))


def test_a_constant_whose_square_underflows_is_not_taken_for_zero():
    network = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(4, 4, bias=False), nn.ReLU())))
    for layer in network[::2]:
        layer.weight.data = 1e-30 * torch.eye(4)
    assert Lipschitz().certify(network, torch.tensor([[0.5, 0.51, 0, 0]])).radius.item() <= 0.01 / 2**0.5


@pytest.mark.parametrize(("name", "width"), [("orthogonal_mlp", 8), ("aol", 24)])
def test_every_certificate_of_our_networks_is_confirmed_just_outside(name, width):
    network, images = Network(name, 3, 1, size=8, width=width), torch.rand(6, 1, 8, 8)
    before = copy.deepcopy(network.state_dict())
    found = Lipschitz().certify(network, images)
    records = attack_records(network, Lipschitz(), images, found.prediction, CAAPlus(effort=0.3))
    assert len(records) == 6 and all(record.status == "confirmed" for record in records)
    ratios = torch.tensor([record.distance for record in records]) / found.radius
    assert ratios.min() >= 1 and ratios.median() < 5
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "lenet", "width": 3}, "no `width`"),
        ({"name": "aol", "size": 30}, "multiple of 4"),
        ({"name": "orthogonal_mlp", "width": 7}, "multiple of 2"),
        ({"name": "aol", "size": 4, "width": 24}, "too few"),
    ],
)
def test_a_size_or_width_that_cannot_be_built_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        Network(**arguments)


def test_an_operation_without_a_rule_is_refused():
    with pytest.raises(InputError, match="gelu"):
        Lipschitz().certify(nn.Sequential(nn.GELU(), linear()), at_distances([0.1])[0])
