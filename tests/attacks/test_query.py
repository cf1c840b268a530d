"""The attacks that only query, against the linear oracle."""

import math

import pytest
import torch
from torch import nn

from certgap.attacks import CAA, DDN, CAAPlus, QueryAttack, Transfer
from certgap.attacks.query_search import _bisect
from certgap.attacks.service import Answer
from certgap.certification import IntervalBounds, Smoothing
from certgap.errors import InputError
from certgap.evaluation.run import Settings, evaluate
from tests.devices.stand_in import DEVICE, stand_in
from tests.oracles import at_distances, attack_records, dataset, linear, outcome

DISTANCES = [0.5, -0.6, 0.7, -0.8]
NOISY = Smoothing(500, sigma=0.25)


def excess(found, scale=1.0):
    """Over the true distance, as a share of it."""
    return torch.tensor(
        [(a.upper_bound or math.inf) / abs(scale * d) - 1 for a, d in zip(found, DISTANCES, strict=True)]
    )


@pytest.mark.parametrize("certifier", [NOISY, IntervalBounds()], ids=["noisy", "exact"])
@pytest.mark.parametrize("access", ["label", "radius", "votes"])
def test_each_level_converges_to_the_true_distance(access, certifier):
    found = attack_records(linear(), certifier, *at_distances(DISTANCES), QueryAttack(access=access, queries=1000))
    assert excess(found).min() > 0 and excess(found).max() < (0.1 if certifier is NOISY else 0.05)
    for attempt in found:
        counts, distances = zip(*attempt.curve, strict=True)
        assert counts == (125, 250, 500, 1000) and attempt.queries == 1000
        assert distances[-1] <= attempt.distance and distances[-1] < (distances[0] or math.inf)


@pytest.mark.parametrize("access", ["label", "votes"])
def test_under_cohens_bound_it_goes_on_until_a_class_has_the_majority(access):
    class Third(nn.Module):
        """A third class takes a sixth of the votes everywhere, by a value that the other two ignore."""

        def __init__(self):
            super().__init__()
            self.two = linear((1, 1, 4))

        def forward(self, x):
            return torch.cat([self.two(x[:, :, :1]), 1e4 * (x[:, 0, 1, :1] - x[:, 0, 1, 1:2] - 0.35)], 1)

    images = torch.cat([at_distances([0.3] * 8, (1, 1, 4))[0], torch.full((8, 1, 1, 4), 0.5)], 2)
    certifier, attack = Smoothing(500, sigma=0.25, bound="cohen"), QueryAttack(access=access, queries=190)
    found = attack_records(Third(), certifier, images, torch.ones(8, dtype=torch.long), attack)
    assert sum(attempt.status == "confirmed" for attempt in found) >= 7


def test_a_released_radius_shortens_the_line_search():
    def found(access):
        service = type("Terms", (), {"access": access})

        def ask(distances):
            return Answer(access, (distances > 1).long(), 0.8 * (distances - 1).abs())

        return float(_bisect(service, ask, torch.zeros(1, dtype=torch.long), torch.tensor([3.0]), 6, 10.0)[0])

    assert 1 < found("radius") < 1.01 < found("label")


@pytest.mark.parametrize("shape", [(16,), (12, 5), (3, 14, 11)])
@pytest.mark.parametrize("queries", [10, 150])
def test_any_shape_and_budget_is_spent_exactly(shape, queries):
    image = at_distances([0.3], (1, 1, math.prod(shape)))[0].view(1, *shape)
    (found,) = attack_records(linear(shape), IntervalBounds(), image, torch.tensor([1]), QueryAttack(queries=queries))
    assert found.queries == queries and (found.status == "confirmed" or queries == 10)


@pytest.mark.parametrize("certifier", [NOISY, IntervalBounds()], ids=["noisy", "exact"])
def test_a_constant_network_gives_no_example(certifier):
    network = linear(scale=0.0)
    network[1].bias.data[1] = 1
    for attack in (QueryAttack(access="votes", queries=200), Transfer(CAAPlus(effort=0.1), network)):
        assert attack_records(network, certifier, *at_distances([0.5]), attack)[0].status == "failed"


def tilted():
    """Its normal is at an angle with the cosine 7/8 to that of `linear`."""
    network = linear()
    network[1].weight.data[1, 0] *= -1
    network[1].bias.data[1] = -network[1].weight[1].sum() / 2
    return network


@pytest.mark.parametrize(
    ("certifier", "inner", "slack"),
    [(IntervalBounds(), CAAPlus(), 0.01), (NOISY, DDN(steps=20), 0.12), (NOISY, CAAPlus(effort=0.2, sigma=0.4), 0.12)],
)
def test_a_transfer_follows_the_surrogates_normal_to_the_true_boundary(certifier, inner, slack):
    found = attack_records(linear(), certifier, *at_distances(DISTANCES), Transfer(inner, tilted()))
    assert excess(found, 8 / 7).min() > -0.01 and excess(found, 8 / 7).max() < slack
    assert all(a.queries == 50 and a.draws == (5000 if certifier is NOISY else 50) for a in found)


def test_a_transfer_works_in_the_certifiers_norm():
    attack = Transfer(CAAPlus(effort=0.2), linear())
    found = attack_records(linear(), IntervalBounds(math.inf), *at_distances(DISTANCES), attack)
    assert excess(found, 1 / 4).abs().max() < 0.02


class Detached(nn.Sequential):
    def forward(self, x):
        return super().forward(x.detach())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Transfer(QueryAttack(), linear()), "full access"),
        (lambda: Transfer(CAA(), "weights.pt"), "must be a torch.nn.Module"),
        (lambda: Transfer(CAA(), linear(), queries=0), "queries"),
        (lambda: Transfer(CAA(), linear((1, 5, 5))), "surrogate of attack 'it' cannot be used"),
        (lambda: Transfer(CAA(), nn.Sequential(nn.Flatten(), nn.Linear(16, 3))), "has 3 classes"),
        (lambda: Transfer(CAA(), Detached(*linear())), "passes no gradient"),
    ],
)
def test_an_unfit_surrogate_is_refused_before_any_work(make, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        evaluate(linear(), dataset(), IntervalBounds(), Settings(images=2, attacks={"it": make()}))
    assert not list(tmp_path.iterdir())


def test_runs_repeat_need_no_gradient_and_know_their_surrogate():
    def run(folder, surrogate):
        attacks = {"query": QueryAttack(queries=60), "transfer": Transfer(CAAPlus(effort=0.1), surrogate, queries=9)}
        settings = Settings(images=2, attacks=attacks, judge_samples=500, output_dir=folder)
        return outcome(evaluate(Detached(*linear()), dataset(), NOISY, settings).path)

    surrogate = tilted().train()
    assert run("first", surrogate) == run("second", tilted()) == run("first", surrogate)
    assert surrogate.training and all(weight.grad is None for weight in surrogate.parameters())
    with pytest.raises(InputError, match="attack 'transfer', or a value or network that it uses"):
        run("first", linear())


def test_they_run_on_a_device_without_float64():
    shape = (1, 12, 12)
    with stand_in(float64=False):
        network, images, labels = (part.to(DEVICE) for part in (linear(shape), *at_distances([0.4], shape)))
        for certifier, attack in (
            (NOISY, QueryAttack(access="votes", queries=56)),
            (NOISY, Transfer(DDN(steps=15), linear(shape), queries=12)),
            (IntervalBounds(), QueryAttack(queries=40)),
        ):
            assert attack_records(network, certifier, images, labels, attack, 1000)[0].status == "confirmed"
