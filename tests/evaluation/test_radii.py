"""Runs that decide given radii, and the radii of those that are given none."""

import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from certgap.attacks import Attack, Proposals
from certgap.certification import Certifier, IntervalBounds, Smoothing
from certgap.errors import InputError
from certgap.evaluation.radii import Scale
from certgap.evaluation.records import AttackRecord, Record
from certgap.evaluation.run import Settings, evaluate
from certgap.evaluation.summary import summarise
from certgap.geometry import as_norm, each
from certgap.reporting import Run, console_summary, load_run, tables
from tests.norms import L1
from tests.oracles import dataset, linear, normal, outcome

#: The L∞ distances of `dataset(12)` are 0.05, 0.0625, ... 0.1875.
RADII = [0.11, "16/100"]


@dataclass
class Step(Attack):
    """Goes so far toward the boundary of `linear`, in any norm."""

    length: float

    def check_norm(self, norm):
        pass

    def propose(self, victim, images, labels, radii):
        direction = victim.norm.steepest(each(1 - 2 * labels, images) * normal())
        return Proposals((images + self.length * direction).clamp(0, 1), 1 - labels)


BOTH = {"short": Step(0.07), "long": Step(0.13)}


def run(folder="run", certifier=None, count=12, **settings):
    settings = Settings(**{"images": None, "attacks": BOTH, "output_dir": folder, "radii": RADII} | settings)
    return evaluate(linear(), dataset(count), certifier or IntervalBounds(math.inf), settings, progress_bar=False)


def test_an_image_is_attacked_only_while_a_radius_is_undecided():
    result = run()
    assert [record.radius for record in result.records] == [0] * 5 + [0.11] * 4 + [0.16] * 3
    assert [list(record.attacks) for record in result.records] == [["short"]] * 2 + [["short", "long"]] * 7 + [[]] * 3
    metrics = result.summary["metrics"]
    assert metrics["certified_accuracy"] == {"0.11": 7 / 12, "0.16": 3 / 12}
    assert metrics["accuracy_under_attack"] == {"0.11": 10 / 12, "0.16": 5 / 12}
    assert [metrics["accuracy"], metrics["attacked"], metrics["attacks"]["long"]["attacked"]] == [1, 9, 7]
    assert load_run("run").complete and load_run("run").metrics == metrics


def test_a_radius_is_decided_at_the_certificate_and_at_the_example():
    record = Record(0, 0, 0, 0.1, attacks={"a": AttackRecord("confirmed", 0.3), "b": AttackRecord("unconfirmed", 0.15)})
    assert [record.lacks("c", [at]) for at in (0, 0.1, 0.2, 0.3)] == [False, False, True, False]


@pytest.mark.parametrize(("norm", "at"), [(math.inf, 0.1), (math.inf, 32 / 255), (2, 0.7), (2, 0.5)])
def test_an_example_that_float32_puts_on_an_asked_radius_counts_there(norm, at):
    result = run(certifier=IntervalBounds(norm), attacks={"a": Step(at)}, radii=[at], count=40)
    found = {record.index: closest[1] for record in result.records if (closest := record.closest())}
    assert found and all(at - 1e-6 < attack.distance <= at for attack in found.values())
    assert result.summary["metrics"]["accuracy_under_attack"] == {f"{at:.4g}": (40 - len(found)) / 40}
    for index, attack in found.items():
        offset = torch.from_numpy(np.load(result.path / attack.example)).double() - dataset(40)[index][0]
        assert as_norm(norm).measure(offset[None]).item() == attack.distance


def test_an_example_just_past_an_asked_radius_does_not_count_there():
    result = run(attacks={"a": Step(0.11001)}, radii=[0.11])
    assert result.records[0].closest() and result.summary["metrics"]["accuracy_under_attack"] == {"0.11": 1}


@pytest.mark.parametrize("certifier", [IntervalBounds(math.inf), Smoothing(300, sigma=0.1)])
def test_what_needs_a_search_is_missing_everywhere(certifier, cli):
    metrics = run(certifier=certifier, attacks={"a": Step(0.13), "b": Step(0.6)}, count=40, radii=[0.11, 0.2])
    metrics = metrics.summary["metrics"]
    told = [{key for key, value in part.items() if value is not None} for part in (metrics, metrics["attacks"]["b"])]
    assert not told[0] & {"acr", "median_radius", "at_ceiling"} and metrics["attacks"]["b"]["ratio_to"] == {"a": None}
    assert told[1] == {"alarms", "attacked", "seconds", "draws", "ratio_to"}
    assert set(metrics["all_attacks"].values()) == {None, 0}
    cli("report", "run", "--export", "out")
    for text in (console_summary(load_run("run")), re.sub("data:[^ ]*", "", Path("report.html").read_text())):
        assert "clean" in text and not any(word in text for word in ("ACR", "r50", "%-C", "No example", "gaps"))
    exported = {path.stem for path in Path("out/run").iterdir()}
    assert exported == {"answer", "gap", "accuracy", "attacks", "certification"} and not list(
        Path("out").rglob("*.tsv")
    )


