"""The losses of deterministic training against their formulas, written out in NumPy on a network of two layers."""

import math

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax
from torch import nn

from certgap.errors import InputError
from certgap.lightning_modules import IBPModule, LipschitzModule, MTLIBPModule, SABRModule
from certgap.networks import Network, Normalize, cnn7
from tests.oracles import at_distances, linear

RANDOM = np.random.default_rng(3)
W, B, V, C = (RANDOM.normal(size=size) for size in ((12, 4), 12, (3, 12), 3))
B = B + 0.7
X, Y = RANDOM.random((5, 4)).round(1), np.array([0, 1, 2, 1, 0])
EPSILON = 0.15
ROWS = V[Y, None] - V


def network():
    layers = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 3)).double()
    for parameter, values in zip(layers.parameters(), (W, B, V, C), strict=True):
        parameter.data = torch.tensor(values)
    return layers


def losses(module, progress=1.0):
    module.random_start = lambda images, radius: images
    return {name: term.item() for name, term in module.losses(torch.tensor(X), torch.tensor(Y), progress).items()}


def logits(x):
    return np.maximum(x @ W.T + B, 0) @ V.T + C


def cross_entropy(z):
    return np.mean(logsumexp(z, 1) - z[np.arange(5), Y])


def hidden_bounds(x, radius):
    low, high = np.clip(x - radius, 0, 1), np.clip(x + radius, 0, 1)
    ends = np.stack([low[:, None] * W, high[:, None] * W])
    return ends.min(0).sum(2) + B, ends.max(0).sum(2) + B


def ibp_margins(x, radius):
    ends = [ROWS * np.maximum(end, 0)[:, None] for end in hidden_bounds(x, radius)]
    return np.minimum(*ends).sum(2) + C[Y, None] - C


def crown_margins(radius):
    low, high = (end[:, None] for end in hidden_bounds(X, radius))
    unstable = (low < 0) & (high > 0)
    chord = np.where(unstable, high / (high - low), low >= 0)
    slopes = ROWS * np.where(ROWS > 0, np.where(unstable, high > -low, low >= 0), chord)
    offsets = np.minimum(ROWS, 0) * unstable * -low * chord
    ends = [(slopes @ W) * np.clip(X + side * radius, 0, 1)[:, None] for side in (-1, 1)]
    return np.minimum(*ends).sum(2) + slopes @ B + offsets.sum(2) + C[Y, None] - C


def attacked(radius, steps=1, size=2.0):
    x = X
    for _ in range(steps):
        gradient = ((softmax(logits(x), 1) - np.eye(3)[Y]) @ V * (x @ W.T + B > 0)) @ W
        x = np.clip(np.clip(x + size * radius * np.sign(gradient), X - radius, X + radius), 0, 1)
    return x


@pytest.mark.parametrize(("progress", "share", "beta"), [(0.25, 0.5, 0.6), (0.9, 1, 0.2)])
def test_crown_ibp(progress, share, beta):
    module = IBPModule(network(), EPSILON, math.inf, 0, 0, 0.5, kappa_start=0, beta_start=1, beta=0.2, l1=0.01)
    margins = (1 - beta) * ibp_margins(X, share * EPSILON) + beta * crown_margins(share * EPSILON)
    assert losses(module, progress)["loss"] == pytest.approx(
        cross_entropy(-margins) + (abs(W).sum() + abs(V).sum()) / 100
    )


