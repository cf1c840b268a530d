"""The parts of branch and bound, and networks off its happy path."""

import math
import random

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from certgap import progress
from certgap.attacks import CAAPlus
from certgap.callbacks import CertifyAttackCallback
from certgap.certification import NOTHING, BranchAndBound, Crown, Job
from certgap.certification.base import ABSTAIN
from certgap.certification.bounds import backward, branch_and_bound, matrices, sdp_crown, verifier
from certgap.certification.bounds.budget import Budget
from certgap.certification.bounds.counterexamples import Counterexamples
from certgap.certification.bounds.crown import Relaxation
from certgap.certification.bounds.dual import Problems, bound
from certgap.certification.bounds.reduced import reduce
from certgap.certification.bounds.tracing import trace
from certgap.geometry import L2, LInf, room
from certgap.lightning_modules import IBPModule
from tests.certification.test_branch_and_bound import bracket, perceptron, proved, solved
from tests.norms import L1
from tests.oracles import at_distances, attack_records, linear, outcome


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    monkeypatch.setattr(branch_and_bound, "FULL_ATTACK", 18)
    monkeypatch.setattr(branch_and_bound, "QUICK_ATTACK", 18)
    monkeypatch.setattr(sdp_crown, "STEPS", 12)


class Tangle(nn.Module):
    """A few random steps, for 3 px images. Some leave ReLUs whose input is always 0, or is the same as another's."""

    STEPS = (
        lambda conv, x: conv(F.leaky_relu(x, 0.2)),
        lambda conv, x: F.max_pool2d(conv(x), 2, 2, 1),
        lambda conv, x: x + conv(x.relu()),
        lambda conv, x: conv(x).relu() - x.relu(),
        lambda conv, x: torch.cat([x[:, :1].relu().relu(), conv(x)[:, 1:]], 1),
        lambda conv, x: conv((x - x).relu() + x.relu()),
    )

    def __init__(self, seed):
        super().__init__()
        self.steps = self.STEPS[seed % 6], random.Random(seed).choice(self.STEPS)
        self.first, self.last = (F.relu if seed % 4 == turn else torch.clone for turn in (1, 2))
        self.convs = nn.ModuleList([nn.Conv2d(1, 2, 2), nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 1)])
        self.head = nn.Linear(8, 3)

    def logits(self, x):
        x = self.convs[0](self.first(4 * x - 1))
        for step, conv in zip(self.steps, self.convs[1:], strict=True):
            x = step(conv, x)
        return self.head(x.flatten(1))

    def forward(self, x):
        return self.last(self.logits(x))


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_no_radius_is_proved_just_past_a_counterexample_on_a_random_graph(seed, monkeypatch):
    torch.manual_seed(seed)
    network, image, norm = Tangle(seed), torch.rand(1, 1, 3, 3), [LInf(), L2(), LInf(), L2(), L1()][seed % 5]
    network.head.bias += torch.tensor([0.03, 0, 0]) - network.logits(image)[0]
    model = BranchAndBound(norm).bind(network, Job(image, 1))
    found = Counterexamples(model.network, image, 0, norm, model.rounding, 0)
    found.attack(0.1, model.ceiling, 30)
    shares = torch.linspace(0, 1, 4000).double().view(-1, 1, 1, 1)
    wrong = model.exact(image.double().lerp(found.point.double(), shares)).argmax(1) != 0
    distance, found.distance = float(shares[wrong].min()) * found.distance, math.inf
    monkeypatch.setattr(Counterexamples, "descend", lambda *_: None)
    monkeypatch.setattr(verifier, "FIRST_DOMAINS", 0 if seed < 8 else 50)
    monkeypatch.setattr(matrices, "SPARSE", seed // 2 % 2)
    proves = verifier.Verifier(model.relus, image.double(), torch.tensor([0]), norm, found, model.lipschitz).proves
    assert not proves(distance, Budget(150, lambda _: None))
    assert proves(distance / 2, Budget(150, lambda _: None))


class Tight(nn.Module):
    """Each layer attains its Lipschitz constant, and the image is at an L2 distance of 0.1 from class 1."""

    def __init__(self, pooled):
        super().__init__()
        self.pooled, self.head = pooled, nn.Linear(4 if pooled else 16, 2).requires_grad_(False)
        self.head.weight[0], self.head.weight[1] = 0, F.normalize(1 + torch.rand(self.head.in_features), dim=0)
        self.head.bias.copy_(torch.tensor([0.2, 0]))

    def forward(self, x):
        x = (x - 0.5).relu()
        x = (x + x).relu()
        return self.head((F.max_pool2d(x, 2) if self.pooled else x).flatten(1))


@pytest.mark.parametrize("pooled", [False, True])
@torch.no_grad()
def test_sdp_offsets_hold_where_they_are_exact(pooled, monkeypatch):
    monkeypatch.setattr(sdp_crown, "STEPS", 60)
    image, label = torch.full((1, 1, 4, 4), 0.5), torch.tensor([0])
    model = BranchAndBound().bind(Tight(pooled), Job(image, 1))
    (crown := Relaxation(model.relus, image.double(), torch.tensor([0.10001]).double(), L2())).margins(label)
    margin = sdp_crown.sdp_margins(crown, model.lipschitz, label, 1 - label, Budget(0, lambda _: None))
    assert margin < 0 and (pooled or margin > -0.005)


def test_bounds_that_are_tightened_for_one_margin_reach_no_other(monkeypatch):
    network, image, truth = solved(1, 5, 8, 8, 3)
    proves_one, tighten, tightened = verifier.Verifier._proves_one, verifier.tighten, []

    def watched(self, shared, *rest):
        before, holds = shared.network.upper - shared.network.lower, proves_one(self, shared, *rest)
        assert torch.equal(shared.network.upper - shared.network.lower, before)
        return holds

    monkeypatch.setattr(verifier, "FIRST_DOMAINS", 0)
    monkeypatch.setattr(verifier, "tighten", lambda *given: tightened.append(given[3]) or tighten(*given))
    monkeypatch.setattr(verifier.Verifier, "_proves_one", watched)
    assert proved(BranchAndBound(math.inf), network, image, 0.999 * truth) and any(tightened)


def relaxed(radius=0.3):
    """The arguments of `reduce` for a small network."""
    network, image = perceptron(1, 5, 8, 8, 3)
    ball, label = (image.double(), torch.tensor([radius]).double(), LInf()), torch.tensor([0])
    (crown := Relaxation(trace(network.double(), ball[0]), *ball)).margins(label)
    return crown.graph, *ball, crown.bounds, label, torch.tensor([1])


def test_a_bound_that_is_nan_settles_no_neuron_and_proves_nothing():
    arguments = relaxed()
    for lower, upper in arguments[4].values():
        lower.fill_(math.nan), upper.fill_(math.nan)
    network = reduce(*arguments)
    assert network.size == 16 and bound(network, Problems.of(network, torch.tensor([16]), torch.ones(1))) < -1e300


def test_a_copy_shares_the_weights_but_not_the_bounds():
    shared = reduce(*relaxed())
    before, own = shared.rough.lower.clone(), shared.copy()
    own.tighten(torch.arange(own.size), torch.zeros(own.size).double(), own.upper[:, 0])
    assert not own.rough.lower.any() and torch.equal(shared.rough.lower, before) and (shared.lower < 0).all()
    _, matrix, transposed = own.rough.blocks[0]
    assert matrix.data_ptr() == transposed.data_ptr() == shared.rough.blocks[0].matrix.data_ptr()


@pytest.mark.parametrize("filled", [0, 0.2, 1])
def test_a_matrix_multiplies_both_ways_in_both_precisions(filled, monkeypatch):
    monkeypatch.setattr(matrices, "PACKED_VALUES", 20)
    matrix = torch.randn(9, 7).double() * (torch.rand(9, 7) < filled)
    exact = matrices.both_ways(matrix)
    assert isinstance(exact[0], matrices.Sparse) == (filled < 1)
    for dtype, pair in ((torch.float64, exact), (torch.float32, matrices.in_float32(*exact))):
        for found, expected in zip(pair, (matrix, matrix.T), strict=True):
            assert torch.equal(found @ torch.eye(expected.shape[1], dtype=dtype), expected.to(dtype))


def test_crown_reduction_and_descent_report_at_every_pass(monkeypatch):
    monkeypatch.setattr(backward, "PASS_VALUES", 1)
    with progress.listening((reports := []).append):
        arguments = relaxed()
        assert len(reports) >= 8 and not reports.clear()
        assert reduce(*arguments).size + 1 == len(reports) and not reports.clear()
        Counterexamples(*perceptron(1, 5, 3), 0, LInf(), 0, 0).attack(0.1, 1, 9)
        assert len(reports) == 9


@pytest.mark.parametrize("norm", [L2(), LInf(), L1()], ids=lambda norm: norm.name)
@pytest.mark.parametrize("radius", [0, 1e-7, 0.3, 5])
def test_the_least_value_on_a_ball_is_below_every_point_for_rows_of_any_size(norm, radius):
    images, radii = torch.tensor([-1e-6, 0, 0.1, 0.5, 1, 1 + 1e-6]).double().repeat(6, 1), torch.full((6,), radius)
    rows = torch.randn_like(images) * images.new_tensor([0, 1e-200, 1e-80, 1e-9, 1, 1e30])[:, None]
    down, up = room(images, radii := radii.double())
    least, change = norm.lowest(rows, down, up, radii)
    change = change.clamp(down, up)
    change *= (radii / norm.measure(change)).nan_to_num(0).clamp_max(1)[:, None]
    assert least[0] == 0 and (down <= 0).all() and (up >= 0).all()
    assert (least <= (rows * change).sum(1) * (1 - 1e-12) + 1e-190).all()


class Detached(nn.Sequential):
    def forward(self, x):
        return super().forward(x.detach())


@pytest.mark.parametrize("kind", [nn.Sequential, Detached])
def test_rows_of_features_are_bracketed_with_or_without_a_gradient(kind):
    network, image, truth = solved(1, 5, 8, 8, 3)
    lower, upper = bracket(BranchAndBound(math.inf, 500, 0.02), kind(*network[1:]), image.flatten(1))
    assert 0.95 * truth < lower < truth < upper


def test_every_one_of_a_thousand_classes_counts():
    network, image = perceptron(1, 5, 6, 1000)
    lower, upper = bracket(BranchAndBound(math.inf, 300, 0.02), network, image)
    assert Crown(math.inf).certify(network, image).radius <= lower < upper < 1.05 * lower


@pytest.mark.parametrize("radii", [(), (0.0, 0.5, 1.0)])
@pytest.mark.parametrize(("lead", "prediction", "radius"), [(1, 0, 1), (0, ABSTAIN, 0)], ids=["constant", "tie"])
def test_a_constant_network_is_robust_everywhere_unless_it_ties(lead, prediction, radius, radii):
    network, image = perceptron(1, 5, 6, 2)
    network[-1].weight.zero_(), network[-1].bias.copy_(torch.tensor([lead, 0]))
    found = BranchAndBound(math.inf).bind(network, Job(image, 1, radii=radii)).certify(image, 0)
    assert (found.prediction, found.radius, found.counterexamples[1]) == (prediction, radius, NOTHING)


@pytest.mark.parametrize("asked", [False, True])
def test_a_run_takes_the_modules_norm_records_counterexamples_and_resumes(asked, tmp_path, capsys):
    network, image, truth = solved(1, 5, 8, 8, 3)
    radii = [0.98 * truth, 1.05 * truth] if asked else None
    data = TensorDataset(image.repeat(2, 1, 1, 1), torch.tensor([0, 1]))

    def run():
        certifier = BranchAndBound(domains=80_000, tolerance=0.02)  # a group is then one image
        callback = CertifyAttackCallback(None, certifier=certifier, attacks={}, radii=radii, output_dir="run")
        trainer = Trainer(accelerator="cpu", devices=1, callbacks=[callback], logger=False, enable_progress_bar=False)
        trainer.test(IBPModule(network, norm=math.inf), DataLoader(data), verbose=False)
        return callback.result

    first = run()
    (right, wrong), whole = first.records, outcome("run")
    found = right.attacks["branch_and_bound"]
    assert first.summary["settings"]["certifier"]["norm"] == "inf" and not wrong.attacks
    assert found.status == "confirmed" and 0.97 * truth < right.radius < truth < found.distance <= 1.05 * truth
    assert not asked or right.radius == radii[0]
    (tmp_path / "run" / found.example).unlink()
    capsys.readouterr()
    assert run().records[1] == wrong and outcome("run") == whole and "1 of 2" in capsys.readouterr().err


def test_a_network_that_squeezes_its_logits_is_bracketed_and_attacked_on_one_image():
    class Squeezed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze()

    network, (image, label) = Squeezed(*linear()), at_distances([0.4])
    assert BranchAndBound(domains=10).certify(network, image).radius.item() == pytest.approx(0.4, rel=1e-3)
    (found,) = attack_records(network, BranchAndBound(domains=10), image, label, CAAPlus(effort=0.2))
    assert found.upper_bound == pytest.approx(0.4, rel=0.01)
