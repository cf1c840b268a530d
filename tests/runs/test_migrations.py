"""Run folders and checkpoints of each format open whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from certgap.evaluation.tested import Tested
from certgap.lightning_modules import GaussianNoiseModule, checkpoint
from certgap.reporting import load_run
from certgap.runs.folder import RunFolder
from tests.evaluation.test_radii import run

FIXTURES = Path(__file__).parents[1] / "fixtures"


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_opens_whole_and_is_not_rewritten(version, cli):
    before = files(shutil.copytree(FIXTURES / f"run-format-{version}", "old"))
    opened, stored = load_run("old"), json.loads(Path("old/summary.json").read_text())
    assert stored["format_version"] == version and opened.metrics == stored["metrics"]
    assert opened.complete and len(opened.gallery) == 2 and not opened.alerts
    cli("report", "old", "--export", "out")
    assert files("old") == before


def test_format_1_gains_the_fields_of_a_new_run():
    old, new = load_run(FIXTURES / "run-format-1"), run().summary
    assert old.stated == {"norm": "L2", "error": 0.005, "subject": "the smoothed classifier", "noisy": True}
    assert old.manifest["format_version"] == new["format_version"] and old.manifest["tested"] == vars(Tested())
    assert old.settings.keys() == new["settings"].keys() and old.stated.keys() == new["guarantee"].keys()
    assert old.records[0].draws is old.records[0].attacks["caa_plus"].queries is old.settings["radii"] is None


@pytest.mark.parametrize(
    ("certifier", "radius", "norm", "error"),
    [
        ({"class": "Crown", "norm": "inf"}, "0.003922", "L∞", 0),
        ({"class": "IntervalBounds", "norm": 2.0}, "0.25", "L2", 0),
        ({"class": "NormInItsClass", "alpha": 0.5}, "0.003922", "L∞", None),
    ],
)
def test_the_guarantee_of_other_certifiers_of_format_1(certifier, radius, norm, error):
    shutil.copytree(FIXTURES / "run-format-1", "old")
    for path in (Path("old/run.json"), Path("old/summary.json")):
        content = json.loads(path.read_text())
        content["settings"]["certifier"] = certifier
        content.get("metrics", {})["certified_accuracy"] = {radius: 1.0}
        path.write_text(json.dumps(content))
    assert load_run("old").stated == {"norm": norm, "error": error, "subject": "the network", "noisy": False}


def test_a_folder_that_is_set_aside_keeps_its_format():
    shutil.copytree(FIXTURES / "run-format-1", "old")
    assert files(RunFolder(Path("old")).set_aside()) == files(FIXTURES / "run-format-1")


def test_checkpoints_of_each_format_open():
    paths = [FIXTURES / f"checkpoint-format-{version}.ckpt" for version in (1, 2)]
    contents = [torch.load(path) for path in paths]
    assert [content["certgap"]["format"] for content in contents] == [1, 2]
    old, new = map(checkpoint.description, contents)
    assert old.keys() == new.keys() == checkpoint.describe("Module", *[None] * 5).keys()
    for path, content, seed in zip(paths, contents, (None, 7), strict=True):
        module = GaussianNoiseModule.load_from_checkpoint(path)
        assert module.training_seed == seed and module.sigma == 0.25
        assert all(torch.equal(value, content["state_dict"][key]) for key, value in module.state_dict().items())
