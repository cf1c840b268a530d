"""A restricted attack gets its level and its budget, and nothing more."""

import pytest
import torch
from scipy.stats import norm
from torch import Tensor, nn

from certgap.attacks import Attack, Proposals, QueryAttack
from certgap.certification import NOTHING, IntervalBounds, Smoothing
from certgap.errors import InputError
from certgap.evaluation.run import Settings, evaluate
from tests.attacks.test_access import CERTIFIERS, SIGMA, reachable
from tests.oracles import at_distances, attack_records, dataset, linear

ROW = torch.zeros(1, dtype=torch.long)


class Scripted(Attack):
    def __init__(self, script, access="label", queries=3):
        self._script, self.access, self.queries = script, access, queries

    def propose(self, victim, images, labels, radii):
        return self._script(victim, images, radii) or Proposals(images, torch.full_like(labels, NOTHING))


def run(script, certifier=None, distances=(0.5,), **terms):
    return attack_records(linear(), certifier or IntervalBounds(), *at_distances(distances), Scripted(script, **terms))


@CERTIFIERS
@pytest.mark.parametrize(
    ("access", "reach", "cause"),
    [
        ("label", lambda service, x: service.query(x, ROW).radius, "answer's radius"),
        ("label", lambda service, x: service.query(x, ROW).votes, "answer's votes"),
        ("radius", lambda service, x: service.query(x, ROW).votes, "answer's votes"),
        ("votes", lambda service, x: service.observe(x, ROW, 8), "a look at the model"),
        ("votes", lambda service, x: service.poll(x, ROW, 8), "a look at the model"),
        ("radius", lambda service, x: service.sigma, "asks for σ"),
        ("label", lambda service, x: [service.query(x, ROW) for _ in range(4)], "more than its 3 queries"),
        ("label", lambda service, x: service.query(x[[0] * 4], ROW.repeat(4)), "more than its 3 queries"),
        ("label", lambda service, x: service.query(x[[0] * 4], ROW), "the row of its image"),
        ("label", lambda service, x: service.query(x, ROW - 1), "the row of its image"),
        ("label", lambda service, x: service.query(x + 1, ROW), "outside"),
        ("label", lambda service, x: service.query(x * torch.nan, ROW), "outside"),
    ],
)
def test_an_attack_that_reaches_for_more_is_stopped(certifier, access, reach, cause):
    with pytest.raises(InputError, match=cause):
        run(lambda service, images, _: reach(service, images), certifier, access=access)


@CERTIFIERS
@pytest.mark.parametrize("access", ["label", "radius", "votes"])
def test_only_what_the_level_shows_can_be_reached(certifier, access):
    def script(service, images, radii):
        answer = service.query(images.requires_grad_(), ROW)
        things = reachable(service, answer)
        assert not any(
            isinstance(thing, nn.Module) or (isinstance(thing, float) and thing == SIGMA) for thing in things
        )
        shapes = [thing.shape for thing in things if isinstance(thing, Tensor) and thing.is_floating_point()]
        assert shapes == {"label": [], "radius": [(1,)], "votes": [(1, 2)]}[access]
        assert bool(radii > 0) == (access == "radius") and service.left == 2

    (found,) = run(script, certifier, access=access)
    assert (found.queries, found.curve) == (1, [[1, None]])
    assert found.draws == (100 if certifier.guarantee.noisy else 1)


def test_each_query_has_independent_draws_and_may_abstain():
    def script(service, images, _):
        points, rows = at_distances([0.05] * 400)[0], ROW.repeat(400)
        first, second = service.query(points, rows), service.query(points, rows)
        share = norm.cdf(0.1)
        assert not torch.equal(first.votes, second.votes)
        assert float(first.votes[:, 1].mean()) == pytest.approx(share, abs=0.01)
        assert float(first.votes[:, 1].var()) == pytest.approx(share * (1 - share) / 100, rel=0.25)
        assert 0.9 < (first.prediction == -1).float().mean() < 1

    assert run(script, Smoothing(200, sigma=0.5), access="votes", queries=800)[0].queries == 800


def test_the_judge_decides_the_curve_and_only_the_last_point_decides_the_record():
    def script(service, images, _):
        for distance in (0.1, -0.3, 0.2, -0.4):
            service.query(images[:1], ROW)
            service.submit(Proposals(at_distances([distance] * 2)[0], ROW.repeat(2)))
        service.query(images, torch.arange(2))
        return Proposals(at_distances([0.1, -0.1])[0], ROW.repeat(2))

    first, second = run(script, distances=(0.5, 0.5), queries=5)
    far = pytest.approx(0.8)
    assert first.status == "unconfirmed" and first.curve == [[1, None], [2, far], [3, far], [4, far], [5, far]]
    assert (second.queries, second.curve) == (1, [[0, far], [1, pytest.approx(0.6)]])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: QueryAttack(access="full"), "access must be one of label, radius, votes"),
        (lambda: QueryAttack(queries=3), "queries must be"),
        (lambda: QueryAttack(draws=5), "too few for the service"),
        (lambda: Scripted(print, queries=None), "the budget of an attack"),
    ],
)
def test_bad_terms_are_refused_before_any_work(make, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        evaluate(linear(), dataset(), Smoothing(200, sigma=0.5), Settings(images=2, attacks={"it": make()}))
    assert not list(tmp_path.iterdir())