def test_beside_a_run_without_radii_the_cells_are_empty():
    run("asked"), run("searched", radii=None)
    table = tables.certification_table([load_run("asked"), load_run("searched")])
    assert [row[table.header.index("ACR")] for row in table.rows] == ["–", "0.118"]


def test_resuming_and_adding_an_attack_cope_with_skipped_images(capsys):
    run("whole", count=300), run("grown", count=300, attacks={"short": BOTH["short"]}), run("grown", count=300)
    assert outcome("grown") == outcome("whole")
    shutil.copytree("whole", "torn")
    Path("torn/examples/short/0.npy").write_bytes(b"")
    lines = Path("torn/records.jsonl").read_text().splitlines(keepends=True)
    Path("torn/records.jsonl").write_text("".join(lines[:140] + lines[141:]))
    assert not load_run("torn").complete and load_run("torn").attacks == list(BOTH)
    run("torn", count=300)
    assert outcome("torn") == outcome("whole")
    capsys.readouterr()
    run("torn", count=300, attacks={})
    assert "nothing to do" in capsys.readouterr().err


def test_an_attack_that_no_image_needs_leaves_a_complete_run(cli):
    assert run(radii=[0.01]).summary["metrics"]["attacked"] == 0
    cli("report", "run", "--export", "out")
    assert load_run("run").attacks == list(BOTH) and "nan" not in console_summary(load_run("run"))


def test_radii_are_part_of_the_identity_however_they_are_spelt():
    first, same, other = (run(None, radii=r, attacks={}).path for r in (["8/255", 0.1], [0.1, 8 / 255, "0.1"], [0.1]))
    assert first == same != other
    with pytest.raises(InputError, match="radii was"):
        run(first, radii=None)


@pytest.mark.parametrize(
    ("radii", "cause"),
    [
        ([1.5], "above 1, the largest L∞ radius"),
        (0.1, "must be a list"),
        ("8/255", "must be a list"),
        ([], "number of radii"),
        *(([bad], "each of radii") for bad in (-0.1, math.nan, "inf", "1/0", "1/", "eight", True, None)),
    ],
)
def test_bad_radii_are_refused_before_anything_is_written(radii, cause):
    with pytest.raises(InputError, match=cause):
        run(radii=radii)
    assert not Path("run").exists()


def test_close_radii_keep_their_own_names():
    assert list(Scale(asked=(0.1, 0.100001, 8 / 25.5)).radii()) == ["0.1", "0.100001", "0.3137"]


@pytest.mark.parametrize(("norm", "largest"), [("L2", 0.004), ("L2", 0.9), ("L2", 27), ("L∞", 0.0007), ("L∞", 0.45)])
def test_without_radii_the_columns_span_the_results_and_hold_epsilon(norm, largest):
    records = [Record(n, 0, 0, largest * n / 10) for n in range(1, 11)]
    manifest = {"settings": {"radii": None}, "guarantee": {"norm": norm}, "tested": {"epsilon": 0.15}}
    table = tables.accuracy_table(Run("run", Path(), records, manifest))
    assert "0.15" in table.header and table.rows[0][-1] == "0.0%" and len(set(table.rows[0][1:])) >= 4
    assert {"0", "0.1", "0.3"} <= summarise(records, [], Scale(norm))["certified_accuracy"].keys()


@dataclass(frozen=True)
class Own(Certifier):
    """Its fields are named like those of smoothing."""

    alpha: float = 0.5
    sigma: float = 0.5
    norm = math.inf

    def bind(self, network, job):
        return IntervalBounds(self.norm).bind(network, job)


@pytest.mark.parametrize(
    ("certifier", "norm", "error"),
    [(Own(), "L∞", None), (IntervalBounds(L1()), "L1", 0), (Smoothing(300, sigma=0.5), "L2", 0.005)],
)
def test_the_run_records_the_stated_guarantee(certifier, norm, error):
    result = run(certifier=certifier, radii=None, attacks={"step": Step(0.25)})
    stated, opened = json.loads(Path("run/run.json").read_text())["guarantee"], load_run("run")
    assert (stated["norm"], stated["error"], stated["noisy"]) == (norm, error, norm == "L2")
    assert f"{norm} radius" in console_summary(opened) and ("smoothed" in opened.guarantee) == (norm == "L2")
    assert ("does not state" in opened.guarantee) == (error is None)
    assert result.records[0].attacks["step"].distance == pytest.approx(0.25)


def test_an_attack_is_refused_by_the_guarantee():
    class InL2(Step):
        check_norm = Attack.check_norm

    with pytest.raises(InputError, match="InL2 is an L2 attack, and the certificates are in L∞"):
        run(certifier=Own(), attacks={"a": InL2(0.1)})
    (misjudging := Step(0.1)).sigma = 0.3
    with pytest.raises(InputError, match="Own uses no noise"):
        run(certifier=Own(), attacks={"a": misjudging})
