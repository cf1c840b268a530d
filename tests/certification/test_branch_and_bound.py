import math
from functools import cache
from itertools import pairwise, product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp, minimize
from torch import nn

from certgap import progress
from certgap.certification import NOTHING, BranchAndBound, Crown, Job
from certgap.certification.bounds import branch_and_bound, branching, reduced, sdp_crown, verifier
from certgap.certification.bounds.counterexamples import Counterexamples
from certgap.errors import InputError
from certgap.geometry import as_norm
from tests.oracles import at_distances, linear


def perceptron(seed, *widths):
    """With every class near the image, which has some pixels at the ends of the box."""
    torch.manual_seed(seed)
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
    network = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
    image = (1.4 * torch.rand(1, 1, 1, widths[0]) - 0.2).clamp(0, 1)
    for end in range(2, len(network) + 1, 2):
        layer = network[end - 1]
        layer.weight.normal_(0, (2 / layer.in_features) ** 0.5)
        layer.bias += 0.15 * torch.randn_like(layer.bias) - network[:end](image)[0]
    network[-1].bias[0] += 0.7
    return network, image


def exact_linf_distance(network, image):
    """The big-M programme of Tjeng et al., for each rival. The variables are t, the pixels, each h, and each switch."""
    *hidden, head = [(layer.weight.double().numpy(), layer.bias.double().numpy()) for layer in network[1::2]]
    x, units, label = image.flatten().double().numpy(), sum(len(b) for _, b in hidden), int(network(image).argmax())
    unit = np.eye(1 + len(x) + 2 * units)
    last, first = unit[1 : 1 + len(x)], 1 + len(x)
    rules = [LinearConstraint(last + unit[0], lb=x), LinearConstraint(last - unit[0], ub=x)]
    upper, top = [1.0] * first, np.ones(len(x))
    for weight, bias in hidden:
        z, top = weight @ last, np.abs(weight) @ top + np.abs(bias)
        last, on = unit[first : first + len(bias)], top[:, None] * unit[first + units : first + units + len(bias)]
        rules += [LinearConstraint(last - z, lb=bias), LinearConstraint(last - on, ub=0)]
        rules += [LinearConstraint(last - z + on, ub=bias + top)]
        first, upper = first + len(bias), [*upper, *top]
    options = {"integrality": np.arange(len(unit)) >= first, "bounds": Bounds(0, upper + [1] * units)}
    leads = [((head[0][j] - head[0][label]) @ last, head[1][label] - head[1][j]) for j in range(len(head[1]))]
    found = [
        milp(unit[0], constraints=[*rules, LinearConstraint(row, lb=least)], **options, options={"mip_rel_gap": 1e-6})
        for rival, (row, least) in enumerate(leads)
        if rival != label
    ]
    return min((result.fun for result in found if result.success), default=math.inf)


def exact_l2_distance(network, image):
    """One hidden layer: a quadratic programme for each pattern of its ReLUs."""
    (weight, bias), (head, shift) = [
        (part.weight.double().numpy(), part.bias.double().numpy()) for part in network[1::2]
    ]
    x, label, best = image.flatten().double().numpy(), int(network(image).argmax()), math.inf
    for pattern in map(np.array, product((0, 1), repeat=len(bias))):
        lead, signs = (head[1 - label] - head[label]) * pattern, 2 * pattern - 1
        rows = np.vstack([signs[:, None] * weight, lead @ weight])
        least = np.append(-signs * bias, shift[label] - shift[1 - label] - lead @ bias)
        options = {"bounds": Bounds(0, 1), "constraints": LinearConstraint(rows, lb=least), "tol": 1e-12}
        found = minimize(lambda p: (((p - x) ** 2).sum(), 2 * (p - x)), x, method="SLSQP", jac=True, **options)
        best = min(best, found.fun**0.5) if (rows @ found.x >= least - 1e-8).all() else best
    return best


