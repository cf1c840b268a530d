"""Whatever decides a run's numbers is part of its identity, and nothing else is."""

import argparse
import copy
import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from certgap.attacks import CAA, Attack, CAAPlus, caa_plus, race
from certgap.certification import Crown, Smoothing
from certgap.certification.smoothing import confidence
from certgap.errors import InputError
from certgap.evaluation.pipeline import Pipeline
from certgap.networks import Network
from certgap.runs.identity import hash_code, hash_weights
from tests.evaluation.test_run import run
from tests.oracles import linear, outcome

NETWORK = """
LIMIT, TABLE, CALLS, CACHE = 50, {"top": 60}, [], {}
def helper(x, top=70):
    return x.clamp(max=top)
class Options:
    def __init__(self):
        self.top = 80
    def set_top(self, top):
        self.top = top
class Net(nn.Module):
    top = 90
    def __init__(self):
        super().__init__()
        self.body, self.low, self.options, self.act = linear(), -50, Options(), nn.Hardtanh(-40, 40)
        self.step, self.count, self.where = lambda x: x.clamp(max=30), 0, torch.device("cpu")
        self.body.register_forward_pre_hook(lambda _, x: x[0].clamp(max=31))
        self.seen = self.act.register_forward_hook(self.note) and None
    def note(self, layer, x, y):
        self.seen = y
    @torch.autocast("cpu", enabled=False)
    def inner(self, x):
        return x.clamp(max=32)
    def forward(self, x):
        '''Classify.'''
        CALLS.append(self.seen)
        self.count += 1
        CACHE[len(x)] = self.where
        x = self.inner(self.step(helper(self.act(x)))).clamp(self.low, min(LIMIT, TABLE["top"], self.top))
        return self.body(x.clamp(max=self.options.top))  # the end
    def training_step(self, batch):
        return 123
made = Net()
"""
ATTACK = """
class Mine(Attack):
    def __init__(self, broken=False):
        self._calls = 0
    def propose(self, victim, images, labels, radii):
        self._calls += 1
        assert self._calls < 9
        return CAA(draws=50, steps=5).propose(victim, images, labels, radii)
made = Mine()
"""


def made(source, old="", new=""):
    """As in a notebook: the code has no file."""
    assert old in source
    names = {"nn": nn, "torch": torch, "linear": linear, "Attack": Attack, "CAA": CAA}
    exec(textwrap.dedent(source).replace(old, new), names)
    return names["made"]


@pytest.mark.parametrize("number", ["= 50", "60", "70", "80", "90", "-50", "-40", "30", "31", "32"])
def test_an_edit_that_no_probe_could_see_changes_the_hash(number):
    assert hash_code(made(NETWORK, number, number + "0")) != hash_code(made(NETWORK))


@pytest.mark.parametrize(
    "edit",
    [("# the end", "\n\n"), ("Classify.", "Other words."), ("123", "456"), ('device("cpu")', 'device("cuda:1")')],
)
def test_an_edit_without_effect_does_not(edit):
    assert hash_code(made(NETWORK, *edit)) == hash_code(made(NETWORK))


def test_only_the_options_that_are_read_count():
    def with_options(**options):
        (network := made(NETWORK)).options = argparse.Namespace(**options)
        return hash_code(network)

    assert with_options(top=80, local_rank=0) == with_options(top=80, local_rank=1) != with_options(top=81)


def test_running_a_network_does_not_change_its_hash():
    before = hash_code(network := made(NETWORK))
    network.eval()(torch.rand(3, 1, 4, 4))
    assert network.count == 1 and hash_code(network) == before


@pytest.mark.parametrize("edit", [("self.act(x)", "self.act(x.clamp(0, 1))"), ("-40, 40", "-400, 40")])
def test_an_edited_network_is_never_given_the_old_results(edit):
    first = run(None, made(NETWORK), images=4, attacks={})
    assert run(None, made(NETWORK), images=4, attacks={}) == first
    assert run(None, made(NETWORK, *edit), images=4, attacks={}).path != first.path
    with pytest.raises(InputError, match="other logits|the code of the network"):
        run(first.path, made(NETWORK, *edit), images=4, attacks={})


