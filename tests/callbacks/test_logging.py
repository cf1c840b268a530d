"""What is logged is torchmetrics objects, with the keys and values of the summary."""

import csv
import math
from pathlib import Path

import pytest
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics import Metric

from certgap.callbacks import CertifyAttackCallback
from certgap.evaluation import metrics
from certgap.evaluation.radii import Scale
from certgap.evaluation.records import AttackRecord, Record
from certgap.evaluation.summary import terms
from certgap.lightning_modules import IBPModule
from tests.callbacks.test_callback import trainer_for
from tests.evaluation.test_radii import BOTH, RADII, Step
from tests.oracles import dataset, linear
from tests.torchrun import torchrun


def numbers(tree, key="test"):
    if not isinstance(tree, dict):
        return {} if tree is None else {key: tree}
    return {k: v for name, item in tree.items() for k, v in numbers(item, f"{key}/{name}").items()}


class Watched(IBPModule):
    def log(self, name, value, **options):
        self.seen[name] = value
        super().log(name, value, **options)


@pytest.mark.parametrize("radii", [None, RADII])
def test_the_metrics_themselves_are_logged(radii):
    module, logger = Watched(linear(), epsilon=0.15, norm=math.inf), CSVLogger("csv")
    module.seen = {}
    trainer, callback = trainer_for(certifier=None, attacks=BOTH | {"none": Step(0.0)}, radii=radii, logger=logger)
    (returned,) = trainer.test(module, DataLoader(dataset(12)), verbose=False)
    assert returned == numbers(callback.result.summary["metrics"]) and "test/attacks/none/r50" not in returned
    assert module.seen.keys() == returned.keys() and all(isinstance(m, Metric) for m in module.seen.values())
    assert isinstance(module.seen.get("test/attacks/long/percent_c"), metrics.PercentC) == (radii is None)
    assert ("test/acr" in returned) == ("test/certified_accuracy/0.15" in returned) == (radii is None)
    (row,) = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert {key: float(row[key]) for key in returned} == returned


def test_a_second_test_logs_nothing_of_the_first():
    trainer, callback = trainer_for(None, certifier=None, attacks={"step": Step(0.5)})
    first, second = (
        trainer.test(IBPModule(linear(scale=scale)), DataLoader(dataset(6)), verbose=False)[0] for scale in (1, -1)
    )
    assert "test/attacks/step/r50" in first.keys() - second.keys()
    assert second == numbers(callback.result.summary["metrics"])


def test_a_distance_just_past_a_radius_does_not_break_it():
    records = [Record(0, 0, 0, 0.0, attacks={"a": AttackRecord("confirmed", 0.3 + 1e-9, 1)})]
    assert metrics.metric_of(terms(records, ["a"], Scale())["accuracy_under_attack"]["0.3"]).compute() == 1


def test_each_rank_logs_the_summary():
    torchrun(__file__)
    assert len(list(Path().glob("compared-*"))) == 2


if __name__ == "__main__":
    callback = CertifyAttackCallback(None, attacks=BOTH, output_dir="run")
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", callbacks=[callback], logger=False)
    (returned,) = trainer.test(IBPModule(linear(), norm=math.inf), DataLoader(dataset(300)), verbose=False)
    assert returned == numbers(callback.result.summary["metrics"])
    Path(f"compared-{trainer.global_rank}").touch()