def bracket(certifier, network, image):
    found = certifier.certify(network, image, seed=0)
    point, claimed = found.counterexamples
    assert claimed == network(point).argmax() != found.prediction and 0 <= point.min() <= point.max() <= 1
    return found.radius.item(), certifier.guarantee.norm.measure(point.double() - image).item()


@cache
def solved(seed, *widths):
    network, image = perceptron(seed, *widths)
    return network, image, exact_linf_distance(network, image)


@pytest.fixture(autouse=True)
def _short_attacks(monkeypatch):
    """Long ones would take most of the time. Short ones leave more to the counterexamples that branching finds."""
    monkeypatch.setattr(branch_and_bound, "FULL_ATTACK", 30)


@pytest.fixture
def no_counterexamples(monkeypatch):
    """So that only sound bounds stand between the verifier and a radius that is too large."""
    for search in ("attack", "descend"):
        monkeypatch.setattr(Counterexamples, search, lambda *_: None)


def proved(certifier, network, image, *radii):
    return certifier.bind(network, Job(image, 1, radii=radii)).certify(image, 0).radius.item()


@pytest.mark.parametrize(
    ("seed", "widths"), [(8, (6, 14, 3)), (1, (5, 8, 8, 3)), (2, (8, 10, 6, 2)), (3, (4, 6, 6, 6, 2))]
)
def test_the_bracket_closes_on_the_exact_linf_distance(seed, widths):
    network, image, truth = solved(seed, *widths)
    lower, upper = bracket(BranchAndBound(math.inf), network, image)
    assert truth * 0.998 < lower < truth + 1e-6 and truth - 1e-6 < upper < truth * 1.002
    assert Crown(math.inf).certify(network, image).radius < 0.99 * truth


@pytest.mark.parametrize(("seed", "sdp_steps"), [(0, 8), (1, sdp_crown.STEPS)])
def test_the_bracket_closes_on_the_exact_l2_distance(seed, sdp_steps, monkeypatch):
    monkeypatch.setattr(sdp_crown, "STEPS", sdp_steps)
    network, image = perceptron(seed, 8, 5, 2)
    truth, (lower, upper) = exact_l2_distance(network, image), bracket(BranchAndBound(), network, image)
    assert truth * 0.995 < lower < truth + 1e-6 and truth - 1e-6 < upper < truth * 1.005


@pytest.mark.parametrize("first_domains", [0, 1000], ids=["tightening first", "branching first"])
@pytest.mark.parametrize("seed", range(4, 7))
def test_no_bound_proves_a_radius_just_past_the_exact_distance(seed, first_domains, no_counterexamples, monkeypatch):
    monkeypatch.setattr(verifier, "FIRST_DOMAINS", first_domains)
    network, image, truth = solved(seed, 5, 8, 6, 3)
    assert proved(BranchAndBound(math.inf, 400), network, image, 0.97 * truth, 1.0002 * truth) == 0.97 * truth


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = (
            nn.Conv2d(1, 2, 3, padding=1),
            nn.Conv2d(2, 2, 3, padding=1),
            nn.Linear(18, 3),
        )

    def forward(self, x):
        x = nn.functional.leaky_relu(self.stem((x - 0.5) / 0.2), 0.1)
        return self.head(nn.functional.max_pool2d((x + self.block(x)).relu(), 2, padding=1).flatten(1))


@pytest.mark.parametrize("norm", [2, math.inf])
def test_a_residual_network_with_pooling_is_bracketed_soundly(norm, request):
    torch.manual_seed(1)
    network, image = Residual(), torch.rand(1, 1, 4, 4)
    network.head.bias.data += torch.tensor([0.2, 0, 0]) - network(image)[0].detach()
    with patch.object(sdp_crown, "STEPS", 8):
        lower, upper = bracket(BranchAndBound(norm, 1500, tolerance=0.02), network, image)
    assert 1.05 * Crown(norm).certify(network, image).radius < lower < upper < 1.2 * lower
    request.getfixturevalue("no_counterexamples")
    assert proved(BranchAndBound(norm, 1000), network, image, upper) == 0


