import json
import os
import signal
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch
import yaml

from certgap.cli.arguments import read_config
from certgap.lightning_modules import GaussianNoiseModule
from certgap.networks import lenet, lenet5
from tests import fake_data

CONFIGS = sorted(
    path.name.removesuffix(".yaml") for path in files("certgap.configs").iterdir() if path.name.endswith(".yaml")
)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-format-1.ckpt"
FEW_DRAWS = [
    "--evaluation.certifier=Smoothing",
    "--evaluation.certifier.samples=12",
    "--evaluation.certifier.selection_samples=2",
]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def last_checkpoint(output):
    return output.rpartition("Checkpoint: ")[2].strip()


@pytest.fixture
def trained(mnist_root, tmp_path_factory, cli, _cache={}):  # noqa: B006
    """The arguments that test a LeNet-5 which has learnt the fake digits."""
    if not _cache:
        data, root = ["--data=MNISTDataModule", f"--data.root={mnist_root}"], tmp_path_factory.mktemp("trained")
        output = cli(
            "fit",
            "--config=mnist-lenet5-0.5",
            *data,
            "--data.batch_size=8",
            f"--trainer.default_root_dir={root}",
            "--trainer.max_epochs=20",
            "--trainer.check_val_every_n_epoch=20",
        )
        _cache["line"] = [
            *data,
            "--evaluation.images=2",
            "--evaluation.output_dir=out",
            "--ckpt_path",
            last_checkpoint(output),
        ]
    return _cache["line"]


@pytest.mark.parametrize("name", [name for name in CONFIGS if "model" in read_config(name)])
def test_every_config_trains_and_tests(name, cli, mnist_root, tmp_path, monkeypatch):
    kind = read_config(name)["data"]["class_path"]
    root = {
        "MNISTDataModule": lambda: mnist_root,
        "CIFAR10DataModule": lambda: fake_data.cifar10(tmp_path, monkeypatch),
    }
    common = [f"--config={name}", f"--data.root={root.get(kind, lambda: fake_data.class_folders(tmp_path))()}"]
    common += ["--data.batch_size=8", "--data.num_workers=0", "--data.validation_size=1"]
    common += ["--data.size=16", "--data.resize=16"] * (kind == "ImageNetDataModule")
    if wide := {"cnn7": 2, "aol": 24}.get(read_config(name)["model"]["init_args"]["network"]["init_args"]["name"]):
        common.append(f"--model.network.width={wide}")
    if "denoiser" in name:
        torch.save(lenet().state_dict(), "clean.pt")
        common.append("--model.network.weights=clean.pt")
    output = cli(
        "fit",
        *common,
        "--trainer.max_epochs=1",
        "--trainer.limit_train_batches=1",
        "--trainer.check_val_every_n_epoch=1",
    )
    # Its own attacks run in the tests of the two configs below. Here they would take minutes on a ResNet.
    evaluation = [
        "--evaluation.images=1",
        "--evaluation.output_dir=out",
        "--evaluation.attacks={}",
        *FEW_DRAWS * ("sigma" in read_config(name)["model"]["init_args"]),
        *["--evaluation.certifier=IntervalBounds"] * ("radii" in read_config(name)["evaluation"]),
    ]
    cli("test", *common, *evaluation, "--ckpt_path", last_checkpoint(output))
    assert summary()["metrics"]["images"] == 1 and summary()["settings"]["attacks"] == {}


