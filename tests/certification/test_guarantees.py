"""Networks and calls that could get round a guarantee, or crash, although they are ordinary."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from certgap.attacks import CAA, CAAPlus
from certgap.certification import Crown, IntervalBounds, Job, SmoothedClassifier, Smoothing
from certgap.errors import InputError
from certgap.evaluation.run import Settings, evaluate
from tests.attacks.test_oracle import ATTACKS
from tests.oracles import at_distances, attack_records, linear


class Around(nn.Module):
    def __init__(self, function, body=None):
        super().__init__()
        self.function, self.body = function, body or linear()

    def forward(self, x):
        return self.function(self.body, x)


def test_noise_is_fresh_unless_a_seed_is_given():
    def votes(**seed):
        torch.manual_seed(0)
        return Smoothing(500, sigma=0.5).certify(linear(), at_distances([0.2] * 20)[0], **seed).votes

    assert not torch.equal(votes(), votes()) and torch.equal(votes(seed=0), votes(seed=0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Around(lambda body, x: body(x / x.max())),
        lambda: Around(lambda body, x: body(x - x.min())),
        lambda: Around(lambda body, x: body(x / x.abs().max())),
        lambda: Around(lambda body, x: body(x) * len(x)),
        lambda: torch.ao.quantization.quantize_dynamic(linear()),
    ],
    ids=["max", "min", "magnitude", "size", "dynamic quantisation"],
)
def test_a_network_that_mixes_its_batch_is_refused_at_every_seed(make):
    for seed in range(25):
        with pytest.raises(InputError, match="rest of its batch"):
            Smoothing(100, sigma=0.5).certify(make(), at_distances([0.3])[0], seed)


def normalises_in_place(body, x):
    x.sub_(0.25)
    return body(x + 0.25)


def runs_out_of_memory(body, x):
    logits = normalises_in_place(body, x)
    if len(x) > 50:
        raise (
            torch.OutOfMemoryError if len(x) > 100 else RuntimeError("MPS backend out of memory (MPS allocated: 1 GB)")
        )
    return logits


@pytest.mark.parametrize("precision", ["float32", "screened"])
@pytest.mark.parametrize("function", [normalises_in_place, runs_out_of_memory])
def test_a_retry_or_a_recheck_sees_the_inputs_unchanged(function, precision):
    images, certifier = at_distances([0.3])[0], Smoothing(2000, sigma=0.5, precision=precision)
    found, expected = (certifier.certify(network, images, 0).votes for network in (Around(function), linear()))
    assert (found - expected).abs().max() <= 1


@pytest.mark.parametrize(("side", "draws"), [(224, 600), (28, 40_000)])
def test_the_smoothed_classifier_draws_independent_noise(side, draws):
    def energy(_, x):
        excess = ((x - 0.5).square().flatten(1).mean(1) - 0.25) * 1e5
        return torch.stack([excess, -excess], 1)

    truth = torch.special.gammaincc(*[torch.tensor(side**2 / 2)] * 2).item()
    for seed in range(3):
        share = SmoothedClassifier(Around(energy), 0.5, draws, seed=seed)(torch.full((1, 1, side, side), 0.5)).exp()
        assert share[0, 0].item() == pytest.approx(truth, abs=3.5 * 0.5 / math.sqrt(draws))


@pytest.mark.parametrize("kind", [IntervalBounds, Crown])
def test_an_average_with_a_negative_divisor_gets_the_true_radius(kind):
    head = nn.Linear(1, 2)
    head.weight.data, head.bias.data = torch.tensor([[1.0], [0.0]]), torch.tensor([2.4, 0.0])
    network = nn.Sequential(nn.AvgPool2d(2, divisor_override=-1), nn.Flatten(), head)
    assert kind(math.inf).certify(network, torch.full((1, 1, 2, 2), 0.5)).radius.item() == pytest.approx(0.1, rel=5e-4)


def test_caa_plus_ends_past_float32s_rounding():
    distances = torch.cat([torch.full((10,), 0.3), torch.linspace(-0.9, 0.9, 100)])
    found = attack_records(linear(), IntervalBounds(), *at_distances(distances), CAAPlus())
    assert all(
        a.status == "confirmed" and a.distance < 1.002 * abs(d) + 1e-4 for a, d in zip(found, distances, strict=True)
    )


def run_on_one_image(network, attacks):
    settings = Settings(images=1, attacks=attacks, judge_samples=2000)
    (record,) = evaluate(network, TensorDataset(*at_distances([0.4])), Smoothing(1033, sigma=0.5), settings).records
    assert 0.3 < record.radius < 0.4
    return record.attacks.values()


@pytest.mark.parametrize(
    "function",
    [
        lambda body, x: body(x).squeeze(),
        lambda body, x: body[1](x.flatten(1)[..., None].squeeze()),
        lambda body, x: body(x * (not torch.backends.cudnn.allow_tf32) * (not torch.backends.cuda.matmul.allow_tf32)),
    ],
    ids=["squeezes its logits", "squeezes its features", "reads the TF32 flags"],
)
def test_ordinary_habits_of_a_network(function):
    (found,) = run_on_one_image(Around(function), {"it": CAAPlus()})
    assert found.status == "confirmed" and torch.backends.cudnn.allow_tf32


def test_classes_may_be_masked_with_minus_infinity():
    network = Around(lambda body, x: nn.functional.pad(body(x), (0, 2), value=-math.inf))
    found = run_on_one_image(network, {kind.__name__: kind(refine=True) if kind is CAA else kind() for kind in ATTACKS})
    assert all(a.status == "confirmed" and 0.4 < a.distance < 0.6 for a in found)
    model = Smoothing(sigma=0.5, precision="screened").bind(network, Job(at_distances([0.4])[0], 1))
    assert model.voter.screen.close_share < 0.2


def test_a_network_that_is_still_pruned_is_certified():
    prune.identity((network := linear())[1], "weight")
    assert 0.3 < Smoothing(sigma=0.5).certify(network, at_distances([0.4])[0], 0).radius < 0.4


MANY_CLASSES = """
import resource, torch
from torch import nn
from certgap.attacks import CAA, CAAPlus
from certgap.certification import IntervalBounds, Smoothing
from tests.oracles import attack_records

