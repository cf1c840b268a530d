"""The usual table from the command line, and the record of what was tested."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from certgap.networks import Network
from certgap.runs.redaction import command_line
from tests.cli.test_commands import last_checkpoint, summary


def test_the_usual_table_and_what_it_is_about(cli, refused, mnist_root, monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "s3cr3t-value")
    common = ["--config=mnist-ibp-linf", f"--data.root={mnist_root}"]
    first = last_checkpoint(cli("fit", *common, "--seed_everything=7", "--trainer.max_epochs=1"))
    path = last_checkpoint(cli("fit", *common, "--trainer.max_epochs=2", "--ckpt_path", first))
    test = ["test", *common, "--ckpt_path", path, "--evaluation.images=4", "--evaluation.output_dir=out"]
    assert "above 1" in refused(*test, "--evaluation.radii=[8]")
    assert "each of radii" in refused(*test, "--evaluation.radii=[eight]")
    test += ["--evaluation.radii", "[0.1, 8/255]"]
    lines = [line.split() for line in cli(*test, "--trainer.default_root_dir=s3cr3t-value").splitlines()]
    start = lines.index(["L∞", "radius", "8/255", "0.1"])
    assert [line[0] for line in lines[start + 2 : start + 5]] == ["clean", "certified", "accuracy"]
    assert summary()["settings"]["radii"] == [8 / 255, 0.1] and list(summary()["settings"]["attacks"]) == ["caa_plus"]
    tested = summary()["tested"]
    assert tested.pop("hyperparameters")["kappa"] == 0 and len(tested.pop("split_sha256")) == 64
    assert tested == {
        "dataset": "MNISTDataModule",
        "split": "test",
        "network": "ibp_small",
        "method": "IBPModule",
        "epsilon": 0.1,
        "training_seed": 7,
        "checkpoint": path,
        "command": shlex.join(["certgap", *test, "--trainer.default_root_dir=***"]),
    }
    assert not any(b"s3cr3t" in file.read_bytes() for file in Path("out").glob("*.*") if file.is_file())


def test_what_was_tested_is_no_part_of_the_identity(cli, mnist_root):
    torch.save(Network("ibp_small").body.state_dict(), "a.pt")
    Path("b.pt").write_bytes(Path("a.pt").read_bytes())
    test = ["test", "--config=mnist-ibp-l2", f"--data.root={mnist_root}", "--evaluation.images=1"]
    for weights, epsilon in (("a.pt", 0.3), ("b.pt", 0.15)):
        cli(*test, "--evaluation.attacks={}", f"--model.network.weights={weights}", f"--model.epsilon={epsilon}")
    (found,) = (json.loads(path.read_text()) for path in Path("runs").rglob("summary.json"))
    assert found["tested"]["checkpoint"] == "b.pt" and "0.15" in found["metrics"]["certified_accuracy"]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (["--trainer.logger.api_key", "abc", "--seed", "1"], ["--trainer.logger.api_key", "***", "--seed", "1"]),
        (['--data.headers={"Authorization": "Bearer abc"}'], ["--data.headers=***"]),
        (["--data.hf_token=abc", "test"], ["--data.hf_token=***", "test"]),
        (['--trainer.logger={"init_args": {"password": "abc"}}'], ["--trainer.logger=***"]),
        (["--uri", "https://me:abc@example.invalid/x?sig=abc"], ["--uri", "https://***@example.invalid/x?***"]),
        (["--data.root", "keyboards/tokens", "--x="], ["--data.root", "keyboards/tokens", "--x="]),
    ],
)
def test_a_recorded_command_has_no_secrets(given, kept):
    assert shlex.split(command_line(given)) == kept
