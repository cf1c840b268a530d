import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.stats import norm
from statsmodels.stats.proportion import proportion_confint
from torch import nn

from certgap.certification import Job, SmoothedClassifier, Smoothing
from certgap.certification.smoothing import confidence
from certgap.errors import InputError
from certgap.evaluation.judge import judge
from certgap.execution.noise import Rows
from certgap.networks import lenet5
from tests.oracles import at_distances, linear, normal, within_alpha

BOUNDS = ["two_class", "cohen"]
TRIALS, ALPHA = 20_000, 0.05


@pytest.mark.parametrize(("top", "other"), [(1500, 0), (1400, 60), (700, 650), (500, 100), (1, 1)])
def test_radii_equal_statsmodels(top, other):
    low, _ = proportion_confint(top, 1500, 0.005, "beta")
    _, high = proportion_confint(other, 1500, 0.005, "beta")
    assert confidence.signed_radius(top, other, 1500, 0.005, "two_class") == pytest.approx(
        (norm.ppf(low) - norm.ppf(high)) / 2
    )
    assert confidence.signed_radius(top, other, 1500, 0.0025, "cohen") == pytest.approx(norm.ppf(low))


def test_ceiling_and_judge_margin():
    found = Smoothing(samples=1500, sigma=0.5).certify(linear((1, 28, 28)), at_distances([5.0], (1, 28, 28))[0])
    assert found.at_ceiling.item() and found.votes.tolist() == [[1500, 0]]
    assert found.radius.item() == pytest.approx(1.3266, abs=1e-4)
    assert confidence.least_margin(10_000, 0.005, "two_class") == pytest.approx(0.035, abs=5e-4)


def test_abstains_on_the_boundary():
    found = Smoothing(sigma=0.5).certify(linear(), at_distances([0.0])[0], seed=0)
    assert (found.prediction.item(), found.radius.item(), found.at_ceiling.item()) == (-1, 0, False)


def overshoots(bound, network=None, trials=TRIALS, precision="auto"):
    """How many certificates exceed the true distance."""
    distances = torch.linspace(0.05, 0.6, trials)
    images, labels = at_distances(distances)
    certifier = Smoothing(100, ALPHA, bound, sigma=0.5, selection_samples=10, precision=precision)
    found = certifier.certify(network or linear(), images, seed=0)
    assert (found.radius / distances).median() > 0.5
    return int(((found.radius > distances) | (found.prediction == 1 - labels)).sum())


def false_confirmations(bound):
    """How many points just short of the boundary the judge confirms."""
    images, labels = at_distances([0.5] * TRIALS)
    points, _ = at_distances([1e-4] * TRIALS)
    model = Smoothing(200, ALPHA, bound, sigma=0.5).bind(linear(), Job(images[:4], TRIALS))
    return sum(verdict.status == "confirmed" for verdict in judge(model, images, labels, points, 1 - labels, 100, 0))


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("errors", [overshoots, false_confirmations])
def test_errors_are_within_alpha_and_an_unsound_bound_is_caught(bound, errors, monkeypatch):
    assert within_alpha(errors(bound), TRIALS, ALPHA)
    sound = confidence.clopper_pearson_lower
    monkeypatch.setattr(confidence, "clopper_pearson_lower", lambda count, draws, alpha: sound(count, draws, 5 * alpha))
    assert not within_alpha(errors(bound), TRIALS, ALPHA)


def overshoots_among_rivals(rivals):
    """The logits are the pixels, so that a vote goes to the brightest. All rivals tie, which most favours luck."""
    images = torch.full((TRIALS, 1, 1, rivals + 1), 0.3)
    images[..., 0] = 0.8
    top = quad(lambda z: norm.pdf(z) * norm.cdf(z + 1) ** rivals, -9, 9)[0]
    truth = 0.25 * (norm.ppf(top) - norm.ppf((1 - top) / rivals))
    found = Smoothing(200, ALPHA, sigma=0.5, selection_samples=20).certify(nn.Flatten(), images, seed=0)
    assert found.radius.median() > 0.4 * truth
    return int(((found.radius > truth) | (found.prediction > 0)).sum())


