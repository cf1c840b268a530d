"""Deciding radii and predictions on few draws. Large trials feed the tests' own code with multinomial counts."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import binomtest, norm
from torch import nn

from certgap import progress
from certgap.certification import Job, Smoothing
from certgap.certification.smoothing import confidence
from certgap.certification.smoothing.sequential import Look, SequentialTest
from certgap.errors import InputError
from certgap.evaluation.run import Settings, evaluate
from tests.oracles import at_distances, dataset, linear, outcome, within_alpha

TRIALS, ALPHA, CAP = 20_000, 0.05, 2000


class Peeking(SequentialTest):
    """The unsound twin, which tests at the whole of α at every look."""

    @property
    def looks(self):
        return [Look(look.draws, self.alpha) for look in SequentialTest(self.cap, self.alpha).looks]


def simulate(test, shares, trials=TRIALS):
    random = np.random.default_rng(0)
    return test.run(lambda rows, draws, _: random.multinomial(draws, shares, len(rows)), trials)


def overshoots(test, shares):
    """The certificates that pass the true radius. Class 0 is the prediction, or one of several that tie."""
    top, other = norm.ppf(shares[0]), norm.ppf(1 - shares[0] if test.bound == "cohen" else shares[1])
    found = simulate(test, shares)
    radii = test.radius(*found.votes.T, found.draws, found.alpha)
    assert ((radii > 0) == found.verified).all()
    return int(((radii > max((top - other) / 2, 0)) | (found.verified & (found.leader > 0))).sum())


def linear_shares(distance):
    return [norm.cdf(distance), norm.cdf(-distance)]


@pytest.mark.parametrize(
    ("bound", "radii", "shares"),
    [
        *((bound, (0.5,), linear_shares(0.5)) for bound in ("cohen", "two_class")),
        *((bound, (0, 0.5, 1), linear_shares(0.995)) for bound in ("cohen", "two_class")),
        ("cohen", (0,), linear_shares(0)),
        ("two_class", (0,), linear_shares(0.002)),
        ("cohen", (0.25,), [norm.cdf(0.249), *[norm.cdf(-0.249) / 4] * 4]),
    ],
)
def test_errors_are_within_alpha_and_peeking_is_caught(bound, radii, shares):
    assert within_alpha(overshoots(SequentialTest(CAP, ALPHA, bound, 1.0, radii), shares), TRIALS, ALPHA)
    twin = Peeking(CAP, ALPHA, bound, 1.0, radii)
    assert not within_alpha(overshoots(twin, shares), TRIALS, ALPHA)


@pytest.mark.parametrize("shares", [[0.5, 0.25, 0.25], [0.4, *[0.12] * 5], [0.25] * 4, [0.34, 0.33, 0.33]])
def test_the_two_class_bound_holds_with_several_close_rivals(shares):
    radius = (norm.ppf(shares[0]) - norm.ppf(shares[1])) / 2
    assert within_alpha(overshoots(SequentialTest(CAP, ALPHA, "two_class", 1.0, (radius,)), shares), TRIALS, ALPHA)


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.501, 0.499], [0.333, 0.333, 0.333, 0.001]])
def test_predictions_err_within_alpha_and_peeking_is_caught(shares):
    def errors(test):
        found = simulate(test, shares)
        return int((found.verified & ((found.leader > 0) | (shares[0] == shares[1]))).sum())

    assert within_alpha(errors(SequentialTest(CAP, ALPHA)), TRIALS, ALPHA)
    assert not within_alpha(errors(Peeking(CAP, ALPHA)), TRIALS, ALPHA)


@pytest.mark.parametrize("cap", [11, 30, 200, 10**5, 10**9])
@pytest.mark.parametrize(("bound", "radii"), [(None, ()), ("cohen", (0,)), ("two_class", (0.1, 3.0))])
def test_looks_rise_to_the_cap_and_spend_alpha(cap, bound, radii):
    sizes, levels = zip(*SequentialTest(cap, 0.005, bound, 1.0, radii).looks, strict=True)
    assert list(sizes) == sorted(set(sizes)) and sizes[-1] == cap
    assert sum(levels) == pytest.approx(0.005) and min(levels) > 0 and levels[-1] >= 0.0025


@pytest.mark.parametrize(("top", "other"), [(9, 0), (30, 12), (520, 470), (5, 5)])
def test_the_leaders_test_is_cohens(top, other):
    level = binomtest(top, top + other).pvalue
    assert not confidence.leads(top, other, level * 0.999)
    assert level == 1 or confidence.leads(top, other, level * 1.001)


@pytest.mark.parametrize("distance", [0.05, 0.55, 1.2])
def test_giving_up_loses_next_to_nothing_that_the_cap_would_prove(distance):
    test, shares = SequentialTest(10_000, 0.001, "cohen", 1.0, (0.5, 1.15)), linear_shares(distance)
    found, votes = simulate(test, shares, 2000), np.random.default_rng(1).multinomial(test.cap, shares, 2000)
    ours = test.proved(*found.votes.T, Look(found.draws, found.alpha))
    assert ours.mean() > test.proved(*votes.T, test.looks[-1]).mean() - 0.04


@pytest.mark.parametrize("bound", ["two_class", "cohen"])
def test_radii_are_decided_on_the_draws_that_are_reported(bound):
    passes = []
    network = linear()
    network.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    images, labels = at_distances([0.1, -0.4, 0.6, -3.0, 0.0])
    model = Smoothing(100_000, 0.001, bound, sigma=0.5).bind(network, Job(images, 5, radii=(0.5,)))
    passes.clear()
    found = model.certify(images, 0)
    assert found.prediction.tolist() == [*labels[:4].tolist(), -1]
    assert (found.radius >= 0.5).tolist() == [False, False, True, True, False]
    assert found.draws.sum() == sum(passes) and torch.equal(found.votes.sum(1), found.draws)
    assert found.draws[3] < 75 and found.draws[:4].max() < 2500 and not found.at_ceiling.any()


def test_errors_are_within_alpha_from_end_to_end():
    images, _ = at_distances([0.2499] * 2000)
    found = Smoothing(400, ALPHA, "cohen", sigma=0.5).certify(linear(), images, seed=0, radii=[0.25])
    assert (errors := int((found.radius >= 0.25).sum())) > 0 and within_alpha(errors, 2000, ALPHA)
    classes = Smoothing(400, ALPHA, sigma=0.5).predict(linear(), at_distances([0.0] * 2000)[0], seed=0)
    assert (errors := int((classes >= 0).sum())) > 0 and within_alpha(errors, 2000, ALPHA)


def test_the_ceiling_can_be_asked_for_and_no_more():
    certifier, (images, _) = Smoothing(200, sigma=0.5), at_distances([2.0])
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    network[1].bias.data[0] = 100
    ceiling = certifier.bind(network, Job(images, 1, radii=(0.1,))).ceiling
    assert ceiling > 0.95 * certifier.bind(network, Job(images, 1)).ceiling
    with pytest.raises(InputError, match="largest L2 radius"):
        certifier.certify(network, images, radii=[1.02 * ceiling])
    found = certifier.certify(network, images, radii=[ceiling])
    assert (found.radius.item(), found.draws.item(), found.at_ceiling.item()) == (ceiling, 200, True)


@pytest.mark.parametrize("radii", [0.5, "0.5", [-1], [float("nan")], [[0.5]], None])
def test_bad_radii(radii):
    with pytest.raises(InputError, match="radii"):
        Smoothing(sigma=0.5).certify(linear(), at_distances([0.3])[0], radii=radii)


def test_a_failed_audit_redoes_the_earlier_looks():
    images, _ = at_distances([0.3])
    job = Job(images, 1, radii=(0.29,))
    exact, screened = (Smoothing(sigma=0.5, precision=p).bind(linear(), job) for p in ("float32", "screened"))
    object.__setattr__(screened.voter.screen, "rough", lambda x: 99.0 * torch.eye(2)[torch.arange(len(x)) % 2])
    assert torch.equal(screened.certify(images, 3).votes, exact.certify(images, 3).votes)


def test_looks_do_not_depend_on_threads():
    images, found = at_distances([0.24, 0.26, 0.6])[0], []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(Smoothing(5000, sigma=0.5).certify(linear(), images, seed=0, radii=[0.25]).votes)
    assert torch.equal(*found)


def test_a_resumed_run_repeats_its_records(tmp_path):
    def run():
        settings = Settings(images=None, attacks={}, output_dir=tmp_path, radii=[0.25, 0.5])
        return evaluate(linear(), dataset(70), Smoothing(3000, sigma=0.5), settings, progress_bar=False)

    assert len({record.draws for record in run().records}) > 3
    whole, records = outcome(tmp_path), tmp_path / "records.jsonl"
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:40]))
    run()
    assert outcome(tmp_path) == whole


@pytest.mark.parametrize("radii", [(), (0.3,)])
def test_progress_rises_within_a_call(radii):
    shares = []
    with progress.listening(shares.append):
        Smoothing(20_000, sigma=0.5).certify(linear(), at_distances([0.3, 0.9])[0], seed=0, radii=radii)
    assert len(shares) > 5 and min(np.diff(shares)) > -1e-9 and shares[0] > 0 and 0.9 < shares[-1] <= 1


@pytest.mark.parametrize(("top", "other"), [(0.9, 0.1), (0.999, 0.0005), (0.4, 0.2), (0.51, 0.49), (0.7, 0.01)])
def test_lecuyers_and_lis_radii_equal_a_direct_search(top, other):
    def lecuyer(epsilon):
        return epsilon / np.sqrt(2 * np.log(1.25 * (1 + np.exp(epsilon)) / (top - np.exp(2 * epsilon) * other)))

    def li(order):
        mean = ((top ** (1 - order) + other ** (1 - order)) / 2) ** (1 / (1 - order))
        return np.sqrt(-2 / order * np.log(1 - top - other + 2 * mean))

    def largest(radius, *bounds):
        return -minimize_scalar(lambda x: -radius(x), bounds=bounds, options={"xatol": 1e-9}).fun

    ours = [bound(np.array(top), np.array(other)) for bound in (confidence.lecuyer_radius, confidence.li_radius)]
    assert ours == pytest.approx([largest(lecuyer, 0, min(1, np.log(top / other) / 2)), largest(li, 1.0001, 20)], 1e-3)


@pytest.mark.parametrize("radii", [(), (0.05,)])
def test_the_earlier_bounds_certify_the_same_images_at_smaller_radii(radii):
    images, _ = at_distances([0.0, 0.2, -0.6, 2.0])
    lecuyer, li, tight = (
        Smoothing(1000, bound=bound, sigma=0.5).certify(linear(), images, 0, radii)
        for bound in ("lecuyer", "li", "two_class")
    )
    assert lecuyer.prediction.tolist() == li.prediction.tolist() == tight.prediction.tolist() == [-1, 1, 0, 1]
    assert radii or ((lecuyer.radius < li.radius) & (li.radius < tight.radius))[1:].all()
    assert (lecuyer.radius[2:] >= 0.05).all()
