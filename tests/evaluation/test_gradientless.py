from pathlib import Path

import pytest
import torch
from torch import nn
from torch.ao import quantization

from certgap.attacks import PGD, Attack, search_ray
from certgap.errors import InputError
from certgap.runs.identity import hash_weights
from tests.evaluation.test_run import run
from tests.oracles import linear, normal

pytestmark = pytest.mark.filterwarnings("ignore")


class Before(nn.Module):
    def __init__(self, change, scale=1.0):
        super().__init__()
        self.change, self.body = change, linear(scale=scale)

    def forward(self, x):
        return self.body(self.change(x))


def int8(scale=1.0):
    network = quantization.QuantWrapper(linear(scale=scale)).eval()
    network.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(network, inplace=True)(0.5 + torch.randn(512, 1, 4, 4))
    return quantization.convert(network)


NETWORKS = {
    "quantised": int8,
    "detaches": lambda: Before(torch.Tensor.detach),
    "no_grad": lambda: Before(torch.no_grad()(lambda x: x + 0)),
    "rounds": lambda: Before(lambda x: (255 * x).round() / 255),
    "numpy": lambda: Before(lambda x: torch.from_numpy(x.numpy().copy())),
}


class Blind(Attack):
    def propose(self, victim, images, labels, radii):
        rows = torch.arange(len(images))
        for _ in range(12):
            victim.observe(images, rows, 8)
        return search_ray(victim, images, labels, (1 - 2 * labels).view(-1, 1, 1, 1) * normal(), radii + 0.1, rows)


class Late(Blind):
    def propose(self, victim, *arguments):
        super().propose(victim, *arguments)
        return PGD().propose(victim, *arguments)


@pytest.mark.parametrize("cause", NETWORKS)
def test_only_a_gradient_attack_is_refused(cause):
    network = NETWORKS[cause]()
    for attacks in (None, {"pgd": PGD()}):
        with pytest.raises(InputError, match=f"passes no gradient.*{cause}"):
            run("run", network, images=4, attacks=attacks)
    assert not Path("run").exists()
    assert run("run", network, images=4, attacks={}).summary["metrics"]["accuracy"] == 1
    assert run("run", network, images=4, attacks={"blind": Blind()}).summary["metrics"]["all_attacks"]["success"] == 1


def test_an_attack_that_asks_late_is_refused_then():
    with pytest.raises(InputError, match="passes no gradient"):
        run("run", int8(), images=2, attacks={"late": Late()})


@pytest.mark.parametrize("network", [nn.Sequential(linear(scale=1e5), nn.Softmax(1)), linear(scale=0)])
def test_a_saturated_or_constant_network_is_not_refused(network):
    assert run("run", network, images=2).summary["metrics"]["attacked"]


def test_quantised_weights_are_hashed():
    before = hash_weights(network := int8())
    layer = network.module[1]
    weight = torch.quantize_per_tensor(-layer.weight().dequantize(), 0.01, 0, torch.qint8)
    layer.set_weight_bias(weight, layer.bias())
    assert hash_weights(network) != before
