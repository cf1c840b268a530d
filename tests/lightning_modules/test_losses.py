import math

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy, norm
from torch import nn

from certgap.lightning_modules import ConsistencyModule, GaussianNoiseModule, IBPModule, MACERModule, SmoothAdvModule
from tests.oracles import at_distances, linear, normal

METHODS = [GaussianNoiseModule, MACERModule, ConsistencyModule, SmoothAdvModule]
#: Two copies of two images, whose pixels are their logits.
LOGITS = np.array([[[0.3, 0.1, 0.0], [0.0, 0.9, 0.2]], [[0.2, 0.25, -0.1], [0.1, 0.6, 0.4]]])
LABELS = [0, 2]


def loss_of(kind, progress=1.0, **settings):
    module = kind(nn.Flatten(), 0.5, **settings)
    module.noise = lambda images, copies: torch.tensor(LOGITS[:copies], dtype=torch.float32)
    return module.losses(torch.zeros(2, 3), torch.tensor(LABELS), progress)["loss"].item()


def cross_entropy(probabilities):
    return -np.log(probabilities[..., [0, 1], LABELS]).mean()


def test_gaussian():
    assert loss_of(GaussianNoiseModule) == pytest.approx(cross_entropy(softmax(LOGITS[0], -1)))


def test_macer():
    classification = cross_entropy(softmax(LOGITS, -1).mean(0))
    sharp = softmax(16 * LOGITS, -1).mean(0)[0]  # the second image is wrong, and so has no hinge
    hinge = 8 - (norm.ppf(sharp[0]) - norm.ppf(sharp[1]))
    assert loss_of(MACERModule, copies=2, weight=6) == pytest.approx(classification + 6 * 0.25 * hinge / 2, rel=1e-5)
    assert loss_of(MACERModule, 0.3, copies=2) == pytest.approx(classification)


def test_macer_pays_nothing_for_a_unanimous_vote():
    assert MACERModule(linear(scale=100), 0.01).losses(*at_distances([0.5]))["robustness"] == 0


def test_consistency():
    each = softmax(LOGITS, -1)
    divergence = np.mean([entropy(each.mean(0), copy, axis=1) for copy in each])
    expected = cross_entropy(each) + 5 * divergence + 0.5 * entropy(each.mean(0), axis=1).mean()
    assert loss_of(ConsistencyModule) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("progress", "epsilon"), [(1.0, 0.3), (0.25, 0.15)])
def test_smoothadv_on_a_linear_network_moves_epsilon_toward_the_boundary(progress, epsilon):
    module, noise = SmoothAdvModule(linear(), 0.5, epsilon=0.3, warmup=0.5), torch.randn(4, 1, 1, 4, 4) / 2
    module.noise = lambda images, copies: noise
    margins = 0.8 - epsilon + (noise * normal()).flatten(1).sum(1)
    assert module.losses(*at_distances([0.8]), progress)["loss"].item() == pytest.approx(
        torch.log1p((-margins).exp()).mean().item(), rel=1e-5
    )
    assert module.network.training


@pytest.mark.parametrize(("norm_", "reach"), [(2, 1.0), (math.inf, 4.0)])
def test_ibp(norm_, reach):
    module = IBPModule(linear(), 0.1, norm_, kappa=0.4, ramp_start=0.2, ramp_end=0.6)
    for progress, epsilon, kappa in [(0.1, 0, 1), (0.4, 0.05, 0.7), (0.9, 0.1, 0.4)]:
        expected = kappa * math.log1p(math.exp(-0.8)) + (1 - kappa) * math.log1p(math.exp(-0.8 + reach * epsilon))
        assert module.losses(*at_distances([0.8]), progress)["loss"].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [*METHODS, IBPModule])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("wrong", [False, True])
def test_losses_and_gradients_stay_finite_on_unanimous_batches(kind, count, wrong):
    module = kind(linear(scale=1e4), 0.05)
    images, labels = at_distances([1.5] * count)
    loss = module.losses(images, labels - int(wrong))["loss"]
    loss.backward()
    assert loss.isfinite() and all(parameter.grad.isfinite().all() for parameter in module.parameters())
