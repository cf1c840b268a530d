"""Each step's results are stored as they come, long attacks are cut into pieces, and what else a run notes."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from certgap.attacks import CAA, CAAPlus, CarliniWagner
from certgap.certification import IntervalBounds, Job, Smoothing
from certgap.certification.smoothing.certifier import SmoothedModel
from certgap.evaluation import cost
from certgap.evaluation.pipeline import Pipeline
from certgap.evaluation.records import Record
from certgap.execution.profiling import profile
from certgap.networks import Network
from certgap.reporting import load_run
from tests import killing
from tests.evaluation.test_run import run
from tests.oracles import at_distances, dataset, linear, outcome


@dataclass(kw_only=True)
class Counted(CAA):
    """Notes the size of each call, and is interrupted at call number `_stop`."""

    draws: int = 50
    steps: int = 5
    min_step: float | None = 0.2
    max_step: float | None = 0.5

    def propose(self, victim, images, labels, radii):
        self._sizes.append(len(images))
        if len(self._sizes) == self._stop:
            raise KeyboardInterrupt
        return super().propose(victim, images, labels, radii)


def counted(stop=None, **settings):
    attack = Counted(**settings)
    attack._sizes, attack._stop = [], stop
    return attack


@pytest.fixture(autouse=True)
def _pieces_of_five(request, monkeypatch):
    if "rule" not in request.node.name:
        monkeypatch.setattr(cost, "STEP_WORK", 0)
        monkeypatch.setattr(cost, "PIECE_WORK", 5.5 * 34 * (5 * 50 + 500))  # `linear` has 34 weights


def stopped(folder="run", count=12, stop=2, **settings):
    with pytest.raises(KeyboardInterrupt):
        run(folder, data=dataset(count), attacks={"a": counted(), "b": counted(stop)}, **settings)


@pytest.mark.parametrize("radii", [None, [0.7, 0.9]])
def test_a_stopped_group_goes_on_from_its_last_piece(radii, monkeypatch):
    certified = []
    monkeypatch.setattr("certgap.evaluation.setup.hash_code", lambda *roots: "")
    certify = SmoothedModel.certify
    monkeypatch.setattr(SmoothedModel, "certify", lambda *given: certified.append(1) or certify(*given))
    stopped(count=24, radii=radii)
    run("run", data=dataset(24), attacks=(resumed := {"a": counted(), "b": counted()}), radii=radii)
    assert len(certified) == 1
    run("whole", data=dataset(24), attacks=(whole := {"a": counted(), "b": counted()}), radii=radii)
    assert not resumed["a"]._sizes and resumed["b"]._sizes == whole["b"]._sizes[1:] and max(whole["a"]._sizes) == 5
    assert outcome("run") == outcome("whole") and not list(Path("run/.certgap/unfinished").iterdir())


def test_a_lost_example_costs_only_its_piece():
    run("run", data=dataset(12), attacks={"a": counted()})
    before = outcome("run")
    max(Path("run/examples/a").iterdir()).unlink()
    run("run", data=dataset(12), attacks={"a": (again := counted())})
    assert again._sizes == [4] and outcome("run") == before


def test_the_report_of_a_stopped_run_keeps_the_attacks_of_its_finished_groups():
    stopped(count=40, stop=9)
    assert load_run("run").attacks == ["a", "b"] and len(load_run("run").records) == 32


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        (lambda: {"seed": 1}, False),
        (lambda: {"network": linear(scale=2)}, False),
        (lambda: {"attacks": {"a": counted(), "b": counted(steps=1)}}, True),
        (lambda: {"attacks": {"a": counted()}}, True),
    ],
)
def test_a_group_in_progress_is_used_only_where_it_fits_and_refuses_nothing(change, reused):
    stopped()
    for folder in ("whole", "run"):
        settings = {"attacks": {"a": counted(), "b": counted()}} | change()
        run(folder, data=dataset(12), **settings)
    assert outcome("run") == outcome("whole") and bool(settings["attacks"]["a"]._sizes) != reused


def test_a_group_in_progress_is_not_trusted_without_its_manifest():
    stopped(stop=1)
    Path("run/run.json").unlink(), Path("run/examples").rename("elsewhere")
    for folder in ("run", "whole"):
        run(folder, data=dataset(12), attacks={}, seed=1)
    assert outcome("run") == outcome("whole")


def test_a_folder_without_the_optional_fields_takes_another_attack():
    run("run", data=dataset(4), attacks={"a": counted()})
    for name, key in (("run.json", "finder"), ("summary.json", "finder"), ("records.jsonl", "plain_prediction")):
        text = Path("run", name).read_text()
        contents = map(json.loads, text.splitlines() if name == "records.jsonl" else [text])
        Path("run", name).write_text("\n".join(json.dumps({k: c[k] for k in c if k != key}) for c in contents))
    records = run("run", data=dataset(4), attacks={"a": (old := counted()), "b": counted()}).records
    assert not old._sizes and all(list(r.attacks) == ["a", "b"] and r.plain_prediction is None for r in records)


def test_the_rule_cuts_a_long_attack_on_a_cpu_and_nothing_that_is_quick():
    images, network = torch.rand(28, 1, 28, 28), Network("lenet5")
    work = profile(network, images[:2]).multiply_adds
    assert work == 117_600 + 240_000 + 48_000 + 10_080 + 840
    records = [Record(index, 0, 0, 0.1) for index in range(28)]

    def sizes(certifier, attack):
        pipeline = Pipeline(certifier.bind(network, Job(images[:2], 1)), 10_000, 0, multiply_adds=work)
        return list(map(len, pipeline.pieces(records, images, "it", attack)))

    smoothing = Smoothing(sigma=0.5, precision="float32")
    assert sizes(smoothing, CAAPlus()) == sizes(IntervalBounds(), CarliniWagner(steps=100_000)) == [28]
    assert sum(cut := sizes(smoothing, CarliniWagner())) == 28 and max(cut) < 8
    assert cost.piece_size(100, 1500 * work, 10_000 * work, torch.device("cuda")) > 1024


@dataclass(kw_only=True)
class Endless(killing.Scripted):
    """Says that it is long, so that a group comes in several pieces in any process."""

    effort: float = 1e5
    draws: int = 300_000

    def look(self, victim, points, rows):
        return victim.observe(points.detach().requires_grad_(), rows, 50)


def test_two_processes_resume_a_killed_group_of_pieces():
    def attacks():
        return {"a": Endless(steps=10), "b": killing.Scripted(("pause", "pause"), draws=50, steps=10)}

    process = killing.start(Path("run"), 1, images=34, attacks=attacks())
    pending = Path("run/.certgap/unfinished/0.jsonl")
    while process.is_alive() and not (pending.exists() and pending.read_bytes().count(b"\n") > 32):
        process.join(0.01)
    process.kill(), process.join()
    assert not Path("run/records.jsonl").exists()
    killing.finish(Path("run"), 2, images=34, attacks=attacks())
    killing.finish(Path("whole"), 1, images=34, attacks=attacks())
    assert outcome("run") == outcome("whole")


class Uncalibrated(nn.Module):
    """Gives NaN for an image without noise whose first pixel is 0.5, and the other class in training mode."""

    def __init__(self):
        super().__init__()
        self.body = linear()

    def forward(self, x):
        logits = self.body(x) * (-1 if self.training else 1)
        return logits.masked_fill(x[:, 0, 0, :1] == 0.5, math.nan)


def test_the_plain_prediction_is_the_networks_own_in_eval_mode():
    network, data = Uncalibrated(), TensorDataset(*at_distances([0.5, -0.5, 1e-4, -1e-4, 0]))
    with torch.autocast("cpu"):  # which would round the two close ones away
        records = run("run", network, data).records
    assert [record.plain_prediction for record in records] == [1, 0, 1, 0, None] and network.training
    assert [record.prediction for record in records[:4]] == [1, 0, None, None]


def test_a_bound_certifier_records_the_plain_prediction_of_a_lone_image():
    (record,) = run("run", data=dataset(1), certifier=IntervalBounds(), attacks={}).records
    assert record.plain_prediction == 1


def test_a_subset_a_named_split_and_a_wrapped_network_are_told():
    (data := TensorDataset(torch.rand(2, 1, 28, 28), torch.zeros(2))).split = "extra"
    network, certifier = nn.Sequential(Network("ibp_small")), IntervalBounds()
    whole, part = (run(None, network, d, certifier, attacks={}).summary["tested"] for d in (data, Subset(data, [1])))
    assert (whole["dataset"], whole["split"], whole["network"]) == ("TensorDataset", "extra", "Sequential(ibp_small)")
    assert part["dataset"] == "Subset(TensorDataset)"
