"""Values are read by the type of their setting, on the command line and in configs alike."""

import math
from functools import reduce
from pathlib import Path

import pytest
import torch
import yaml

from certgap.cli.values import Loader
from tests.cli.test_commands import FEW_DRAWS, FIXTURE, last_checkpoint, summary

BASE = """
model: {class_path: IBPModule, init_args: {network: {class_path: Network, init_args: {name: ibp_small}}}}
data: {class_path: ImageFolderDataModule, init_args: {root: .}}
evaluation: {certifier: Smoothing}
"""


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("evaluation.output_dir", name, name) for name in ("3e4", "1.5e3", "8/255", "2024", "007", "1.10", "1e-3")),
        ("evaluation.output_dir", "2025-01-31", "2025-01-31"),
        ("evaluation.output_dir", "null", None),
        ("data.init_args.root", "1e5", "1e5"),
        ("data.init_args.classes", "[0, 01, 010, 1e3, cat]", ["0", "01", "010", "1e3", "cat"]),
        ("evaluation.certifier.init_args.samples", "1.5e3", 1500),
        ("evaluation.certifier.init_args.samples", "1E+5", 100_000),
        ("evaluation.certifier.init_args.alpha", "1/1000", 0.001),
        ("evaluation.indices", "[1, 2e3]", [1, 2000]),
        ("evaluation.seed", str(2**64 - 1), 2**64 - 1),
        ("model.init_args.epsilon", "8/255", 8 / 255),
        ("model.init_args.epsilon", "1e0", 1.0),
        ("model.init_args.norm", ".inf", math.inf),
        ("model.init_args.network.init_args.std", "[64/255]", [64 / 255]),
        ("trainer.limit_train_batches", "1.0", 1.0),
        ("trainer.limit_train_batches", "1", 1),
        ("trainer.limit_train_batches", "1/4", 0.25),
        ("trainer.max_time", "00:01:30:00", "00:01:30:00"),
        ("trainer.max_time", "01:12:30:00", "01:12:30:00"),
    ],
)
def test_a_value_is_read_by_its_type(key, text, value, in_config, cli, capsys):
    Path("base.yaml").write_text(BASE)
    Path("one.yaml").write_text(reduce(lambda inner, name: f"{{{name}: {inner}}}", reversed(key.split(".")), text))
    with pytest.raises(SystemExit, match="0"):
        cli("test", "-c", "base.yaml", *(["-c", "one.yaml"] if in_config else [f"--{key}", text]), "--print_config")
    found = reduce(dict.get, key.split("."), yaml.load(capsys.readouterr().out, Loader))
    assert found == value and isinstance(found, type(value))


@pytest.mark.parametrize("option", ["evaluation.images=1.55e1", "evaluation.images=1/2", "model.sigma=1/0"])
def test_a_value_that_is_not_of_its_type_is_refused(option, refused):
    line = refused("test", f"--ckpt_path={FIXTURE}", f"--{option}")
    assert "number" in line and option.partition("=")[2] in line and len(line) < 250


def test_a_run_gets_the_values(cli, mnist_root):
    Path("few.yaml").write_text("evaluation: {attacks: {}, images: 1, output_dir: 3e4}")
    options = [*FEW_DRAWS, "--evaluation.certifier.samples=1.5e1", "--model.sigma=64/255", "--config=few.yaml"]
    cli("test", f"--ckpt_path={FIXTURE}", "--data=MNISTDataModule", f"--data.root={mnist_root}", *options)
    assert [summary("3e4")["settings"]["certifier"][key] for key in ("samples", "sigma")] == [15, 64 / 255]


def test_numbers_without_a_type_stay_plain_numbers(cli, mnist_root, monkeypatch):
    Path("untyped.py").write_text(
        "from certgap.lightning_modules import GaussianNoiseModule\n"
        "class Own(GaussianNoiseModule):\n"
        "    def __init__(self, extra: dict, **kwargs): super().__init__(**kwargs)"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    Path("own.yaml").write_text("model: {class_path: untyped.Own, init_args: {extra: {eps: [1e-3, 1_000]}}}")
    output = cli(
        "fit", "-c", "mnist-lenet5-0.5", "-c", "own.yaml", f"--data.root={mnist_root}", "--trainer.max_steps=1"
    )
    assert torch.load(last_checkpoint(output))["hyper_parameters"]["extra"] == {"eps": [0.001, 1000]}