@pytest.mark.parametrize("norm", [2, math.inf])
def test_crown_ibps_gradient_is_that_of_its_loss(norm):
    body = (
        nn.Conv2d(1, 2, 3),
        nn.BatchNorm2d(2),
        nn.ReLU(),
        nn.Conv2d(2, 2, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    module = IBPModule(nn.Sequential(*body).double(), 0.05, norm, 0, beta=0.7)
    batch, weight = (torch.rand(4, 1, 5, 5).double(), torch.arange(4) % 3), body[0].weight
    (gradient,), step = torch.autograd.grad(module.losses(*batch)["loss"], weight), 1e-7 * torch.randn_like(weight)
    ends = []
    for move in (step, -2 * step):
        weight.data += move
        ends.append(module.losses(*batch)["loss"].item())
    assert (ends[0] - ends[1]) / 2 == pytest.approx((gradient * step).sum().item(), rel=1e-5, abs=0)


@pytest.mark.parametrize(("steps", "size", "reach"), [(1, 2.0, 1.0), (3, 0.25, 2.1)])
def test_mtl_ibp(steps, size, reach):
    module = MTLIBPModule(network(), EPSILON, 0.3, attack_overshoot=reach, steps=steps, step_size=size)
    adversarial = cross_entropy(logits(attacked(reach * EPSILON, steps, size)))
    assert losses(module)["loss"] == pytest.approx(0.7 * adversarial + 0.3 * cross_entropy(-ibp_margins(X, EPSILON)))


@pytest.mark.parametrize("ratio", [0, 0.4, 1])
def test_sabr(ratio):
    centres = np.clip(attacked(EPSILON), X - (1 - ratio) * EPSILON, X + (1 - ratio) * EPSILON)
    expected = cross_entropy(-ibp_margins(centres, ratio * EPSILON))
    assert losses(SABRModule(network(), EPSILON, ratio))["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("kind", [MTLIBPModule, SABRModule])
@pytest.mark.parametrize(("norm", "reach"), [(2, 1.0), (math.inf, 4.0)])
def test_on_a_linear_network_a_random_start_still_finds_the_worst_case(kind, norm, reach):
    module, (images, labels) = kind(linear(), 0.1, norm=norm, steps=6), at_distances([0.8, 0.05, -0.6, -0.15])
    expected = np.log1p(np.exp(0.1 * reach - np.array([0.8, 0.05, 0.6, 0.15]))).mean()
    assert module.losses(images, labels)["loss"].item() == pytest.approx(expected, rel=1e-4)
    with torch.inference_mode():
        metrics = module.validation_metrics(images.clone(), labels.clone())
    assert metrics["val/attacked"] == metrics["val/verified"] == (0.75 if norm == 2 else 0.5)


def test_the_penalties_of_the_warm_up():
    def shortfall(a, b):
        return max(0, 0.5 - a / b) / 0.5

    low, high = hidden_bounds(X, EPSILON / 4)
    centre, sides = (low + high) / 2, (low > 0, high < 0)
    terms = [shortfall(np.mean(np.clip(X + EPSILON / 4, 0, 1) - np.clip(X - EPSILON / 4, 0, 1)), np.mean(high - low))]
    for values in (abs(centre), (centre - centre.mean()) ** 2):
        terms.append(shortfall(*sorted(values[side].sum() for side in sides)))
    assert min(terms) > 0
    module = IBPModule(network(), EPSILON, math.inf, 0, 0, 0.4, kappa_start=0, shi_penalty=0.5)
    expected = cross_entropy(-ibp_margins(X, EPSILON / 4)) + 0.5 * 0.75 * sum(terms)
    assert losses(module, 0.1)["loss"] == pytest.approx(expected)
    assert losses(module, 0)["loss"] == pytest.approx(cross_entropy(logits(X)))


def test_shis_initialisation_spares_the_last_layer_and_loaded_weights():
    fresh = cnn7(3, 1, (6, 9), 8)
    head = fresh[-1].weight.clone()
    assert IBPModule(fresh, shi_init=True)(torch.rand(2, 1, 6, 9)).shape == (2, 3)
    assert fresh[9].weight.std().item() == pytest.approx(math.sqrt(2 * math.pi) / (16 * 9), rel=0.05)
    assert torch.equal(fresh[-1].weight, head)
    torch.save(fresh := cnn7(10, 1, 5, 2).state_dict(), "weights.pt")
    loaded = Network("cnn7", channels=1, size=5, width=2, weights="weights.pt")
    MTLIBPModule(nn.Sequential(loaded, nn.Linear(10, 2)), shi_init=True)
    torch.testing.assert_close(loaded.body.state_dict(), fresh)


@pytest.mark.parametrize(("progress", "share"), [(0.25, 0.5), (1, 1)])
def test_lipschitz(progress, share):
    scaled = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), Normalize([0], [0.5]), nn.Flatten(), network()).double()
    module = LipschitzModule(scaled, 0.2, temperature=0.3, overshoot=1.5, ramp_end=0.5)
    z, rivals = logits(2 * X), np.eye(3)[Y] == 0
    constants = 2 * np.linalg.norm(W, 2) * np.linalg.norm(ROWS, axis=2) + ~rivals
    distances = (z[np.arange(5), Y, None] - z) / constants
    assert losses(module, progress)["loss"] == pytest.approx(cross_entropy(rivals * (0.3 * share - distances) / 0.09))


def test_the_lipschitz_loss_gains_nothing_from_larger_weights():
    module = LipschitzModule(layers := network(), 0.2)
    module.losses(torch.tensor(X), torch.tensor(Y))["loss"].backward()
    assert layers[0].weight.grad.norm() > 0.1
    assert sum((p * p.grad).sum() for p in layers[2].parameters()).item() == pytest.approx(0, abs=1e-9)


def test_a_branch_that_starts_at_zero_has_a_gradient_under_the_lipschitz_loss():
    class Gated(nn.Linear):
        def forward(self, x):
            return x + self.gate * super().forward(x).relu()

    (block := Gated(4, 4)).gate = nn.Parameter(torch.zeros(()))
    module = LipschitzModule(nn.Sequential(block.double(), network()))
    module.losses(torch.tensor(X), torch.tensor(Y))["loss"].backward()
    assert block.gate.grad.isfinite() and block.gate.grad != 0


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (MTLIBPModule, {"alpha": 2}),
        (MTLIBPModule, {"steps": 0}),
        (SABRModule, {"ratio": -0.1}),
        (IBPModule, {"beta": 1.5}),
        (IBPModule, {"l1": -1}),
        (LipschitzModule, {"temperature": 0}),
        (LipschitzModule, {"ramp_start": 0.5}),
    ],
)
def test_a_bad_setting_is_named(kind, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        kind(linear(), **settings)
