"""A user's own network class and image folders, through the CLI."""

import json
from pathlib import Path

import pytest
import torch

from tests.fake_data import class_folders

NETWORK = """
from torch import nn

class Brightness(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1, 3)

    def forward(self, x):
        return self.fc(x.mean((1, 2, 3))[:, None])
"""
MODEL = ["--model=GaussianNoiseModule", "--model.network=my_network.Brightness"]
QUICK = ["--evaluation.images=null", "--evaluation.attacks={}", "--evaluation.output_dir=out"]
QUICK += ["--evaluation.certifier=Smoothing", "--evaluation.certifier.samples=100"]


@pytest.fixture(autouse=True)
def _users_files(_isolated, monkeypatch):
    Path("my_network.py").write_text(NETWORK)
    monkeypatch.syspath_prepend(Path.cwd())
    class_folders(Path("all"), ["train", "test"], ["ant", "bee", "cat"], (8, 8))
    shades = torch.tensor([41, 101, 161]) / 255  # the class whose shade is nearest wins
    torch.save({"fc.weight": 2 * shades[:, None], "fc.bias": -shades.square()}, "weights.pt")


def data(root):
    return ["--data=ImageFolderDataModule", f"--data.root={root}"]


def summary():
    return json.loads(Path("out/summary.json").read_text())


def test_a_state_dict_loads_and_a_missing_class_folder_never_shifts_labels(cli, refused):
    Path("all/test").rename("some")
    Path("some/bee").rename("aside")
    command = ["test", *MODEL, "--model.sigma=0.1", *data("some"), *QUICK]
    assert "--weights" in refused(*command)
    assert "2 class folders for a network of 3" in refused(*command, "--weights=weights.pt")
    cli(*command, "--weights=weights.pt", "--data.classes=[ant, bee, cat]")
    assert summary()["metrics"]["accuracy"] == 1


def test_sigma_comes_from_the_checkpoint(cli):
    printed = cli("fit", *MODEL, "--model.sigma=0.3", *data("all"), "--trainer.max_epochs=1")
    cli("test", *MODEL, *data("all"), *QUICK, "--ckpt_path", printed.rpartition("Checkpoint: ")[2].strip())
    assert summary()["settings"]["certifier"]["sigma"] == 0.3


def test_a_module_that_is_not_found_gets_a_hint(refused):
    assert "python -m certgap" in refused("test", "--model=GaussianNoiseModule", "--model.network=nowhere.Net")