@pytest.mark.parametrize("rivals", [2, 5])
def test_the_two_class_bound_holds_with_several_close_rivals(rivals, monkeypatch):
    assert within_alpha(overshoots_among_rivals(rivals), TRIALS, ALPHA)
    sound = confidence.signed_radius  # its unsound twin halves the rivals' votes
    monkeypatch.setattr(
        confidence, "signed_radius", lambda top, _, n, *rest: sound(top, (n - top) // (2 * rivals), n, *rest)
    )
    assert not within_alpha(overshoots_among_rivals(rivals), TRIALS, ALPHA)


def test_screening_survives_logits_that_bf16_cannot_tell_apart():
    network = linear(offset=3000)
    assert within_alpha(overshoots("cohen", network, 2000, "screened"), 2000, ALPHA)
    plain = Smoothing(200, sigma=0.5, precision="bf16").certify(network, at_distances([0.6])[0])
    assert plain.prediction.item() == 0  # the wrong class


def test_screening_keeps_every_vote_that_bf16_changes():
    network, images = lenet5(), torch.rand(2, 1, 28, 28)
    network[-1].bias.data -= network(images + torch.randn(2, 1, 28, 28) / 2).mean(0).detach()  # make the votes close
    models = {
        p: Smoothing(sigma=0.5, precision=p).bind(network, Job(images, 2)) for p in ("float32", "screened", "bf16")
    }
    votes = {name: model.voter.count_votes(images, 1000, seed=1) for name, model in models.items()}
    assert models["screened"].execution["precision"] == "screened"
    assert torch.equal(votes["screened"], votes["float32"])
    assert not torch.equal(votes["bf16"], votes["float32"])


def test_a_failed_audit_falls_back_to_float32():
    images, _ = at_distances([0.3])
    exact, screened = (
        Smoothing(sigma=0.5, precision=p).bind(linear(), Job(images, 1)) for p in ("float32", "screened")
    )
    object.__setattr__(screened.voter.screen, "rough", lambda x: torch.tensor([9.0, 0.0]).repeat(len(x), 1))
    assert torch.equal(screened.voter.count_votes(images, 5000, 0), exact.voter.count_votes(images, 5000, 0))


def test_screening_is_the_default_for_long_jobs_where_bf16_is_native(monkeypatch):
    monkeypatch.setattr("certgap.execution.voting.has_bf16", lambda device: True)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 1500), nn.ReLU(), nn.Linear(1500, 10))
    job = Job(torch.rand(2, 1, 28, 28), 2)
    assert Smoothing(sigma=0.5).bind(network, job).execution["precision"] == "screened"
    assert Smoothing(100, sigma=0.5).bind(network, job).execution["precision"] == "float32"


def test_screening_gives_way_where_most_calls_are_close(monkeypatch):
    monkeypatch.setattr("certgap.execution.voting.has_bf16", lambda device: True)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 1500), nn.ReLU(), nn.Linear(1500, 10), nn.Softplus())
    network[3].bias.data += 3000
    assert Smoothing(sigma=0.5).bind(network, Job(torch.rand(2, 1, 28, 28), 2)).execution["precision"] == "float32"


class ThroughNumpy(nn.Sequential):
    def forward(self, x):
        return super().forward(torch.from_numpy(x.numpy()))


def test_why_a_speed_up_gave_way_is_recorded(monkeypatch):
    monkeypatch.setattr("certgap.execution.voting.has_bf16", lambda device: True)
    network = ThroughNumpy(nn.Flatten(), nn.Linear(784, 1500), nn.ReLU(), nn.Linear(1500, 10))
    causes = Smoothing(sigma=0.5).bind(network, Job(torch.rand(1, 1, 28, 28), 1)).execution["passed_over"]
    assert [cause.partition(":")[0] for cause in causes] == ["matmuls", "folded", "bfloat16"] and "BFloat16" in causes[
        2
    ]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", [ThroughNumpy, torch.jit.script])
def test_unusual_networks_are_certified_by_default(wrap, monkeypatch):
    monkeypatch.setattr("certgap.execution.voting.has_bf16", lambda device: True)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 1500), nn.ReLU(), nn.Linear(1500, 10))
    images, certifier = torch.rand(1, 1, 28, 28), Smoothing(4096, sigma=0.5)
    votes = [certifier.certify(model, images, seed=0).votes for model in (wrap(network), network)]
    assert (votes[0] - votes[1]).abs().max() <= 1