def test_the_probe_sees_a_change_under_noise_that_the_code_does_not_show(monkeypatch):
    network = nn.Sequential(nn.Hardtanh(-9, 9), *linear())
    run("run", network, images=2, attacks={})
    monkeypatch.setattr(nn.functional, "hardtanh", lambda x, *_: x.clamp(0, 1))
    with pytest.raises(InputError, match="other logits"):
        run("run", network, images=2, attacks={})


def test_an_edited_attack_is_refused_once_finished_and_starts_again_until_then():
    with pytest.raises(AssertionError):
        run("run", attacks={"mine": made(ATTACK, "9", "2")})
    for folder in ("run", "direct"):
        run(folder, attacks={"mine": made(ATTACK, "steps=5", "steps=7")})
    assert outcome("run") == outcome("direct")
    with pytest.raises(InputError, match="the code of attack 'mine'"):
        run("run", attacks={"mine": made(ATTACK)})


@pytest.mark.parametrize("name", ["surrogate", "_surrogate"])
def test_an_attacks_own_network_counts(name):
    def holding(network):
        setattr(attack := made(ATTACK), name, network)
        return hash_code(attack)

    others = [linear(), linear(scale=2), made(NETWORK), made(NETWORK, "70", "71")]
    assert len(set(map(holding, others))) == 4 and holding(linear()) == holding(others[0])


@pytest.mark.parametrize("parts", [(CAA(steps=5), CAA(steps=6)), (lambda x: x, lambda x: -x)])
def test_code_that_an_attack_holds_privately_counts(parts):
    first, second = made(ATTACK), made(ATTACK)
    first._part, second._part = parts
    assert hash_code(first) != hash_code(second)


@pytest.mark.parametrize(
    ("retuned", "named"),
    [
        ((caa_plus, "TOLERANCE", 0.005), "attack 'plus'"),
        ((race, "unit", lambda x: x), "attack 'plus'"),
        ((confidence, "clopper_pearson_lower", partial(confidence.clopper_pearson_lower)), "the certifier"),
    ],
)
def test_a_retuned_release_is_another_run(retuned, named, monkeypatch):
    run("run", images=2, attacks=(attacks := {"plus": CAAPlus(effort=0.1)}))
    monkeypatch.setattr(*retuned)
    with pytest.raises(InputError, match=f"the code of {named}"):
        run("run", images=2, attacks=attacks)


class Clamped(nn.Module):
    def __init__(self, top):
        super().__init__()
        self.top, self.body = top, linear()

    def forward(self, x):
        return self.body(x.clamp(max=self.top))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert", [torch.jit.script, torch.fx.symbolic_trace, lambda m: torch.jit.trace(m, torch.rand(2, 1, 4, 4))]
)
def test_converted_networks_are_told_apart(convert):
    first, again, other = (hash_code(convert(Clamped(top))) for top in (50.0, 50.0, 60.0))
    assert first == again != other


def hashes():
    networks = [Network("lenet5"), Network("timm/resnet18"), made(NETWORK)]
    return [*map(hash_code, [*networks, CAA(), CAAPlus()]), hash_code(Smoothing(), Pipeline), hash_code(Crown())]


def test_a_fresh_process_gives_the_hashes_of_one_that_has_worked():
    run("run", images=2)
    script = "from tests.runs.test_identity import hashes; print(*hashes())"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == hashes()


@pytest.mark.cuda
def test_the_device_is_no_part_of_the_identity():
    network = made(NETWORK)
    moved = copy.deepcopy(network).cuda()
    assert (hash_code(moved), hash_weights(moved)) == (hash_code(network), hash_weights(network))
    assert run(None, network, images=2).path == run(None, moved, images=2).path
