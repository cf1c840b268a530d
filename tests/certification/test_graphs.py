"""Bounds on random graphs, and each operation's rules against an oracle."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from certgap.certification.bounds import backward
from certgap.certification.bounds.crown import crown_margins
from certgap.certification.bounds.graph import pooling_as_relus
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.operations import Conv, MaxPool, Sigmoid, Slide
from certgap.certification.bounds.tracing import check, trace
from certgap.networks import MaxMin
from tests.certification.test_bounds import NORMS, assert_sound, saturated

SIDE = 8


def aliased(n, x, y):
    """A change in place reaches a view that was taken before it."""
    view = (whole := n.conv(x)).flatten(2)
    whole.transpose(2, 3).sub_(y.transpose(2, 3), alpha=0.5).relu_()
    return view.unflatten(2, (SIDE, SIDE))


def accumulated(n, x, y):
    total = torch.ones_like(x)
    total += x
    total -= n.conv(y)
    return total.mul_(n.channels)


#: Each takes its layers and two earlier values, and keeps their shape.
LOCAL_STEPS = [
    lambda n, x, y: F.relu(x + n.norm(n.conv(F.relu(n.other(x), inplace=True)))),
    lambda n, x, y: (n.conv(x) + n.lopsided(y)).relu(),
    lambda n, x, y: F.conv2d(x, n.conv.weight * 2, None, 1, 1) - y,
    lambda n, x, y: F.leaky_relu(n.conv(x), 0.2),
    lambda n, x, y: F.leaky_relu(n.norm(x), -0.7) + F.leaky_relu_(y.clone(), 1.5),
    lambda n, x, y: F.prelu(n.lopsided(x), n.channels.flatten()),
    lambda n, x, y: n.conv(x).sigmoid() + torch.tanh(3 * y),
    lambda n, x, y: F.relu6(8 * x) / 4 - F.hardtanh(n.conv(y), -0.2, 0.1),
    lambda n, x, y: x.clamp(n.channels, n.pixels) + y.clamp(0.1, torch.inf) + x.clamp_max(0.3),
    lambda n, x, y: torch.add(x, x, alpha=-2.5) + (0.3 - y) / n.channels,
    lambda n, x, y: n.conv(-x * n.pixels + n.pixels[0]) + n.other((x - 0.13) * n.channels),
    lambda n, x, y: F.max_pool2d(n.conv(x).relu(), 3, 1, 1) + F.max_pool2d(y, (1, 3), 1, (0, 1)),
    aliased,
    accumulated,
]
STEPS = [
    *LOCAL_STEPS,
    lambda n, x, y: n.wide(torch.cat([x, n.pixels.expand_as(x), y.relu()], 1)),
    lambda n, x, y: torch.cat([x[:, :1], x[:, :0], y[:, 1:]], 1).flip(2).roll(2, 3),
    lambda n, x, y: torch.stack([x, y], 1).mean(1).transpose(2, 3),
    lambda n, x, y: F.pad(x[:, :, 1:, :-3], (1, 2, 1, 0), value=-0.4),
    lambda n, x, y: n.conv(F.pad(x, (2, 0, 0, 1)))[:, :, 1:, 1:-1] + F.pad(y, (-1, 1, 0, 0)),
    lambda n, x, y: F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), n.conv.weight),
    lambda n, x, y: n.even(x * n.channels) + y[:, [2, 0, 0]],
    lambda n, x, y: x - y.mean((2, 3), keepdim=True) + y.sum(1, keepdim=True) / 3,
    lambda n, x, y: F.interpolate(F.avg_pool2d(x, 2) + n.strided(y).relu(), scale_factor=2),
    lambda n, x, y: F.avg_pool2d(x, 3, 1, 1, divisor_override=-4) + F.adaptive_avg_pool2d(y, (1, SIDE)),
    lambda n, x, y: n.rows(x).relu() + n.rows(y.transpose(2, 3)),
    lambda n, x, y: n.pixels @ x / 4 + (y @ n.pixels[0, 0])[..., None] / 4,
    lambda n, x, y: n.dense(x.reshape(len(x), -1)).view(-1, 3, 1, 1).tanh() + y,
    lambda n, x, y: F.pixel_shuffle(F.pixel_unshuffle(x, 2).flip(1), 2) + n.conv(y[:, 1:2].repeat(1, 3, 1, 1)),
    lambda n, x, y: torch.max(n.conv(x), y) - torch.minimum(n.channels, x).abs(),
    lambda n, x, y: MaxMin()(n.conv(x).transpose(1, 2)).transpose(1, 2) + y.unflatten(3, (4, 2)).sort()[0].flatten(3),
]
ENDS = [
    lambda n, x: n.dense(x.permute(0, 2, 3, 1).flatten(1)),
    lambda n, x: n.dense(x.relu().flatten(1)).relu() - x[:, :, 2, 3],
    lambda n, x: x.mean((-1, -2)),
    lambda n, x: F.max_pool2d(x, SIDE).flatten(1),
]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False)
        self.lopsided = nn.Conv2d(3, 3, (3, 1), padding=(2, 0), dilation=2)
        self.even, self.strided = nn.Conv2d(3, 3, 2, padding="same"), nn.Conv2d(3, 3, 3, 2, 1)
        self.wide, self.rows, self.dense = nn.Conv2d(9, 3, 1), nn.Linear(SIDE, SIDE), nn.Linear(3 * SIDE**2, 3)
        self.norm = nn.BatchNorm2d(3)
        for values in (self.norm.running_mean, *self.norm.parameters()):
            values.data.normal_()
        self.channels = nn.Parameter(torch.tensor([-0.6, 0.4, 1.5])[torch.randperm(3)].view(3, 1, 1))
        self.pixels = nn.Parameter(torch.randn(3, SIDE, SIDE))


class RandomGraph(nn.Module):
    """Each step reads the last value and any earlier one. Consecutive seeds put each step first, and each last."""

    def __init__(self, seed, steps):
        super().__init__()
        choose = random.Random(seed).choice
        torch.manual_seed(seed)
        self.steps = [steps[seed % len(steps)], choose(steps), steps[(seed + 5) % len(steps)]]
        self.others, self.end = [choose(range(number + 1)) for number in range(3)], choose(ENDS)
        self.layers = nn.ModuleList(Layers() for _ in range(3))
        self.double().eval().requires_grad_(False)

    def forward(self, images):
        values = [images.expand(-1, 3, -1, -1)]
        for step, layers, other in zip(self.steps, self.layers, self.others, strict=True):
            values.append(step(layers, values[-1], values[other]))
        return self.end(self.layers[0], values[-1])


pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_no_sampled_or_attacked_point_is_outside_the_bounds_of_a_graph(seed):
    network, images = RandomGraph(seed, STEPS), saturated(2, [3, 1, 3][seed % 3], SIDE, SIDE)
    check(graph := trace(network, images[:1]), network, images)
    for number, norm in enumerate(NORMS):
        assert_sound(network, images, [0.003, 0.05, 0.5][(seed // 3 + number) % 3], norm)
    # Bounds that said nothing would be sound too.
    logits, classes = network(images), torch.zeros(2).long()
    for method in (interval_margins, crown_margins):
        found = method(graph, images, images.new_full((2,), 1e-11), NORMS[seed % 2], classes)
        torch.testing.assert_close(found, logits[:, :1] - logits, rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", range(len(LOCAL_STEPS)))
def test_patches_that_merge_give_the_bounds_of_whole_rows(seed, monkeypatch):
    network, images = RandomGraph(seed, LOCAL_STEPS), saturated(1 + seed % 2, 3, SIDE, SIDE)
    arguments, found = (images, torch.rand(len(images)).double() / 10, NORMS[seed // 2 % 2]), []
    for widest in (10, 0):
        monkeypatch.setattr(backward, "WIDEST_PATCH", widest)
        found.append(crown_margins(trace(network, images[:1]), *arguments, torch.zeros(len(images)).long()))
    torch.testing.assert_close(*found, rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_no_jacobian_of_a_node_exceeds_its_lipschitz_constant(seed):
    network, image = RandomGraph(seed, STEPS), torch.rand(1, 3, SIDE, SIDE).double()
    graph, steps = trace(network, image), 1e-6 * torch.eye(image.numel()).double().view(-1, *image.shape[1:])
    pairs = list(zip(graph.values(torch.cat([image, image + steps])), graph.lipschitz(image), strict=True))
    for values, constant in pairs[1:8] + pairs[-1:]:
        assert torch.linalg.matrix_norm((values[1:] - values[:1]).flatten(1), 2) <= 1.001e-6 * constant


@pytest.mark.parametrize("seed", range(24))
def test_a_convolutions_lipschitz_constant_is_just_above_its_matrixs_norm(seed):
    choose = random.Random(seed).choice
    options = (1, 2, 3, 4), (1, 1, 2, 3), (0, 1, 3), (1, 1, 2)
    slide, groups = Slide(*((choose(values), choose(values)) for values in options)), choose([1, 2])
    conv, ones = Conv(torch.randn(4, 2 // groups, *slide.kernel).double(), slide, groups), torch.ones(1, 2, 9, 8)
    true = torch.linalg.matrix_norm(conv.linear(torch.eye(144).double().view(-1, 2, 9, 8)).flatten(1), 2)
    assert true <= conv.lipschitz(ones.double(), 2) <= 1.5 * true


@pytest.mark.parametrize("seed", range(12))
def test_pooling_as_relus_is_the_same_function(seed):
    choose = random.Random(seed).choice
    options = (2, 3), (1, 2, 3), (0, 1), (1, 2)
    pool = nn.MaxPool2d(*((choose(values), choose(values)) for values in options), ceil_mode=choose([True, False]))
    network = nn.Sequential(nn.Conv2d(1, 2, 2), choose([nn.ReLU(), nn.Identity()]), pool, nn.Flatten()).double()
    images = torch.randn(5, 1, 9, 8).double()
    graph = pooling_as_relus(trace(network, images[:1]), images[:1])
    assert not any(isinstance(node.operation, MaxPool) for node in graph.nodes)
    torch.testing.assert_close(graph.values(images)[-1], network(images))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_sigmoids_lines_hold_on_degenerate_and_huge_intervals(dtype, error):
    sizes = torch.tensor([0, 1e-30, 1e-9, 1e-3, 0.5, 1, 1 + 1e-7, 3, 20, 50, 800, 1e8, 1e17, 1e30], dtype=dtype)
    ends = torch.cat([-sizes, sizes])
    lower, upper = torch.cartesian_prod(ends, ends).sort(1).values.T
    points = torch.cat([ends, torch.linspace(-60, 60, 961, dtype=dtype)])[:, None].clamp(lower, upper)
    lines = Sigmoid().lines(lower, upper)
    assert (lines.below * points + lines.floor <= points.sigmoid() + error).all()
    assert (lines.above * points + lines.ceiling >= points.sigmoid() - error).all()
    assert (lines.above * points + lines.ceiling - points.sigmoid() <= 1.01 * (upper - lower) + error).all()