torch.manual_seed(0)
images = torch.rand(12, 1, 4, 4)
network = nn.Sequential(nn.Flatten(), nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 21_000))
assert (IntervalBounds().certify(network, images).radius > 0).all()
network = nn.Sequential(nn.Flatten(), nn.Linear(16, 21_000))
for attack, count in ((CAAPlus(effort=0.1), 4), (CAA(steps=1), 2)):
    arguments = images[:count], network(images[:count]).argmax(1), attack
    assert len(attack_records(network, Smoothing(100, sigma=0.002), *arguments, judge_samples=100)) > count // 2
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_many_classes_take_little_memory():
    done = subprocess.run([sys.executable, "-c", MANY_CLASSES], capture_output=True, cwd=Path(__file__).parents[2])
    assert not done.returncode, done.stderr.decode()
    assert int(done.stdout) < 2.4 * 2**20


def test_a_step_of_too_many_logits_is_refused_at_once():
    network, settings = nn.Sequential(nn.Flatten(), nn.Linear(16, 1000)), Settings(1, attacks={"it": CAA(draws=10**5)})
    with pytest.raises(InputError, match="100,000,000 logits"):
        evaluate(network, TensorDataset(*at_distances([0.4])), Smoothing(sigma=0.5), settings)


def test_a_record_counts_the_draws_behind_its_certificate():
    certifier, data = Smoothing(300, sigma=0.5, selection_samples=20), TensorDataset(*at_distances([0.4]))
    assert evaluate(linear(), data, certifier, Settings(images=1, attacks={})).records[0].draws == 320
