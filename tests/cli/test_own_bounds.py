"""A user's class with a `forward` of its own, trained under IBP, certified and attacked through the CLI."""

import json
from pathlib import Path

import pytest

from tests.fake_data import class_folders

NETWORK = """
from torch import nn
from torch.nn import functional as F

class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.head = nn.BatchNorm2d(4, momentum=0.5), nn.Linear(64, 2)

    def forward(self, x):
        x = F.relu(self.first((x - 0.13) / 0.31))
        x = F.relu(x + self.norm(self.second(x)))
        return self.head(x.view(x.size(0), -1))

class Smooth(Skipping):
    def forward(self, x):
        return super().forward(F.silu(x))
"""
COMMON = ["--model=IBPModule", "--model.norm=.inf", "--model.epsilon=0.02"]
COMMON += ["--data=ImageFolderDataModule", "--data.root=all"]


@pytest.fixture(autouse=True)
def _users_files(_isolated, monkeypatch):
    Path("bounded_network.py").write_text(NETWORK)
    monkeypatch.syspath_prepend(Path.cwd())
    class_folders(Path("all"), ["train", "test"], ["ant", "bee"], (8, 8))


def test_it_trains_and_is_certified_and_attacked(cli):
    common = [*COMMON, "--model.network=bounded_network.Skipping"]
    optimizer = ["--model.optimizer=torch.optim.Adam", "--model.optimizer.lr=0.02"]
    printed = cli("fit", *common, *optimizer, "--trainer.max_epochs=30", "--trainer.check_val_every_n_epoch=30")
    checkpoint = printed.rpartition("Checkpoint: ")[2].strip()
    evaluation = ["--evaluation.certifier=Crown", "--evaluation.images=2", "--evaluation.output_dir=out"]
    cli("test", *common, *evaluation, "--ckpt_path", checkpoint)
    records = [json.loads(line) for line in Path("out/records.jsonl").read_text().splitlines()]
    assert len(records) == 2
    for record in records:
        (attack,) = record["attacks"].values()
        assert record["prediction"] == record["label"] and attack["status"] == "confirmed"
        assert 0.02 < record["radius"] <= attack["distance"]


def test_an_operation_without_a_rule_is_refused_with_its_line(refused):
    message = refused("fit", *COMMON, "--model.network=bounded_network.Smooth", "--trainer.max_epochs=1")
    assert "`silu`" in message and message.endswith("bounded_network.py:18")