def test_in_l2_a_deep_orthogonal_network_gets_at_least_its_lipschitz_radius():
    network, image = perceptron(0, 200, 200, 200, 200, 2)
    for end in (2, 4, 6):
        nn.init.orthogonal_(network[end - 1].weight)
        network[end - 1].bias -= network[:end](image)[0]
    network[-1].bias.copy_(torch.tensor([0.5, 0]))
    radius = 0.5 / (network[-1].weight[0] - network[-1].weight[1]).norm().item()
    assert Crown().certify(network, image).radius < radius / 2
    assert proved(BranchAndBound(domains=1), network, image, 0.9 * radius) == 0.9 * radius


@pytest.mark.parametrize("norm", [2, math.inf])
def test_asked_radii_are_proved_or_broken(norm):
    images, labels = at_distances([0.4, -0.01, 0.2])
    true = torch.tensor([0.4, 0.01, 0.2]) / (1 if norm == 2 else 4)
    asked = tuple(0.75 * true.sort().values.double().numpy())
    found = BranchAndBound(norm).bind(linear(), Job(images, 3, radii=asked)).certify(images, 0)
    assert torch.equal(found.prediction, labels) and found.radius.tolist() == [asked[2], asked[0], asked[1]]
    points, classes = found.counterexamples
    assert classes.tolist() == [NOTHING, 1 - labels[1], 1 - labels[2]]
    assert (as_norm(norm).measure(points - images)[1:] <= torch.tensor(asked[1:])).all()


def test_results_repeat_the_budget_holds_and_a_listener_can_stop_the_search(monkeypatch):
    (network, image), shares, domains = perceptron(0, 30, 40, 40, 3), [], []
    search = branching.search
    monkeypatch.setattr(branching, "search", lambda *a: domains.append(a[1].width) or search(*a))
    with progress.listening(shares.append):
        first = bracket(BranchAndBound(math.inf, 1500), network, image)
    gains = [share for share in shares if share]
    assert 300 < sum(domains) <= 1500 and gains == sorted(gains) and gains[-1] == 1
    assert bracket(BranchAndBound(math.inf, 1500), network, image) == first

    def stop(share):
        if share > 0:
            raise KeyboardInterrupt

    with progress.listening(stop), pytest.raises(KeyboardInterrupt):
        BranchAndBound(math.inf, 10**9).certify(network, image)


@pytest.mark.parametrize(("module", "limit"), [(reduced, "MAX_WEIGHTS"), (branching, "MAX_OPEN_VALUES")])
def test_a_search_past_its_memory_gives_up(module, limit, no_counterexamples, monkeypatch):
    network, image, truth = solved(1, 5, 8, 8, 3)
    radius = 0.99 * truth
    assert proved(BranchAndBound(math.inf), network, image, radius) == radius
    monkeypatch.setattr(module, limit, 0)
    monkeypatch.setattr(verifier, "tighten", lambda *_: None)
    assert proved(BranchAndBound(math.inf), network, image, radius) == 0


def test_a_radius_that_no_budget_proves_is_not_tried_again(monkeypatch):
    (network, image), trials = perceptron(0, 6, 14, 3), []
    monkeypatch.setattr(verifier.Verifier, "proves", lambda _, radius, budget: trials.append(radius))
    lower, _ = bracket(BranchAndBound(math.inf), network, image)
    assert len(trials) == len(set(trials)) and trials[-1] == pytest.approx(1.001 * lower)


def test_a_network_with_tanh_gets_crowns_radius_and_a_counterexample():
    network, image = perceptron(0, 6, 14, 3)
    network[2] = nn.Tanh()
    lower, upper = bracket(BranchAndBound(), network, image)
    assert Crown().certify(network, image).radius == lower < upper


@pytest.mark.parametrize("settings", [{"domains": 0}, {"domains": 2.5}, {"tolerance": -1}, {"norm": 3}])
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        BranchAndBound(**settings)
