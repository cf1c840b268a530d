import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from certgap.attacks import CAA, DDN, Attack, CAAPlus
from certgap.callbacks import CertifyAttackCallback
from certgap.certification import Crown, IntervalBounds, Smoothing
from certgap.errors import InputError
from certgap.lightning_modules import GaussianNoiseModule, IBPModule
from certgap.networks import Network
from tests.evaluation.test_radii import Step
from tests.oracles import dataset, linear, outcome

IMAGES, LABELS = dataset(6).tensors


def trainer_for(folder="run", accelerator="cpu", logger=False, **settings):
    settings = {"images": None, "certifier": Smoothing(300), "attacks": {"plus": CAAPlus(effort=0.2)}} | settings
    callback = CertifyAttackCallback(**settings, output_dir=folder)
    options = {"enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 1, "devices": 1}
    return Trainer(accelerator=accelerator, callbacks=[callback], logger=logger, **options), callback


def run(loader=None, module=None, folder="run", **settings):
    trainer, callback = trainer_for(folder, **settings)
    trainer.test(
        module or GaussianNoiseModule(linear(), 0.5),
        DataLoader(dataset(6), 4) if loader is None else loader,
        verbose=False,
    )
    return callback.result


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_run_writes_the_documented_folder_table_and_tensorboard_log(accelerator, capsys):
    logger = TensorBoardLogger("board")
    loader = DataLoader(TensorDataset(IMAGES, torch.cat([1 - LABELS[:1], LABELS[1:]])))
    run(loader, images=3, attacks={"caa": CAA()}, logger=logger, accelerator=accelerator)
    wrong, *attacked = map(json.loads, Path("run/records.jsonl").read_text().splitlines())
    assert list(wrong) == [
        "index",
        "label",
        "prediction",
        "radius",
        "at_ceiling",
        "votes",
        "seconds",
        "attacks",
        "draws",
        "plain_prediction",
    ]
    assert wrong["attacks"] == {} and [record["index"] for record in attacked] == [2, 4]
    for record in attacked:
        found = record["attacks"]["caa"]
        assert " ".join(found) == "status distance prediction radius seconds draws example queries curve"
        example = np.load(Path("run", found["example"]))
        assert example.dtype == np.float32 and example.shape == (1, 4, 4)
        assert found["distance"] == pytest.approx(np.linalg.norm(example - IMAGES[record["index"]].numpy()))
    assert "r50 of all" in capsys.readouterr().out and Path("run/report.html").exists()
    tags = EventAccumulator(logger.log_dir).Reload().Tags()
    assert {"test/acr", "test/attacks/caa/r50"} <= set(tags["scalars"])
    assert (tags["histograms"], tags["images"]) == (["test/radius", "test/distance/caa"], ["test/examples"])


@pytest.mark.parametrize("certifier", [None, Crown()])
def test_bound_certifiers_go_through_the_same_callback(certifier):
    result = run(module=IBPModule(linear()), certifier=certifier, attacks=None)
    assert all(0 < r.attacks["caa_plus"].upper_bound - r.radius < 0.003 and r.votes is None for r in result.records)


def test_linf_attacks_by_default_and_refuses_an_l2_attack():
    result = run(module=IBPModule(linear(), norm=float("inf")), certifier=None, attacks=None)
    assert all(0 < r.attacks["caa_plus"].upper_bound - r.radius < 0.003 for r in result.records)
    with pytest.raises(InputError, match="DDN is an L2 attack"):
        CertifyAttackCallback(certifier=IntervalBounds(float("inf")), attacks={"ddn": DDN()})


def test_an_attack_is_not_refused_before_the_module_has_told_the_norm():
    class InLinf(Step):
        def check_norm(self, norm):
            assert norm.name == "L∞"

    assert run(module=IBPModule(linear(), norm=float("inf")), certifier=Crown(), attacks={"a": InLinf(0.3)})


@pytest.mark.parametrize("kind", [IntervalBounds, Crown])
def test_a_bound_certifier_takes_the_modules_norm_unless_it_has_its_own(kind):
    def radii(module, certifier):
        result = run(module=module, folder=None, certifier=certifier, attacks={})
        return result.summary["settings"]["certifier"]["norm"], [record.radius for record in result.records]

    l2 = [0.2 + 0.1 * n for n in range(6)]
    in_l2, in_linf = (2, pytest.approx(l2, rel=1e-3)), ("inf", pytest.approx([r / 4 for r in l2], rel=1e-3))
    linf = IBPModule(linear(), norm=float("inf"))
    assert radii(linf, kind()) == in_linf == radii(IBPModule(linear()), kind(float("inf")))
    assert radii(linf, kind(2)) == in_l2 == radii(GaussianNoiseModule(linear(), 0.5), kind())
    assert kind().certify(linear(), IMAGES).radius.tolist() == in_l2[1]
    with pytest.raises(InputError, match="DDN is an L2 attack"):
        run(module=linf, certifier=kind(), attacks={"ddn": DDN()})


def test_the_modules_norm_reaches_the_certifier_on_the_command_line(cli, mnist_root):
    torch.save(Network("ibp_small").body.state_dict(), "weights.pt")
    cli(
        *("test", "--model=IBPModule", "--model.norm=.inf", "--model.network=Network"),
        *("--model.network.name=ibp_small", "--model.network.weights=weights.pt", "--data=MNISTDataModule"),
        *(f"--data.root={mnist_root}", "--evaluation.certifier=Crown", "--evaluation.images=1"),
        "--evaluation.output_dir=run",
    )
    assert json.loads(Path("run/run.json").read_text())["settings"]["certifier"] == {"class": "Crown", "norm": "inf"}


def test_a_remote_root_is_refused():
    trainer = Trainer(default_root_dir="memory://runs", callbacks=[CertifyAttackCallback(2)], logger=False, devices=1)
    with pytest.raises(InputError, match="default_root_dir is the URL memory://runs"):
        trainer.test(GaussianNoiseModule(linear(), 0.5), DataLoader(dataset(6)))
    assert not list(Path().iterdir())


def test_loaders_of_the_same_images_give_the_same_records():
    run(folder="plain")
    padded = TensorDataset(torch.cat([IMAGES[:2], IMAGES]), torch.cat([LABELS[:2], LABELS]))
    loaders = [
        DataLoader(dataset(6), 4, shuffle=True, drop_last=True),
        DataLoader(Subset(padded, range(2, 8))),
        DataLoader(
            [{"x": x, "y": y} for x, y in dataset(6)], 2, collate_fn=lambda items: [*default_collate(items).values()]
        ),
        DataLoader(TensorDataset(IMAGES.double(), LABELS, torch.arange(6))),
    ]
    for number, loader in enumerate(loaders):
        run(loader, folder=str(number))
        assert outcome(str(number)) == outcome("plain")


def test_probabilities_and_non_square_images_work():
    module = GaussianNoiseModule(nn.Sequential(linear((3, 2, 5), scale=5), nn.Softmax(1)), 0.5)
    assert run(DataLoader(dataset(6, (3, 2, 5))), module).summary["metrics"]["attacks"]["plus"]["success"] > 0.8


def test_any_lightning_module_works_with_a_certifier():
    class Own(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.batches = linear(), 0

        def forward(self, x):
            return self.layers(x)

        def test_step(self, batch):
            self.batches += 1

    assert run(module=(own := Own()), certifier=Smoothing(300, sigma=0.5)).summary["metrics"]["accuracy"] == 1
    assert own.batches == 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset(6))


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(1, 4, 4), 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loader": DataLoader(Stream())}, "iterable"),
        ({"loader": [DataLoader(dataset(6))] * 2}, "2 test loaders"),
        ({"loader": DataLoader(dataset(6), sampler=[1, 2])}, "sampler"),
        ({"loader": DataLoader(TensorDataset((255 * IMAGES).byte(), LABELS))}, "uint8"),
        ({"loader": DataLoader(TensorDataset(torch.cat([IMAGES[:5], IMAGES[5:] - 1]), LABELS))}, "move normalisation"),
        ({"loader": DataLoader(TensorDataset(IMAGES, LABELS + 1))}, "label 2, out of range"),
        ({"loader": DataLoader(Augmented(IMAGES))}, "random augmentation"),
        ({"loader": DataLoader(dataset(6), 100, drop_last=True)}, "drop_last"),
        ({"images": 7}, "only 6"),
        ({"indices": [1, 1]}, "duplicates"),
        ({"indices": [6]}, "past the end"),
        ({"judge_samples": 3}, "too few"),
        ({"module": IBPModule(linear())}, "no sigma"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(settings, cause):
    with pytest.raises(InputError, match=cause):
        run(**settings)
    assert not Path("run").exists()


def test_the_loader_is_not_walked():
    class Counting(TensorDataset):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    data = Counting(*dataset(5000).tensors)
    run(DataLoader(data, 4), images=2, attacks={})
    assert data.reads < 20


def test_testing_after_fit_and_twice():
    trainer, callback = trainer_for(None)
    module, loader = GaussianNoiseModule(linear(), 0.5), DataLoader(dataset(6), 3)
    trainer.fit(module, loader, loader)
    first, second = (trainer.test(module, loader, verbose=False) for _ in range(2))
    assert first == second and first[0]["test/accuracy"] == 1 and trainer.limit_test_batches == 1.0
    folder = callback.result.path
    module.network[1].weight.data *= 1.01
    trainer.test(module, loader, verbose=False)
    assert callback.result.path != folder


class Messy(Attack):
    def __init__(self, fail):
        self.fail = fail

    def propose(self, victim, images, labels, radii):
        torch.rand(1), np.random.rand(), random.random()
        proposals = CAAPlus(effort=0.1).propose(victim, images, labels, radii)
        return 1 / 0 if self.fail else proposals


@pytest.mark.parametrize("fail", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(fail):
    network = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Dropout().eval(), nn.Conv2d(2, 1, 3, padding=1), linear()
    )
    network[0].weight.requires_grad_(False)
    module = GaussianNoiseModule(network, 0.01)
    loader = DataLoader(TensorDataset(IMAGES, copy.deepcopy(network).eval()(IMAGES).argmax(1)), 2, shuffle=True)
    trainer, _ = trainer_for(attacks={"messy": Messy(fail)})

    def state():
        tensors = [(t.tolist(), t.stride(), t.requires_grad, t.grad) for t in (*module.parameters(), *module.buffers())]
        generators = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
        return tensors, [layer.training for layer in module.modules()], generators, torch.get_num_threads()

    before = state()
    if fail:
        with pytest.raises(ZeroDivisionError):
            trainer.test(module, loader)
    else:
        trainer.test(module, loader)
    assert state() == before
