"""Each baseline against the same attack in foolbox or the toolbox, on an ordinary network, at equal steps."""

import foolbox
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from certgap.attacks import DDN, PGD, AutoAttack, CAAPlus, CarliniWagner, DeepFool
from certgap.certification import IntervalBounds
from tests.oracles import attack_records


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[100:]), labels[100:]).backward()
        optimizer.step()
    right = network(images[:100]).argmax(1) == labels[:100]
    return network.eval().requires_grad_(False), images[:100][right], labels[:100][right]


def ours(trained, attack):
    network, images, labels = trained
    return np.array(
        [a.upper_bound or np.inf for a in attack_records(network, IntervalBounds(), images, labels, attack)]
    )


def theirs(trained, attack, epsilon=None):
    network, images, labels = trained
    _, points, broken = attack(foolbox.PyTorchModel(network, (0, 1), "cpu"), images, labels, epsilons=epsilon)
    return np.where(broken, (points - images).flatten(1).norm(dim=1), np.inf)


@pytest.mark.parametrize(
    ("attack", "peer"),
    [
        (DDN(), foolbox.attacks.DDNAttack(steps=100)),
        (DeepFool(), foolbox.attacks.L2DeepFoolAttack(steps=100)),
        (CarliniWagner(searches=4), foolbox.attacks.L2CarliniWagnerAttack(4, 100, stepsize=0.1, initial_const=0.1)),
        (CAAPlus(), foolbox.attacks.L2FMNAttack(steps=300)),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_minimum_norm_attacks_are_as_close(trained, attack, peer):
    reference = np.median(theirs(trained, peer))
    assert np.isfinite(reference) and np.median(ours(trained, attack)) <= 1.05 * reference


def test_pgd_succeeds_as_often_at_equal_epsilon(trained):
    peer = foolbox.attacks.L2PGD(abs_stepsize=20 / 255, steps=100, random_start=False)
    reference = np.isfinite(theirs(trained, peer, 0.45)).mean()
    assert 0.2 < reference < 0.9
    assert (ours(trained, PGD(radius=0.45)) <= 0.4501).mean() >= reference


def test_autoattack_succeeds_as_often_at_equal_epsilon(trained):
    from art.attacks.evasion import AutoProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    network, images, labels = trained
    model = PyTorchClassifier(network, nn.CrossEntropyLoss(), (1, 8, 8), 10, clip_values=(0, 1), device_type="cpu")
    broken = np.zeros(len(images), bool)
    np.random.seed(0)
    for loss in ("cross_entropy", "difference_logits_ratio"):
        peer = AutoProjectedGradientDescent(model, 2, 0.45, 0.9, 20, False, 1, 100, loss, verbose=False)
        broken |= model.predict(peer.generate(images.numpy(), labels.numpy())).argmax(1) != labels.numpy()
    assert 0.2 < broken.mean() < 0.9
    assert (ours(trained, AutoAttack(steps=20, epsilon=0.45, searches=0)) <= 0.4501).mean() >= broken.mean()
