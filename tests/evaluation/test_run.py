"""Resuming, adding to and protecting a run folder."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from torch import nn
from torch.utils.data import TensorDataset

from certgap.attacks import CAA, PGD, Attack, CAAPlus
from certgap.certification import Smoothing
from certgap.errors import InputError
from certgap.evaluation.run import Settings, evaluate
from certgap.reporting import load_run
from tests.oracles import dataset, linear, outcome

CAA_ONLY = {"caa": CAA(draws=100, steps=15)}


def run(folder, network=None, data=None, certifier=None, **settings):
    """70 images make three groups, the last one short."""
    settings = {"images": None, "attacks": CAA_ONLY, "judge_samples": 500, "output_dir": folder} | settings
    return evaluate(
        network or linear(),
        data or dataset(70),
        certifier or Smoothing(300, sigma=0.5),
        Settings(**settings),
        progress_bar=False,
    )


class Failing(Attack):
    """Raises at its second group, until it is mended."""

    def __init__(self, error=None):
        self._error, self._calls = error, 0

    def propose(self, victim, images, labels, radii):
        self._calls += 1
        if self._error and self._calls == 2:
            raise self._error
        return CAA_ONLY["caa"].propose(victim, images, labels, radii)


def test_a_failed_run_is_incomplete_and_resumes_with_only_what_is_missing(capsys):
    with pytest.raises(ZeroDivisionError):
        run("broken", attacks={"caa": Failing(ZeroDivisionError())})
    assert not Path("broken/summary.json").exists() and "32 of 70" in load_run("broken").alerts[0]
    run("broken", attacks={"caa": (mended := Failing())})
    assert mended._calls == 2 and "38 of 70 images have work left" in capsys.readouterr().err
    run("whole")
    assert outcome("broken") == outcome("whole")


def test_a_torn_line_and_a_half_written_example_are_redone():
    run("whole")
    shutil.copytree("whole", "torn")
    records, example = Path("torn/records.jsonl"), min(Path("torn/examples/caa").iterdir())
    records.write_bytes(records.read_bytes()[:-30])
    example.write_bytes(example.read_bytes()[:150])
    assert not load_run("torn").complete
    run("torn")
    assert outcome("torn") == outcome("whole")


def test_adding_an_attack_runs_only_that_attack_and_leaving_one_out_loses_nothing():
    both = CAA_ONLY | {"plus": CAAPlus(effort=0.1)}
    before, after = run("grown").records, run("grown", attacks=both).records
    assert [(r.seconds, r.attacks.get("caa")) for r in after] == [(r.seconds, r.attacks.get("caa")) for r in before]
    run("direct", attacks=both)
    assert outcome("grown") == outcome("direct")
    assert run("grown", attacks={}).records == after


def test_a_half_added_attack_does_not_bias_the_report():
    data = dataset(70)
    data.tensors[1][60:] = 1 - data.tensors[1][60:]
    metrics = run("run", data=data).summary["metrics"]
    with pytest.raises(ZeroDivisionError):
        run("run", data=data, attacks={"more": Failing(ZeroDivisionError())})
    assert load_run("run").metrics == metrics and "unfinished attack more" in load_run("run").alerts[0]


def test_sigterm_during_the_set_up_stops_the_run():
    class Terminating(TensorDataset):
        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        run("run", data=Terminating(*dataset().tensors))


def test_the_default_folder_follows_what_determines_the_results():
    first, again, other = (run(None, attacks={}, seed=seed) for seed in (0, 0, 1))
    assert first.path == again.path != other.path and first.records == again.records


class Rescaled(nn.Sequential):
    def forward(self, x):
        return super().forward(2 * x - 0.5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"network": linear(scale=2)}, "other weights"),
        ({"network": Rescaled(*linear())}, "other logits"),
        ({"data": dataset(71), "indices": range(4)}, "other images"),
        ({"certifier": Smoothing(300, sigma=0.25)}, "certifier.sigma was 0.5, and is now 0.25"),
        ({"certifier": Smoothing(300, bound="cohen", sigma=0.5)}, "certifier.bound"),
        ({"seed": 1}, "seed"),
        ({"judge_samples": 600}, "judge_samples"),
        ({"attacks": {"caa": CAA(draws=100, steps=16)}}, "attacks.caa.steps"),
        ({"attacks": {"caa": PGD()}}, "attacks.caa.class"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_touched(change, named):
    run("run", images=4)
    before = outcome("run")
    with pytest.raises(InputError, match=named):
        run("run", **{"images": 4} | change)
    assert outcome("run") == before


@pytest.mark.parametrize("name", ["records.jsonl", "summary.json", "run.json", "report.html", "examples"])
def test_someone_elses_files_are_left_alone(name):
    Path("theirs").mkdir()
    Path("theirs", name).write_text("mine")
    with pytest.raises(InputError, match=name):
        run("theirs")
    assert len(list(Path("theirs").iterdir())) == 1 and Path("theirs", name).read_text() == "mine"


def test_a_second_live_run_is_refused():
    class Intruder(Attack):
        def propose(self, victim, images, labels, radii):
            run("busy")

    with pytest.raises(InputError, match="another live run"):
        run("busy", attacks={"intruder": Intruder()})


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_stops_taking_writes_loses_nothing(code, monkeypatch):
    def fsync(_):
        if Path("run/records.jsonl").exists() and len(Path("run/records.jsonl").read_text().splitlines()) > 32:
            raise OSError(code, os.strerror(code))

    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match=f"cannot write to run: {os.strerror(code)}.*resume"),
    ):
        patch.setattr(os, "fsync", fsync)
        run("run")
    assert not load_run("run").complete
    run("run")
    run("whole")
    assert outcome("run") == outcome("whole")


def test_any_attack_name_stays_inside_the_folder():
    result = run("run", images=2, attacks={"../../up": CAA(), "..": CAA()})
    assert all(
        (result.path / a.example).resolve().parents[1] == Path("run/examples").resolve()
        for a in result.records[0].attacks.values()
    )


@pytest.mark.parametrize("name", ["run.json", "summary.json"])
def test_a_newer_format_is_refused_by_name(name):
    path = run("run", images=2).path / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    for opener in (lambda: run("run", images=2), lambda: load_run("run")):
        with pytest.raises(InputError, match="format version 99"):
            opener()


def test_a_run_folder_without_a_record_of_its_code_opens_and_is_set_aside_by_a_new_run(capsys):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-format-1", "old")
    stored, before = json.loads(Path("old/summary.json").read_text())["metrics"], outcome("old")
    with pytest.raises(InputError, match="seed"):
        run("old", data=dataset(2), seed=1)
    opened = load_run("old")
    assert opened.complete and opened.metrics == stored and len(opened.gallery) == 2 and not opened.alerts
    for folder in ("old", "fresh", "old"):
        run(folder, data=dataset(2), attacks={"caa_plus": CAAPlus()})
    assert "kept in old/superseded-1" in (said := capsys.readouterr().err) and said.count("nothing to do") == 1
    assert outcome("old") == outcome("fresh") != before == outcome("old/superseded-1")
    assert load_run("old/superseded-1").complete


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [cut, lambda path: path.write_text('{"format_version": 1}'), Path.unlink])
@pytest.mark.parametrize("name", ["run.json", "summary.json", "gallery.npz"])
def test_a_damaged_file_is_rebuilt_without_new_work(name, damage):
    whole = run("run", images=4, attacks=None)
    content = Path("run", name).read_bytes()
    damage(Path("run", name))
    opened = load_run("run")
    assert opened.metrics == whole.summary["metrics"]
    if damage is not Path.unlink:
        assert opened.complete
        assert any("gallery.npz is damaged" in alert for alert in opened.alerts) == (name == "gallery.npz")
    assert run("run", images=4, attacks=None) == whole and len(load_run("run").gallery) == 4
    assert name == "gallery.npz" or Path("run", name).read_bytes() == content


def test_a_manifest_that_cannot_be_rebuilt_is_named_with_the_remedy():
    run("run", images=2)
    cut(Path("run/run.json")), cut(Path("run/summary.json"))
    for opener in (lambda: run("run", images=2), lambda: load_run("run")):
        with pytest.raises(InputError, match="run.json is damaged.*another output_dir"):
            opener()


@pytest.mark.parametrize("url", ["memory://runs", Path("s3://bucket/runs"), "simplecache::memory://runs"])
def test_a_remote_folder_is_refused(url):
    with pytest.raises(InputError, match="output_dir is the URL"):
        run(url)
    with pytest.raises(InputError, match="root is the URL"):
        evaluate(linear(), dataset(), Smoothing(sigma=0.5), root=url)
    assert not list(Path().iterdir())
