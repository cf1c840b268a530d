import math
import random

import pytest
import torch
from torch import nn

from certgap.certification import Crown, IntervalBounds, Job
from certgap.certification.bounds import backward, certifiers
from certgap.certification.bounds.crown import Relaxation, crown_margins
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.operations import MaxPool
from certgap.certification.bounds.tracing import trace
from certgap.errors import InputError
from certgap.geometry import L2, LInf
from certgap.networks import Normalize
from tests.norms import L1
from tests.oracles import at_distances, linear

NORMS = [L2(), LInf(), L1()]


def random_network(seed):
    """Every supported layer turns up, in many orders, for 8 px images of one channel."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    channels = choose([1, 3])
    layers = [Normalize([0.4, 0.5, 0.3][:channels], [0.3, 2.0, 0.7][:channels])]
    makers = [
        lambda c: nn.Conv2d(c, 3, 3, padding=choose([1, "same"]), groups=choose([1, c]), bias=choose([True, False])),
        lambda c: nn.Conv2d(c, 3, 2, stride=choose([1, 2]), padding=1, dilation=choose([1, 2])),
        lambda c: nn.ReLU(),
        lambda c: nn.Sequential(nn.Conv2d(c, 3, 3, padding=1), nn.ReLU()),
        lambda c: nn.BatchNorm2d(c, affine=choose([True, False])),
        lambda c: nn.MaxPool2d(choose([2, 3]), choose([1, 2]), 1, ceil_mode=choose([True, False])),
        lambda c: nn.AvgPool2d(2, choose([1, 2]), 1, count_include_pad=choose([True, False])),
        lambda c: choose([nn.Dropout2d(), nn.AdaptiveAvgPool2d(4), nn.Identity()]),
    ]

    def output():
        return nn.Sequential(*layers).eval()(torch.rand(1, 1, 8, 8))

    for _ in range(choose([0, 3, 5, 6])):
        layers.append(choose(makers)(output().shape[1]))
    layers += [nn.Flatten(), nn.Dropout()]
    if choose([True, True, False]):
        layers += [nn.Linear(output().shape[1], 12), nn.BatchNorm1d(12), nn.ReLU()]
    layers += [nn.Linear(output().shape[1], 4), *choose([[], [], [nn.BatchNorm1d(4)]])]
    network = nn.Sequential(*layers).double().eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (layer.running_mean, *layer.parameters()):
                values.normal_()
            layer.running_var.uniform_(0.5, 2)
    return network


def assert_sound(network, images, radius, norm):
    """No sampled or attacked point of the ball is outside the bounds: on the margins, or on any activation's input."""
    count, graph, classes = len(images), trace(network, images[:1]), network(images.clone()).argmax(1)
    arguments = (graph, images, torch.full((count,), radius, dtype=torch.float64), norm)
    crown = Relaxation(*arguments)
    intervals, tight = interval_margins(*arguments, classes), crown.margins(classes)
    assert (tight >= intervals - 1e-9).all()

    origins, owners = images.repeat(16, 1, 1, 1), torch.arange(16 * count) % count
    rivals = torch.arange(16 * count) // count % tight.shape[1]
    points, step = origins, torch.randn_like(origins)
    for _ in range(8):
        points = norm.project(points + radius * norm.steepest(step), origins, radius).requires_grad_()
        logits = network(points.clone())
        margins = logits.gather(1, classes[owners, None]) - logits
        assert (margins >= tight[owners] - 1e-9).all()
        step, points = -torch.autograd.grad(margins.gather(1, rivals[:, None]).sum(), points)[0], points.detach()
    values = graph.values(points)
    torch.testing.assert_close(values[-1], logits, rtol=0, atol=1e-10)
    for position, (lower, upper) in crown.bounds.items():
        value = values[graph.nodes[position].inputs[0]]
        assert (lower[owners] - 1e-9 <= value).all() and (value <= upper[owners] + 1e-9).all()


def saturated(*shape):
    """Images with many pixels at 0 or 1, where the box cuts the ball."""
    return (1.4 * torch.rand(shape, dtype=torch.float64) - 0.2).clamp(0, 1)


@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)
@pytest.mark.parametrize("seed", range(30))
def test_no_sampled_or_attacked_point_is_outside_the_bounds(seed, norm):
    assert_sound(random_network(seed), saturated(2, 1, 8, 8), [0.01, 0.05, 0.3][seed % 3], norm)