@pytest.mark.parametrize("precision", ["float32", "screened"])
def test_votes_do_not_depend_on_threads(precision):
    network, images, found = lenet5(), torch.rand(3, 1, 28, 28), []
    network[-1].bias.data -= network(images).mean(0).detach()
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found.append(Smoothing(700, sigma=0.5, precision=precision).certify(network, images, seed=0).votes)
        assert torch.get_num_threads() == threads
    assert torch.equal(*found) and found[0].min() > 0


def test_gradients_do_not_depend_on_threads():
    network, images, found = lenet5(), torch.rand(3, 1, 28, 28), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        model = Smoothing(sigma=0.5, precision="float32").bind(network, Job(images, 3))
        with model.running():
            look = model.victim(3, 10_000, seed=0).observe(images.clone().requires_grad_(), torch.arange(3), 400)
            found.append(look.gradient(look.scores[:, 0]))
    assert found[0].norm() > 0 and (found[0] - found[1]).norm() < 1e-5 * found[0].norm()


def test_a_chunk_that_overflows_memory_shrinks():
    class Hungry(nn.Module):
        inner = linear()

        def forward(self, x):
            if len(x) > 50:
                raise torch.OutOfMemoryError
            return self.inner(x)

    images, certifier = at_distances([0.3])[0], Smoothing(1000, sigma=0.5)
    assert torch.equal(certifier.certify(Hungry(), images, 0).votes, certifier.certify(linear(), images, 0).votes)


def test_rare_non_finite_logits_stop_the_run():
    class Fragile(nn.Module):
        def forward(self, x):
            return (2.2 - x.flatten(1)[:, :2]).sqrt()

    with pytest.raises(InputError, match="non-finite"):
        Smoothing(sigma=0.5).certify(Fragile(), torch.full((1, 1, 4, 4), 0.5), seed=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sigma": 0}, "sigma"),
        ({"sigma": float("nan")}, "sigma"),
        ({"alpha": 1}, "alpha"),
        ({"alpha": 0}, "alpha"),
        ({"samples": 5}, "too few"),
        ({"samples": 10**12}, "1,000,000,000"),
        ({"bound": "other"}, "bound"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(InputError, match=cause):
        Smoothing(**settings)


@pytest.mark.parametrize("estimator", ["softmax", "gumbel"])
def test_smoothed_classifier_has_the_closed_form_share_and_gradient(estimator):
    images = at_distances([0.25])[0].requires_grad_()
    share = SmoothedClassifier(linear(scale=1 if estimator == "gumbel" else 50), 0.5, 200_000, estimator)(images).exp()[
        0, 1
    ]
    share.backward()
    assert share.item() == pytest.approx(norm.cdf(0.5), abs=0.01)
    np.testing.assert_allclose(images.grad[0], norm.pdf(0.5) / 0.5 * normal(), rtol=0.08)


def test_gradient_is_that_of_the_loss_of_the_mean_whatever_the_chunk():
    network, images, gradients = lenet5(), torch.rand(2, 1, 28, 28), []
    network[-1].weight.data *= 30
    for chunk in (16, 1024):
        model = Smoothing(sigma=0.5).bind(network, Job(images, 2))
        model.voter.sampler.chunk = chunk
        victim = model.victim(2, 10_000, seed=3)
        look = victim.observe(images.clone().requires_grad_(), torch.arange(2), 100)
        gradients.append(look.gradient(look.scores[:, 0]))
    noise = model.victim(2, 10_000, seed=3).network.noisy(0 * images, 100)(Rows.between(0, 200, images.device))
    points = images.clone().requires_grad_()
    noisy = points[:, None] + noise.view(2, 100, 1, 28, 28)
    network(noisy.flatten(0, 1)).softmax(1).view(2, 100, 10).mean(1)[:, 0].log().sum().backward()
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * points.grad.norm()
    assert (gradients[0] - points.grad).norm() < 0.01 * points.grad.norm()
