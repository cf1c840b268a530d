"""What would be slow on any GPU, or fail on a Mac, counted without either."""

import math
from importlib.resources import files

import pytest
import torch
import yaml
from torch import nn

from certgap.attacks import CAAPlus
from certgap.certification import Crown, IntervalBounds, Smoothing
from certgap.lightning_modules import LipschitzModule
from certgap.networks import AOLConv2d, AOLLinear, MaxMin, Network, OrthogonalLinear
from tests.attacks.test_norms import ANY_NORM
from tests.attacks.test_oracle import ATTACKS
from tests.devices.stand_in import DEVICE, aten, stand_in
from tests.devices.test_any_device import METHODS, contested, decide_by_branching, on
from tests.oracles import at_distances, attack_records, linear


@pytest.mark.parametrize("precision", ["float32", "screened"])
def test_the_waits_of_a_certification_do_not_grow_with_its_draws(precision, monkeypatch):
    monkeypatch.setattr("certgap.execution.profiling.Profile.chunk", lambda *_: 64)
    used = []
    for samples in (2000, 40_000):
        with stand_in() as usage:
            certifier = Smoothing(samples, sigma=0.5, precision=precision)
            certifier.certify(*on(DEVICE, linear(), at_distances([0.1])[0]), seed=0)
        used.append(usage)
    assert used[1].operators.total() > 5 * used[0].operators.total() and used[1].waits == used[0].waits > 0


@pytest.mark.parametrize(
    ("certifier", "efforts"),
    [(Smoothing(300, sigma=0.5), (1, 3)), (IntervalBounds(math.inf), (0.1, 0.5))],
    ids=["L2", "L∞"],
)
def test_the_race_of_caa_plus_does_not_wait(certifier, efforts):
    used = []
    for effort in efforts:
        with stand_in() as usage:
            arguments = *on(DEVICE, linear()), certifier, *on(DEVICE, *at_distances([0.5]))
            attack_records(*arguments, CAAPlus(effort=effort))
        used.append(usage)
    assert used[1].operators.total() > 2 * used[0].operators.total() and used[1].waits < used[0].waits + 20


def test_a_crown_radius_takes_few_calls():
    with stand_in() as usage:
        Crown().certify(*on(DEVICE, Network("lenet5"), torch.rand(1, 1, 28, 28)))
    assert usage.operators.total() < 8000 and usage.waits < 140


def lacking_on_mps(operators):
    """By the table from which PyTorch's dispatcher is generated."""
    path = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    table = {entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_bytes(), yaml.CSafeLoader)}

    def has_kernel(name):
        entry = table[name]
        keys = {key.strip() for group in entry.get("dispatch", {}) for key in group.split(",")}
        if any(key == "MPS" or key.startswith("Composite") for key in keys):
            return True
        # An entry that names no backend is a composite of other operators.
        return has_kernel(entry["structured_delegate"]) if "structured_delegate" in entry else not keys

    names = (operator.name().removeprefix("aten::") for operator in operators)
    return [name for name in names if not has_kernel(name)]


def test_on_mps_branch_and_bound_proves_on_the_cpu(monkeypatch):
    with stand_in(float64=False) as usage:
        decide_by_branching(DEVICE, 2, monkeypatch)
    assert usage.operators and not lacking_on_mps(usage.operators)


def test_lipschitz_layers_train_on_mps_and_without_waiting():
    layers = AOLConv2d(1, 2, 3), MaxMin(), nn.Flatten(), OrthogonalLinear(8, 4), MaxMin(), AOLLinear(4, 2)
    module, batch = LipschitzModule(nn.Sequential(*layers)), at_distances([0.3, -0.2])
    expected = module.losses(*batch)["loss"].item(), module.validation_metrics(*batch)
    with stand_in(float64=False) as usage:
        module, batch = LipschitzModule(*on(DEVICE, module.network)), on(DEVICE, *batch)
        assert module.losses(*batch)["loss"].item() == pytest.approx(expected[0], rel=1e-4)
        waits = usage.waits
        module.losses(*batch)["loss"].backward()
        assert usage.waits == waits
        assert module.validation_metrics(*batch)["val/accuracy"].item() == expected[1]["val/accuracy"]
    assert not lacking_on_mps(usage.operators)


def test_the_mps_path_needs_no_float64_and_no_missing_kernel():
    network, images = contested()
    labels = network(images).argmax(1)
    network[-1].bias.data[labels] += 0.05
    with stand_in(float64=False) as usage:
        network, images, labels = on(DEVICE, network, images, network(images).argmax(1))
        attacked = 0
        for certifier, kinds, radii in (
            (Smoothing(100, sigma=0.05), ATTACKS, ()),
            (IntervalBounds(), ATTACKS, ()),
            (IntervalBounds(math.inf), ANY_NORM, (0.5,)),
        ):
            for kind in kinds:
                attack = CAAPlus(effort=0.1) if kind is CAAPlus else kind(steps=3, draws=80, refine=True)
                attacked += bool(attack_records(network, certifier, images, labels, attack, 100, radii))
        Crown().certify(*on(DEVICE, linear(), at_distances([0.3])[0]))
        for name, shape in (("torchvision/resnet18", (1, 28, 28)), ("cifar_resnet20", (3, 8, 8))):
            Smoothing(20, sigma=0.5).certify(*on(DEVICE, Network(name, 10, shape[0]), torch.rand(1, *shape)))
        for make in METHODS.values():
            module = make(network).to(DEVICE)
            module.losses(images, labels)["loss"].backward()
            module.validation_metrics(images, labels)
    assert attacked == 2 * len(ATTACKS) + len(ANY_NORM)
    assert lacking_on_mps([*usage.operators, aten.special_ndtri.default]) == ["special_ndtri"]