def random_convolutions(seed):
    """Lopsided kernels, strides, paddings and dilations, for maps of 40 × 34."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)

    def pair(*values):
        return choose(values), choose(values)

    layers = [Normalize([0.4, 0.5], [0.3, 2.0])]
    for _ in range(3):
        layers.append(nn.Conv2d(2, 2, pair(1, 2, 3), pair(1, 1, 2), pair(0, 1, 2), pair(1, 1, 2), choose([1, 2])))
        pool = nn.MaxPool2d(pair(2, 3), pair(1, 1, 2), pair(0, 1), ceil_mode=choose([True, False]))
        layers += choose([[], [nn.ReLU()], [nn.BatchNorm2d(2), nn.ReLU()], [nn.ReLU(), pool], [pool]])
    size = nn.Sequential(*layers).eval()(torch.rand(1, 1, 40, 34)).numel()
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(size, 3)).double().eval().requires_grad_(False)


@pytest.mark.parametrize("seed", range(16))
def test_rows_in_patches_give_the_bounds_of_whole_rows(seed, monkeypatch):
    network, images = random_convolutions(seed), torch.rand(1 + seed % 3, 1, 40, 34, dtype=torch.float64)
    arguments = (images, torch.rand(len(images)).double() / 5, NORMS[seed % 2], torch.zeros(len(images)).long())
    # Overlapping windows give equal bounds, and rounding must not choose which of them leads a later window.
    lines = MaxPool.lines
    monkeypatch.setattr(MaxPool, "lines", lambda pool, lower, upper: lines(pool, lower.round(decimals=8), upper))
    in_patches = crown_margins(graph := trace(network, images[:1]), *arguments)
    assert any(window for plan in graph.cache.values() for window in plan.windows.values())
    monkeypatch.setattr(backward, "WIDEST_PATCH", 0)
    torch.testing.assert_close(in_patches, crown_margins(trace(network, images[:1]), *arguments), rtol=0, atol=1e-11)


def test_crown_reads_a_layers_geometry_as_pytorch_does():
    def network():
        torch.manual_seed(0)
        body = [nn.Conv2d(1, 2, (3, 1)), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 2, 3, 2), nn.ReLU()]
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(32, 3))

    plain, edited, images = network(), network(), torch.rand(2, 1, 20, 20)
    edited[0].kernel_size, edited[0].stride, edited[3].stride, edited[2] = (1, 3), 1, (2,), nn.MaxPool2d([2], [])
    assert torch.equal(edited(images), plain(images))
    assert torch.equal(Crown().certify(edited, images).radius, Crown().certify(plain, images).radius)


@pytest.mark.parametrize("certifier", [IntervalBounds, Crown])
def test_a_linear_network_gets_its_true_radius(certifier):
    images, labels = at_distances([0.4, -0.01, 1e-5])
    found = certifier().certify(linear(), images)
    assert torch.equal(found.prediction, labels)
    assert found.radius.tolist() == pytest.approx([0.4, 0.01, 1e-5], rel=5e-4, abs=2e-7)
    assert certifier(math.inf).certify(linear(), images).radius[0] == pytest.approx(0.1, rel=5e-4)
    assert certifier(L1()).certify(linear(), images).radius[0] == pytest.approx(1.6, rel=5e-4)


@pytest.mark.parametrize("certifier", [IntervalBounds, Crown])
def test_asked_radii_are_decided_as_a_search_decides_them(certifier, monkeypatch):
    network, images = random_network(4).float(), torch.rand(12, 1, 8, 8)
    full = certifier(math.inf).certify(network, images)
    ranked = full.radius.sort().values
    asked = tuple(float(ranked[rank : rank + 2].mean()) for rank in (2, 5, 9))
    tried, bound = set(), certifiers.interval_margins
    monkeypatch.setattr(certifiers, "interval_margins", lambda *a: tried.update(a[2].tolist()) or bound(*a))
    found = certifier(math.inf).bind(network, Job(images[:4], 12, radii=asked)).certify(images, 0)
    assert found.radius.tolist() == [max((r for r in asked if r <= radius), default=0) for radius in full.radius]
    assert torch.equal(found.prediction, full.prediction) and tried <= set(asked)


def test_the_judge_needs_one_pass_and_refuses_a_tie(monkeypatch):
    points = at_distances([-1e-6, 0.0, 1e-6])[0]
    model = Crown().bind(linear(), Job(points, 3))
    monkeypatch.setattr(model, "graphs", None)
    assert model.confirm(points, torch.zeros(3).long(), 1, 0).prediction.tolist() == [0, -1, -1]


def test_normalisation_and_channel_repeat_fold_into_the_first_layer():
    conv, head = nn.Conv2d(3, 1, 2, bias=False), nn.Linear(1, 2)
    conv.weight.data = torch.tensor([1.0, -3.0, 2.0]).view(1, 3, 1, 1).repeat(1, 1, 2, 2)
    head.weight.data, head.bias.data = torch.tensor([[1.0], [0.0]]), torch.tensor([1.0, 0.0])
    network = nn.Sequential(Normalize([0.5] * 3, [0.25, 2.0, 4.0]), conv, nn.Flatten(), head)
    # Each of the 4 pixels has the weight 4 − 1.5 + 0.5 = 3, so the row's norm is 6, against a margin of 1.
    assert IntervalBounds().certify(network, torch.full((1, 1, 2, 2), 0.5)).radius.item() == pytest.approx(
        1 / 6, rel=5e-4
    )
    in_l1 = IntervalBounds(L1()).certify(network, torch.full((1, 1, 2, 2), 0.5))
    assert in_l1.radius.item() == pytest.approx(1 / 3, rel=5e-4)


@pytest.mark.parametrize("certifier", [IntervalBounds, Crown])
def test_copies_of_a_pixel_move_together_inside_a_convolutions_groups(certifier):
    conv, head = nn.Conv2d(4, 2, 1, groups=2, bias=False), nn.Linear(2, 2)
    conv.weight.data.fill_(1)
    head.weight.data, head.bias.data = torch.tensor([[1.0, 0.0], [0.0, 0.0]]), torch.tensor([0.0, 0.6])
    network = nn.Sequential(Normalize([0] * 4, [1] * 4), conv, nn.Flatten(), head)
    assert certifier().certify(network, torch.full((1, 1, 1, 1), 0.5)).radius.item() == pytest.approx(0.2, rel=5e-4)


def test_crown_is_tighter_on_a_deep_network():
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 30), nn.ReLU(), nn.Linear(30, 30), nn.ReLU(), nn.Linear(30, 3))
    images = torch.rand(5, 1, 4, 4)
    assert (Crown().certify(network, images).radius > 3 * IntervalBounds().certify(network, images).radius).all()


def test_a_tie_abstains_and_a_constant_network_reaches_the_ceiling():
    network, images = linear(scale=0), torch.rand(1, 1, 4, 4)
    assert Crown().certify(network, images).prediction.item() == -1
    network[1].bias.data[1] = 1
    found = Crown().certify(network, images)
    assert (found.prediction.item(), found.radius.item(), found.at_ceiling.item()) == (1, 4, True)


@pytest.mark.parametrize(
    ("channels", "layers"),
    [
        (1, lambda: [nn.Conv2d(3, 2, (2, 4), padding="same")]),
        (3, lambda: [nn.ZeroPad2d((2, 0, 0, 1)), nn.Conv2d(3, 2, 3)]),
        (3, lambda: [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 2, 3, 2)]),
        (3, lambda: [nn.Linear(4, 5)]),
    ],
    ids=["same", "padded", "strided", "last axis"],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_first_weighted_layer_has_exact_intervals_in_l2(channels, layers):
    first = nn.Sequential(Normalize([0.4, 0.5, 0.3], [0.3, 2.0, 0.7]), *layers(), nn.Flatten()).double()
    image, widths = torch.rand(1, channels, 4, 4).double(), []
    graph = trace(nn.Sequential(first, nn.ReLU()), image)
    arguments = image, image.new_ones(1), L2(), torch.zeros(1).long()
    interval_margins(graph, *arguments, lambda _, low, high: widths.append((high - low) / 2) or (low, high))
    rows = torch.autograd.functional.jacobian(first, image)[0].flatten(1)
    torch.testing.assert_close(widths[0][0], rows.norm(dim=1))


@pytest.mark.parametrize("head", [[], [nn.ReLU()]], ids=["last", "hidden"])
def test_after_a_mean_the_box_counts_where_it_is_tighter_than_the_ball(head):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    network = nn.Sequential(Normalize([0, 0], [0.01, 1]), nn.AvgPool2d(1), nn.Flatten(), layer, *head)
    with torch.inference_mode():
        radius = IntervalBounds().certify(network, torch.full((1, 2, 1, 1), 0.3)).radius
    assert radius.item() == pytest.approx(0.3, rel=5e-4)


@pytest.mark.parametrize("order", [0, 0.5, 1.001, math.nan])
def test_an_order_whose_dual_norm_would_be_too_small_is_refused(order):
    (norm := L1()).order = order
    with pytest.raises(InputError, match=f"not in {norm.name}"):
        Crown(norm)