@pytest.mark.parametrize("name", [name for name in CONFIGS if "model" not in read_config(name)])
def test_every_config_of_attacks_runs(name, cli, trained):
    config = read_config(name)
    for attack in config["evaluation"]["attacks"].values():
        special = {"CAAPlus": {"effort": 0.05}, "QueryAttack": {"queries": 10}}
        cheap = special.get(attack["class_path"], {"steps": 2, "draws": 8})
        attack["init_args"] = attack.get("init_args", {}) | cheap
    Path("cheap.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    cli("test", "--config=cheap.yaml", *trained, *FEW_DRAWS, "--evaluation.judge_samples=50")
    assert (
        list(summary()["metrics"]["attacks"]) == list(config["evaluation"]["attacks"])
        and summary()["metrics"]["attacked"] == 2
    )


def test_a_checkpoint_needs_only_data_and_evaluation_settings(cli, trained):
    assert "Results: out" in cli("test", *trained)
    assert summary()["settings"]["certifier"]["sigma"] == 0.5
    assert summary()["metrics"]["attacks"]["caa_plus"]["success"] == 1
    assert "val/acr" in cli("validate", *trained)


@pytest.mark.parametrize(("option", "shown"), [("--trainer.devices=1", True), ("--trainer.barebones=true", False)])
def test_the_progress_bar_reaches_a_log_unless_it_is_off(option, shown, cli, trained):
    assert ("Validation DataLoader" in cli("validate", *trained, option)) == shown


def test_a_given_sigma_is_honoured(cli, trained):
    assert "trained with 0.5" in cli("test", "--model.sigma", "2.5e-1", *trained, *FEW_DRAWS, "--evaluation.attacks={}")
    assert summary()["settings"]["certifier"]["sigma"] == 0.25


def test_foreign_weights(cli, trained):
    torch.save({"net": lenet5().state_dict()}, "theirs.pth")
    network = [
        "--model.network=Network",
        "--model.network.name=lenet5",
        "--model.network.weights=theirs.pth",
        "--model.network.preset=macer",
    ]
    output = cli(
        "test",
        "--model=GaussianNoiseModule",
        "--model.sigma=0.5",
        *network,
        *trained[:-2],
        *FEW_DRAWS,
        "--evaluation.images=20",
        "--evaluation.attacks={}",
    )
    assert "near chance" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_windows_saves_it(encoding, cli, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "# résumé\r\nevaluation:\r\n  output_dir: ~/mes résultats\r\n  attacks: {}\r\n  certifier:\r\n"
    text += "    class_path: Smoothing\r\n    init_args:\r\n      alpha: 1e-3\r\n      samples: 1e2\r\n"
    Path("mon réglage.yaml").write_bytes(text.encode(encoding))
    cli("test", *trained, "--config", "~/mon réglage.yaml")
    assert [summary("mes résultats")["settings"]["certifier"][key] for key in ("alpha", "samples")] == [0.001, 100]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model.sigma=0"], "sigma must be"),
        (["--evaluation.certifier=Smoothing", "--evaluation.certifier.alpha=2"], "alpha must lie"),
        (["--evaluation.certifier=Smoothing", "--evaluation.certifier.samples=3"], "too few"),
        (["--model.sigma=1", "--evaluation.certifier=Smoothing", "--evaluation.certifier.sigma=2"], "give one"),
        (["--model.network.std=[0.1]"], "checkpoint's weights need [1.0]"),
        (["--trainer.strategy=dpp"], "dpp"),
        (["--trainer.precision=bf16-true"], "round the weights"),
        (["--evaluation.images=100000000000"], "10,000,000"),
        (["--data.root=nowhere", "--data.download=false"], "data root nowhere"),
        (["--ckpt_path=none.ckpt"], "none.ckpt does not exist"),
        (["--ckpt_path=cut.ckpt"], "truncated"),
        (["--ckpt_path=code.ckpt"], "could run code"),
        (["--ckpt_path=newer.ckpt"], "format version 3"),
        (["--model.network.name=lenet"], "does not fit"),
        (["--config=none.yaml"], "none.yaml does not exist"),
        (["--config=misspelt.yaml"], "imagez"),
        (["--config=deep.yaml"], "samplez"),
        (["--config=twice.yaml"], "'seed' is given twice"),
        (["--config=bomb.yaml"], "limit"),
        (["--config=big.yaml"], "limit"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, refused, trained):
    Path("cut.ckpt").write_bytes(FIXTURE.read_bytes()[:3000])
    torch.save({"state_dict": Payload()}, "code.ckpt")
    torch.save({"state_dict": {}, "certgap": {"format": 3}}, "newer.ckpt")
    Path("misspelt.yaml").write_text("evaluation: {imagez: 3}")
    Path("deep.yaml").write_text("evaluation: {certifier: {class_path: Smoothing, init_args: {samplez: 3}}}")
    Path("twice.yaml").write_text("evaluation:\n  seed: 1\n  seed: 2")
    Path("bomb.yaml").write_text("a: &a [*a, *a]")
    Path("big.yaml").write_bytes(b"#" * 10_000_001)
    line = refused("test", *trained, *arguments)
    assert cause in line and len(line) < 400 and not Path("ran").exists() and not Path("out").exists()


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("--model.network.classes=3", "out of range"), ("--model.network.name=timm/test_vit", "cannot read images")],
)
def test_a_network_that_does_not_suit_the_training_data_is_refused(argument, cause, refused, mnist_root):
    assert cause in refused("fit", "--config=mnist-lenet5-0.5", f"--data.root={mnist_root}", argument)


def test_a_terminated_training_has_a_failing_status(cli, mnist_root, monkeypatch):
    monkeypatch.setattr(GaussianNoiseModule, "on_train_start", lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        cli("fit", "--config=mnist-lenet5-0.5", f"--data.root={mnist_root}")


def test_untrained_weights_are_refused(refused, mnist_root):
    assert "untrained" in refused("test", "--config=mnist-lenet5-0.5", f"--data.root={mnist_root}")


def test_a_checkpoint_of_format_1_opens(cli, trained):
    cli("test", *trained, f"--ckpt_path={FIXTURE}", *FEW_DRAWS, "--evaluation.attacks={}")
    assert summary()["settings"]["certifier"]["sigma"] == 0.25 and summary()["metrics"]["accuracy"] == 1


def test_the_collector_is_back_on_after_the_imports():
    script = "import gc, certgap.cli\ntry: certgap.cli.main(['fit', '--help'])\nfinally: assert gc.isenabled()"
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_help_imports_nothing_heavy():
    script = "import sys, certgap.cli\ntry: certgap.cli.main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    assert b"demo" in subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout
