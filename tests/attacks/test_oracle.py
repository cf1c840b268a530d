"""Attacks on models whose nearest adversarial example is known, or that have none."""

import math

import pytest
import torch
from torch import nn

from certgap import progress
from certgap.attacks import CAA, DDN, PGD, AutoAttack, CAAPlus, CarliniWagner, DeepFool
from certgap.attacks.caa import ball_exit
from certgap.certification import Crown, IntervalBounds, Job, Smoothing
from certgap.geometry import L2, at_distance, norms, unit
from tests.oracles import at_distances, attack_records, linear, within_alpha

ATTACKS = [CAAPlus, CAA, DDN, PGD, CarliniWagner, DeepFool, AutoAttack]
SMOOTHING = Smoothing(1000, sigma=0.5)
DISTANCES = [0.4, -0.6, 0.9]


@pytest.mark.parametrize("certifier", [SMOOTHING, IntervalBounds(), Crown()], ids=lambda c: type(c).__name__)
@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_lands_just_past_a_linear_boundary(attack, certifier):
    found = attack_records(linear(), certifier, *at_distances(DISTANCES), attack())
    confirmed = [(a.distance, abs(d)) for a, d in zip(found, DISTANCES, strict=True) if a.status == "confirmed"]
    assert len(confirmed) >= 2 and all(a.draws > 0 for a in found)
    assert all(true < distance < true + 0.15 for distance, true in confirmed)


@pytest.mark.parametrize("bound", ["two_class", "cohen"])
@pytest.mark.parametrize("sigma", [0.12, 1.0])
def test_caa_plus_is_within_5_percent_of_what_the_judge_can_confirm(sigma, bound):
    distances, shape = sigma * torch.linspace(1, 2.5, 20), (1, 12, 12)
    certifier = Smoothing(500, bound=bound, sigma=sigma)
    found = attack_records(linear(shape), certifier, *at_distances(distances, shape), CAAPlus())
    assert sum(a.status == "confirmed" for a in found) >= 19
    assert all(a.distance <= 1.05 * (d + 0.035 * sigma) for a, d in zip(found, distances, strict=True))


def test_the_final_search_takes_more_draws_where_noise_blurs_the_distance_more():
    near, far = (
        attack_records(linear(), Smoothing(1000, sigma=sigma), *at_distances([0.5]), PGD(draws=8, refine=True))[0]
        for sigma in (0.5, 0.1)
    )
    assert near.draws > 2 * far.draws


def test_confirmed_examples_fall_short_at_a_rate_within_alpha():
    certifier = Smoothing(200, alpha=0.1, sigma=0.5)
    found = attack_records(linear(), certifier, *at_distances([0.4] * 300), CAA(draws=20, steps=30), judge_samples=100)
    assert sum(a.status == "confirmed" for a in found) > 100
    assert within_alpha(sum(a.status == "confirmed" and a.distance < 0.4 for a in found), 300, 0.1)


def test_a_misjudged_sigma_reaches_the_attack_and_not_the_judge():
    true, doubled = (
        attack_records(linear(), SMOOTHING, *at_distances([0.5] * 8), CAAPlus(sigma=sigma)) for sigma in (None, 1.0)
    )
    assert min(a.distance for a in doubled) > max(a.distance for a in true)
    assert all(a.radius < a.distance - 0.5 for a in doubled)


def small(classes=4, scale=1.0):
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, classes))
    for parameter in network[-1].parameters():
        parameter.data *= scale
    return network


def constant():
    network = small(scale=0)
    network[-1].bias.data[2] = 1
    return network


CASES = {
    "constant": constant,
    "tiny logits": lambda: small(scale=1e-6),
    "huge logits": lambda: small(scale=1e6),
    "two classes": lambda: small(2),
    "three classes": lambda: small(3),
    "1000 classes": lambda: small(1000),
}


@pytest.mark.parametrize("certifier", [Smoothing(300, sigma=0.05), IntervalBounds()], ids=["smoothing", "intervals"])
@pytest.mark.parametrize("case", CASES)
def test_attacks_end_with_finite_values(case, certifier):
    network, images = CASES[case](), torch.rand(3, 1, 4, 4) * torch.tensor([0, 1, 1]).view(3, 1, 1, 1)
    labels = network(images).argmax(1)
    for kind in ATTACKS:
        attack = CAAPlus(effort=0.2) if kind is CAAPlus else kind(steps=5, draws=16)
        for rows in (slice(0, 3), slice(0, 1)):
            found = attack_records(network, certifier, images[rows], labels[rows], attack, judge_samples=200)
            assert found and all(a.status == "failed" or math.isfinite(a.distance) for a in found), kind
            assert case != "constant" or all(a.status == "failed" for a in found), kind
    assert attack_records(network, certifier, images, (labels == 0).long(), CAAPlus()) == []


@pytest.mark.parametrize("certifier", [SMOOTHING, IntervalBounds()], ids=["smoothing", "intervals"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_caa_plus_does_not_depend_on_the_scale_of_the_logits(scale, certifier):
    (found,) = attack_records(linear(scale=scale), certifier, *at_distances([0.6]), CAAPlus())
    assert found.status == "confirmed" and 0.6 < found.distance < 0.66


def test_ball_exit_crosses_overlapping_balls_and_stops_at_a_gap():
    centres = torch.tensor([[[0.0, 0.0], [1.5, 0.6], [5.0, 0.0], [-3.0, 0.0]]])
    step = ball_exit(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]), centres, torch.ones(1, 4), L2())
    assert step.item() == pytest.approx(1.5 + 0.8)


def test_at_distance_solves_for_the_clipped_norm():
    images, distances = (2 * torch.rand(50, 1, 28, 28) - 1).clamp(0, 1), torch.linspace(0.01, 6, 50)
    points = at_distance(images, unit(torch.randn_like(images) ** 3), distances)
    assert points.min() >= 0 and points.max() <= 1
    torch.testing.assert_close(norms(points - images), distances, rtol=1e-3, atol=0)


@pytest.mark.parametrize("certifier", [SMOOTHING, IntervalBounds()], ids=["smoothing", "intervals"])
def test_caa_plus_reports_its_progress_in_small_rising_steps(certifier):
    (images, labels), shares = at_distances(DISTANCES), []
    victim = certifier.bind(linear(), Job(images, 3)).victim(3, 10_000, seed=0)
    with progress.listening(shares.append):
        CAAPlus().propose(victim, images, labels, torch.full((3,), 0.1))
    steps = torch.tensor([0, *shares, 1]).diff()
    assert steps.min() > -1e-6 and steps.max() < 0.1
