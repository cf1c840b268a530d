"""Attacks in norms other than L2, and on given radii."""

import math

import pytest
import torch
from torch import nn

from certgap.attacks import CAA, DDN, PGD, AutoAttack, CAAPlus, CarliniWagner, DeepFool
from certgap.attacks.caa import ball_exit
from certgap.certification import IntervalBounds, Job, Smoothing
from certgap.errors import InputError
from certgap.evaluation.judge import judge
from certgap.geometry import L2, LInf
from tests.norms import L1
from tests.oracles import at_distances, attack_records, linear

ANY_NORM = [CAAPlus, CAA, PGD, DeepFool, AutoAttack]


@pytest.mark.parametrize(("norm", "stretch"), [(LInf(), 1 / 4), (L1(), 4)], ids=["L∞", "L1"])
@pytest.mark.parametrize("kind", ANY_NORM)
def test_an_attack_lands_just_past_a_linear_boundary(kind, norm, stretch):
    kind().check_norm(norm)
    distances = [0.4, -0.6, 0.9] if stretch < 1 else [0.08, -0.1]
    found = attack_records(linear(), IntervalBounds(norm), *at_distances(distances), kind())
    for attempt, distance in zip(found, distances, strict=True):
        true = stretch * abs(distance)  # the margin over the dual norm of the weights, which are all ±1/4
        assert attempt.status == "confirmed" and true < attempt.distance < (1.01 if kind is CAAPlus else 1.55) * true


@pytest.mark.parametrize("kind", [CarliniWagner, DDN])
def test_an_l2_attack_refuses_other_norms_by_name(kind):
    with pytest.raises(InputError, match=f"{kind.__name__} is an L2 attack.*L∞"):
        kind().check_norm(LInf())


def test_caa_plus_finds_a_relu_that_is_off_at_the_image():
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    # The margin is −0.4 + (x₀ − 0.5) + 10 relu(x₁ − 0.6): 0 at the distance 1.4 / 11, and without the ReLU at 0.4.
    network[1].weight[:], network[1].bias[:] = torch.eye(2, 16), torch.tensor([0, -0.6])
    network[3].weight[:], network[3].bias[:] = torch.tensor([[0, 0], [1, 10]]), torch.tensor([0.9, 0])
    images, labels = torch.full((3, 1, 4, 4), 0.5), torch.zeros(3, dtype=torch.long)
    for attempt in attack_records(network, IntervalBounds(math.inf), images, labels, CAAPlus()):
        assert attempt.distance == pytest.approx(1.4 / 11, rel=0.01)


@pytest.mark.parametrize("norm", [LInf(), L1()], ids=["L∞", "L1"])
def test_at_distance_solves_for_the_clipped_norm(norm):
    images = (2 * torch.rand(20, 1, 28, 28) - 1).clamp(0, 1)
    distances = torch.linspace(0.001, 0.2, 20) * norm.diameter(784)
    points = norm.at_distance(images, torch.randn_like(images), distances)
    assert points.min() >= 0 and points.max() <= 1
    torch.testing.assert_close(norm.measure(points - images), distances, rtol=1e-4, atol=0)


def test_ball_exit_crosses_overlapping_cubes():
    centres = torch.tensor([[[0.0, 0.0], [1.5, 1.5], [5.0, 5.0]]])
    assert ball_exit(torch.zeros(1, 2), torch.ones(1, 2), centres, torch.ones(1, 3), LInf()).item() == 2.5


def asked(attack, norm, radii, certified, distances=(0.4,) * 4):
    """The judge's verdicts and the draws, when the attack is told of these radii and this certificate."""
    images, labels = at_distances(distances)
    model = IntervalBounds(norm).bind(linear(), Job(images, len(images)))
    victim = model.victim(len(images), 1, seed=0)
    victim.norm, victim.radii = norm, radii
    points, classes = attack.propose(victim, images, labels, torch.full((len(images),), certified))
    return judge(model, images, labels, points, classes, 1, 0, norm), int(victim.draws.sum())


@pytest.mark.parametrize(("norm", "radius"), [(L2(), 0.6), (LInf(), 0.15)], ids=["L2", "L∞"])
@pytest.mark.parametrize("kind", [CAAPlus, AutoAttack])
def test_an_attack_stops_within_the_smallest_open_radius(kind, norm, radius):
    found, draws = asked(kind(), norm, (0.01, radius, 2 * radius), certified=0.01)
    assert all(attempt.status == "confirmed" and attempt.distance <= radius for attempt in found)
    assert draws < asked(kind(), norm, (), certified=0.01)[1] / 2


@pytest.mark.parametrize("kind", ANY_NORM)
def test_a_larger_radius_is_decided_where_a_smaller_one_cannot_be(kind):
    found, _ = asked(kind(), LInf(), (0.02, 0.13, 0.5), certified=0.0)
    assert all(attempt.status == "confirmed" and attempt.distance <= 0.13 for attempt in found)


@pytest.mark.parametrize("kind", ANY_NORM)
def test_an_image_that_is_certified_at_every_radius_is_left_alone(kind):
    found, draws = asked(kind(), LInf(), (0.01, 0.05), certified=0.05)
    assert draws == 0 and all(attempt.status == "failed" for attempt in found)


def test_caa_plus_spends_most_on_a_near_miss_and_least_on_a_hopeless_image():
    near, miss, hopeless = (asked(CAAPlus(effort=0.3), LInf(), (r,), 0.0, [0.4])[1] for r in (0.099, 0.08, 0.02))
    assert near > 2 * miss > 4 * hopeless


def test_under_smoothing_an_early_stop_is_confirmed():
    arguments = linear(), Smoothing(1000, sigma=0.5), *at_distances([0.4, -0.5]), CAAPlus()
    for early, late in zip(attack_records(*arguments, radii=(1.0,)), attack_records(*arguments), strict=True):
        assert early.status == "confirmed" and early.distance <= 1 and early.draws < late.draws / 4


def test_pgd_does_not_step_past_a_small_radius():
    images, labels = at_distances([0.02])  # 0.005 away in L∞, where a default step is 0.04 long
    certifier = IntervalBounds(LInf())
    for attack, radii in ((PGD(), (0.006,)), (PGD(radius=0.006), ())):
        (found,) = attack_records(linear(), certifier, images, labels, attack, radii=radii)
        assert found.status == "confirmed" and found.distance <= 0.006
