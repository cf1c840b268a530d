"""The GPU's paths give the CPU's results: on a stand-in always, and on CUDA where there is one."""

import copy
import math

import pytest
import torch
from torch import nn

from certgap.attacks import CAAPlus
from certgap.certification import BranchAndBound, Crown, IntervalBounds, Job, Lipschitz, SmoothedClassifier, Smoothing
from certgap.certification.bounds import branch_and_bound, sdp_crown, verifier
from certgap.errors import InputError
from certgap.execution import screening
from certgap.execution.cuda.layers import CudnnConv
from certgap.execution.half import Unfit, in_half
from certgap.execution.inference import speed_up
from certgap.execution.layers import channels_last
from certgap.execution.modes import frozen_copy, true_float32
from certgap.lightning_modules import (
    ConsistencyModule,
    GaussianNoiseModule,
    IBPModule,
    LipschitzModule,
    MACERModule,
    MTLIBPModule,
    SABRModule,
    SmoothAdvModule,
)
from certgap.networks import Network, lenet5
from tests.attacks.test_norms import ANY_NORM
from tests.attacks.test_oracle import ATTACKS, DISTANCES
from tests.certification.test_bounds import random_network
from tests.certification.test_branch_and_bound import perceptron
from tests.execution.test_inference import DIGIT_NETWORKS, Residual, with_statistics
from tests.oracles import at_distances, attack_records, linear, within_alpha


def on(device, *things):
    return [copy.deepcopy(thing).to(device) for thing in things]


def contested():
    """A network and two images on which many votes are close."""
    network, images = lenet5(), torch.rand(2, 1, 28, 28)
    network[-1].bias.data -= network(images + torch.randn(2, 1, 28, 28) / 2).mean(0).detach()
    return network, images


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        *DIGIT_NETWORKS,
        (lambda: Network("cifar_resnet20"), (3, 32, 22)),
        (lambda: Residual(lambda n, x, y: (n.b(y) + n.c(x)).relu() * n.b(x)), (2, 6, 7)),
    ],
    ids=["lenet5", "lenet", "handwritten", "resnet18", "resnet20", "shared"],
)
def test_rewrites_keep_logits_and_gradients(make, shape, device):
    network, images = with_statistics(make()), torch.randn(4, *shape, requires_grad=True)
    (gradient,) = torch.autograd.grad((logits := network(images))[:, 1].sum(), images)
    moved, points = on(device, network, images.detach())
    fast = speed_up(moved := frozen_copy(moved), points)
    assert fast.method == "cudnn", fast.passed_over
    with true_float32(device):
        with torch.no_grad():
            for forward, error in ((in_half(moved, points, torch.float16, fast), 5e-3), (fast.forward, 2e-5)):
                assert (forward(points).cpu() - logits).abs().max() < error * logits.abs().max()
        (found,) = torch.autograd.grad(fast.forward(points.requires_grad_())[:, 1].sum(), points)
    assert (found.cpu() - gradient).norm() < 1e-2 * gradient.norm()


@pytest.mark.parametrize("run", [2, 4, 8])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"), [(3, 1, 1, 1), (7, 2, 3, 1), (5, 1, 0, 1), (1, 2, 0, 1), (2, 1, 9, 3)]
)
def test_a_folded_convolution_equals_the_plain_one(kernel, stride, padding, dilation, run, device):
    conv = nn.Conv2d(3, 4, kernel, stride, padding, dilation)
    for width in (16, 13):
        images = torch.randn(2, 3, 9, width)
        shortcut = torch.randn_like(conv(images))
        moved, *inputs = on(device, conv, channels_last(images), channels_last(shortcut))
        expected, layer = (conv(images) + shortcut).relu(), CudnnConv(moved, True, run, frozen=False)
        with true_float32(device):
            with torch.no_grad():
                torch.testing.assert_close(layer.folded(*inputs).cpu(), expected)
            (found,) = torch.autograd.grad(layer.folded(*inputs).sum(), moved.weight)
        torch.testing.assert_close(found.cpu(), *torch.autograd.grad(expected.sum(), conv.weight), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_fp16_is_closer_than_bf16_and_gives_way_before_it_overflows(device):
    network, images = on(device, frozen_copy(Network("lenet5")), torch.rand(4, 1, 28, 28))
    with true_float32(device):
        fp16, bf16 = (
            float((in_half(network, images, dtype)(images) - network(images)).norm())
            for dtype in (torch.float16, torch.bfloat16)
        )
    assert 0 < fp16 < bf16 / 3
    with pytest.raises(Unfit, match="near its largest value"):
        in_half(network, 1e4 * images, torch.float16)


def test_screening_gives_float32s_votes(device, monkeypatch):
    monkeypatch.setattr(screening, "ROUND_DRAWS", 600)
    monkeypatch.setattr("certgap.execution.profiling.Profile.chunk", lambda *_: 256)
    network, images = on(device, *contested())
    votes = {}
    for precision in ("float32", "screened", "bf16"):
        model = Smoothing(sigma=0.5, precision=precision).bind(network, Job(images, 2))
        with model.running():
            votes[precision] = model.voter.count_votes(images, 1000, seed=1).cpu()
        assert model.execution["precision"] == precision and "failed_audit" not in model.execution
    assert torch.equal(votes["screened"], votes["float32"]) and not torch.equal(votes["bf16"], votes["float32"])


def test_radii_and_predictions_are_decided_wherever_the_network_moves(device):
    network, certifier, (images, labels) = linear(), Smoothing(sigma=0.5, alpha=1e-6), at_distances([0.15, -0.7])
    assert torch.equal(certifier.predict(network, images), labels)
    network, images = network.to(device), images.to(device)
    for _ in range(2):
        assert torch.equal(certifier.predict(network, images), labels)
    found = Smoothing(sigma=0.5, precision="screened").certify(network, images, seed=0, radii=[0.4])
    assert torch.equal(found.prediction, labels) and (found.radius >= 0.4).tolist() == [False, True]


def test_a_failed_audit_ends_screening(device):
    network, images = on(device, linear(), at_distances([0.3])[0])
    exact, screened = (Smoothing(sigma=0.5, precision=p).bind(network, Job(images, 1)) for p in ("float32", "screened"))
    object.__setattr__(screened.voter.screen, "rough", lambda x: -100 * network(x))
    assert torch.equal(*(model.voter.count_votes(images, 5000, 0).cpu() for model in (screened, exact)))
    assert screened.voter.screen is None and screened.execution["failed_audit"]


@pytest.mark.parametrize("precision", ["float32", "screened"])
def test_certificates_hold(precision, device):
    distances = torch.linspace(0.05, 0.6, 2000)
    certifier = Smoothing(200, 0.05, sigma=0.5, precision=precision)
    found = certifier.certify(*on(device, linear(offset=3), at_distances(distances)[0]), seed=0)
    assert within_alpha(int((found.radius > distances).sum()), 2000, 0.05)
    assert (found.radius / distances).median() > 0.6


@pytest.mark.parametrize("precision", ["float32", "screened"])
def test_rare_non_finite_logits_stop_the_run(precision, device):
    network = Residual(lambda n, x, y: n.b((2.4 - x).sqrt()).relu())
    with pytest.raises(InputError, match="non-finite"):
        Smoothing(sigma=0.5, precision=precision).certify(*on(device, network, torch.full((1, 2, 4, 4), 0.5)), seed=0)


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("kind", [IntervalBounds, Crown])
@pytest.mark.parametrize("count", [1, 20])
def test_bounds_give_the_cpus_radii(kind, norm, count, device, monkeypatch):
    monkeypatch.setattr("certgap.certification.bounds.certifiers.FEW_VALUES", 1 << 26 if count == 1 else 0)
    for seed in (1, 4, 7):
        network, images = random_network(seed).float(), torch.rand(count, 1, 8, 8)
        expected, found = kind(norm).certify(network, images), kind(norm).certify(*on(device, network, images))
        assert torch.equal(found.prediction, expected.prediction)
        # CROWN's margin jumps where a slope switches, and may cross zero more than once.
        torch.testing.assert_close(found.radius, expected.radius, rtol=0.05 if kind is Crown else 5e-4, atol=0)
        assert (found.radius / expected.radius - 1).abs().median() < 5e-4


def decide_by_branching(device, norm, monkeypatch):
    """One radius that CROWN does not prove, and one just past the true distance."""
    monkeypatch.setattr(branch_and_bound, "QUICK_ATTACK", 3)
    monkeypatch.setattr(sdp_crown, "STEPS", 2)
    monkeypatch.setattr(verifier, "FIRST_DOMAINS", 0)
    (network, image), radii = perceptron(1, 8, 5, 2), {2: (0.23, 0.24), math.inf: (0.11, 0.115)}[norm]
    assert Crown(norm).certify(network, image).radius < radii[0]
    moved, points = on(device, network, image)
    found = BranchAndBound(norm).bind(moved, Job(points, 1, radii=radii)).certify(points, 0)
    point, claimed = found.counterexamples
    assert found.radius == radii[0] and claimed == network(point).argmax() != found.prediction
    assert (point - image).flatten().norm(norm) <= radii[1]


@pytest.mark.parametrize("norm", [2, math.inf])
def test_branch_and_bound_decides_radii_near_the_true_distance(norm, device, monkeypatch):
    decide_by_branching(device, norm, monkeypatch)


CERTIFIERS = {
    "float32": Smoothing(1000, sigma=0.5),
    "intervals": IntervalBounds(),
    "screened": Smoothing(1000, sigma=0.5, precision="screened"),
    "lipschitz": Lipschitz(),
}


@pytest.mark.parametrize("name", CERTIFIERS)
@pytest.mark.parametrize("kind", ATTACKS)
def test_every_attack_lands_just_past_a_linear_boundary(kind, name, device):
    certifier, turn = CERTIFIERS[name], list(CERTIFIERS)[(ATTACKS.index(kind) + 3) % len(CERTIFIERS)]
    if device.type != "cuda" and name != turn and (kind, name) != (CAAPlus, "screened"):
        pytest.skip("the stand-in is slow, so the attacks take turns at the certifiers there")
    found = attack_records(*on(device, linear()), certifier, *on(device, *at_distances(DISTANCES)), kind())
    confirmed = [(a.distance, abs(d)) for a, d in zip(found, DISTANCES, strict=True) if a.status == "confirmed"]
    assert len(confirmed) >= (1 if kind.__name__ == "CAA" else 3)  # it keeps no margin for the judge
    assert all(true < distance < true + (0.06 if kind is CAAPlus else 0.15) for distance, true in confirmed)


@pytest.mark.parametrize("kind", ANY_NORM)
def test_every_linf_attack_lands_just_past_a_linear_boundary(kind, device):
    attack = CAAPlus(effort=0.2) if kind is CAAPlus else kind()
    found = attack_records(
        *on(device, linear()), IntervalBounds(math.inf), *on(device, *at_distances(DISTANCES)), attack
    )
    assert all(abs(d) / 4 < a.upper_bound < abs(d) / 4 + 0.04 for a, d in zip(found, DISTANCES, strict=True))


def test_an_attack_on_a_large_image_lands_there_too(device):
    shape, certifier = (1, 66, 66), Smoothing(300, sigma=0.5)
    arguments = *on(device, linear(shape)), certifier, *on(device, *at_distances([0.6], shape))
    (found,) = attack_records(*arguments, CAAPlus(effort=0.3), judge_samples=2000)
    assert found.status == "confirmed" and 0.6 < found.distance < 0.72


def test_the_smoothed_classifier_has_the_closed_form_share(device):
    network, images = on(device, linear(scale=50), at_distances([0.25])[0])
    with torch.autocast(device.type):
        share = SmoothedClassifier(network, 0.5, 100_000)(images).exp()[0, 1]
    assert float(share) == pytest.approx(0.6915, abs=0.01)


METHODS = {
    "gaussian": lambda network, **k: GaussianNoiseModule(network, 0.5, **k),
    "macer": lambda network, **k: MACERModule(network, 0.5, copies=4, **k),
    "consistency": lambda network, **k: ConsistencyModule(network, 0.5, **k),
    "smoothadv": lambda network, **k: SmoothAdvModule(network, 0.5, steps=2, copies=2, **k),
    "ibp": lambda network, **k: IBPModule(network, 0.1, **k),
    "mtl_ibp": lambda network, **k: MTLIBPModule(network, 0.01, **k),
    "sabr": lambda network, **k: SABRModule(network, 0.01, **k),
    "lipschitz": lambda network, **k: LipschitzModule(network, 0.1, **k),
}


@pytest.mark.parametrize("method", METHODS)
def test_each_loss_and_its_gradient_are_the_cpus(method, device):
    network, images, noise = lenet5(), torch.rand(8, 1, 28, 28), torch.randn(4, 8, 1, 28, 28) / 2
    labels, results = network(images).argmax(1), []
    for where in (torch.device("cpu"), device):
        module = METHODS[method](*on(where, network))
        module.noise = lambda like, copies: noise[:copies].to(like.device)
        module.random_start = lambda like, radius: like
        with true_float32(where):
            loss = module.losses(*on(where, images, labels))["loss"]
            gradients = torch.autograd.grad(loss, list(module.parameters()))
        results.append((loss.item(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()))
    (expected, expected_gradient), (loss, gradient) = results
    assert loss == pytest.approx(expected, rel=1e-4)
    assert (gradient - expected_gradient).norm() < 5e-3 * expected_gradient.norm()
