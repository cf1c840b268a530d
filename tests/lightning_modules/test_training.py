import copy
import os
import random
from functools import partial

import numpy as np
import pytest
import torch
from lightning import Callback, LightningDataModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from certgap.errors import InputError
from certgap.lightning_modules import (
    ConsistencyModule,
    GaussianNoiseModule,
    IBPModule,
    LipschitzModule,
    MACERModule,
    MTLIBPModule,
    SABRModule,
    SmoothAdvModule,
)
from tests.oracles import dataset
from tests.torchrun import torchrun

METHODS = [GaussianNoiseModule, MACERModule, ConsistencyModule, SmoothAdvModule, IBPModule]
METHODS += [MTLIBPModule, SABRModule, LipschitzModule]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
UNSAVED = QUIET | {"enable_checkpointing": False}


def build(kind):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(1, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 2),
    ]
    return kind(nn.Sequential(*layers), 0.1)


def loaders():
    return DataLoader(dataset(32), 8), DataLoader(dataset(8), 8)


class NoiseByStep(Callback):
    def on_train_batch_start(self, trainer, *_):
        torch.manual_seed(trainer.global_step)


@pytest.mark.parametrize("kind", METHODS)
def test_a_resumed_training_ends_where_an_unbroken_one_does(kind):
    whole, resumed = build(kind), build(kind)
    keep = ModelCheckpoint("kept", "{epoch}", monitor=whole.monitor, mode="max", save_top_k=-1)
    Trainer(max_epochs=6, callbacks=[keep, NoiseByStep()], **QUIET).fit(whole, *loaders())
    trainer = Trainer(max_epochs=6, callbacks=[NoiseByStep()], enable_checkpointing=False, **QUIET)
    trainer.fit(resumed, *loaders(), ckpt_path="kept/epoch=0.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert not torch.equal(whole.network[0].weight, build(kind).network[0].weight)
    assert {"train/loss", "val/accuracy", whole.monitor} <= trainer.callback_metrics.keys()
    loaded = kind.load_from_checkpoint("kept/epoch=5.ckpt", network=build(kind).network, weights_only=True)
    assert loaded.hparams == whole.hparams


@pytest.mark.parametrize("kind", METHODS)
def test_mixed_precision_lowers_the_loss(kind):
    module, batch = build(kind), dataset(32).tensors
    before = module.losses(*batch, progress=0)["loss"]
    Trainer(max_epochs=8, precision="bf16-mixed", enable_checkpointing=False, **QUIET).fit(module, *loaders())
    assert module.train().losses(*batch, progress=0)["loss"] < before


def test_every_method_trains_under_ddp_and_each_rank_draws_its_own_numbers():
    torchrun(__file__)
    for kind in METHODS:
        first, second = (torch.load(f"{kind.__name__}-{rank}.pt") for rank in (0, 1))
        assert torch.equal(first, second) and not torch.equal(first, build(kind).network[0].weight)
    for workers in (0, 1):
        first, second = (set(torch.load(f"drawn-{workers}-{rank}.pt")) for rank in (0, 1))
        assert len(first) == 14 and not first & second
    assert len(splits := torch.load("splits-0.pt")) == 6 and splits == torch.load("splits-1.pt")


def test_normalised_training_data_is_refused():
    data = dataset()
    data.tensors[0].sub_(0.5)
    with pytest.raises(InputError, match=r"must lie in \[0, 1\]"):
        Trainer(max_epochs=1, **QUIET).fit(build(GaussianNoiseModule), DataLoader(data, 4))


@pytest.mark.parametrize(("kernel", "dtype"), [(4, torch.float32), (3, torch.bfloat16)])
def test_a_convolution_whose_bf16_gradient_is_wrong_trains_in_float32(kernel, dtype):
    network, seen = nn.Sequential(nn.Conv2d(1, 4, kernel), nn.Conv2d(4, 2, 3, 2, 1), nn.Flatten()), set()
    network[1].register_forward_hook(lambda layer, _, result: seen.add(result.dtype) if result.requires_grad else None)
    trainer = Trainer(max_steps=2, precision="bf16-mixed", enable_checkpointing=False, **QUIET)
    trainer.fit(GaussianNoiseModule(network, 0.1), *loaders())
    assert seen == {dtype}


@pytest.mark.parametrize("kind", [GaussianNoiseModule, MACERModule, IBPModule])
@pytest.mark.parametrize(
    "form",
    [F.one_hot, lambda y: F.one_hot(y).float(), lambda y: y[:, None], Tensor.double, Tensor.int, Tensor.bool],
    ids=["one-hot", "float one-hot", "column", "float", "int32", "bool"],
)
def test_labels_of_any_form_train_and_validate_as_class_numbers_do(kind, form):
    images, labels = dataset(16).tensors

    def fit(labels):
        trainer, loader = Trainer(max_epochs=1, **UNSAVED), DataLoader(TensorDataset(images, labels), 8)
        trainer.fit(module := build(kind), loader, loader)
        return module.state_dict(), trainer.callback_metrics

    torch.testing.assert_close(fit(form(labels)), fit(labels), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (torch.tensor([0, 1, 0, 0.5]), "whole numbers, not 0.5"),
        (torch.tensor([0, 1, 0, torch.nan]), "whole numbers"),
        (torch.tensor([0, 1, 0, 2]), "0 to 2 are out of range"),
        (torch.eye(4), "out of range"),
        (torch.ones(4, 2), "one-hot"),
        (torch.full((4, 2), 0.5), "soft"),
        (torch.zeros(4, 2, 2), "shape"),
    ],
)
def test_labels_that_name_no_class_are_refused_in_any_batch(labels, cause):
    images, good = dataset(4).tensors
    with pytest.raises(InputError, match=cause):
        Trainer(max_epochs=1, **UNSAVED).fit(build(MACERModule), DataLoader([(images, good), (images, labels)], None))


@pytest.mark.parametrize("kind", METHODS[:4])
def test_a_network_may_mask_a_class_and_squeeze_a_batch_of_one(kind):
    class Masking(nn.Linear):
        def forward(self, images):
            return F.pad(super().forward(images.flatten(1)), (0, 1), value=-torch.inf).squeeze()

    loader, module = DataLoader(dataset(9), 8), kind(Masking(16, 2), 0.1)
    Trainer(max_epochs=2, **UNSAVED).fit(module, loader, loader)
    assert module.network.weight.isfinite().all()


def test_a_data_module_draws_no_warning_about_hooks(recwarn):
    Trainer(max_steps=1, **UNSAVED).fit(
        build(IBPModule), LightningDataModule.from_datasets(dataset(8), dataset(8), batch_size=8)
    )
    assert not [warning for warning in recwarn if "overridden" in str(warning.message)]


def test_cross_entropy_trains_on_soft_labels():
    images = dataset(16).tensors[0]
    module = GaussianNoiseModule(build(GaussianNoiseModule).network, 0.1, partial(torch.optim.Adam, lr=0.05))
    Trainer(max_epochs=60, **UNSAVED).fit(module, DataLoader([(images, torch.tensor([[0.3, 0.7]] * 16))], None))
    assert module(images).softmax(1)[:, 1].mean().item() == pytest.approx(0.7, abs=0.05)


def test_schedules_run_with_an_optimiser_of_a_subclass():
    class Own(IBPModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module = Own(build(IBPModule).network, 0.1, ramp_start=0, ramp_end=1)
    for epochs in (1, 2):
        (trainer := Trainer(max_epochs=epochs, log_every_n_steps=1, **UNSAVED)).fit(module, *loaders())
        assert trainer.callback_metrics["train/epsilon"].item() == pytest.approx(0.1 * (1 - 1 / (4 * epochs)))


def train_with_and_without_speed_ups(monkeypatch, network, train, validation, callbacks=list):
    def fit():
        torch.manual_seed(0)
        module = GaussianNoiseModule(copy.deepcopy(network), 0.1, partial(torch.optim.SGD, lr=0.1))
        Trainer(max_epochs=3, callbacks=callbacks(), **UNSAVED).fit(module, train, validation)
        return module.state_dict()

    fast = fit()
    monkeypatch.setattr("certgap.lightning_modules.gaussian.for_training", lambda network, *_: network)
    torch.testing.assert_close(fast, fit())
    return fast


def test_pruning_trains_the_pruned_network(monkeypatch):
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))
    weights = train_with_and_without_speed_ups(
        monkeypatch, network, *loaders(), lambda: [ModelPruning("l1_unstructured", amount=0.3)]
    )
    assert (weights["network.0.weight"] == 0).any()


@pytest.mark.parametrize("kind", METHODS)
def test_every_method_trains_on_after_pruning(kind):
    def fit(epochs):
        pruning = ModelPruning(
            "l1_unstructured", amount=lambda epoch: 0.3 * (not epoch), use_lottery_ticket_hypothesis=False
        )
        Trainer(max_epochs=epochs, callbacks=[pruning], **UNSAVED).fit(module := build(kind), *loaders())
        return module.network[-1].weight

    assert (weight := fit(3)).eq(0).any() and not torch.equal(weight, fit(1))


def test_images_may_change_their_size(monkeypatch):
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    batches = [(torch.rand(4, 1, side, side), torch.arange(4) % 2) for side in (8, 12, 9, 8, 14)]
    train_with_and_without_speed_ups(monkeypatch, network, DataLoader(batches[:4], None), DataLoader(batches[4:], None))


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.zeros(1, 4, 4), 0, torch.rand(()), np.random.rand(), random.random()


class Recording(GaussianNoiseModule):
    """Notes the random numbers behind each step's augmentation and noise."""

    def training_step(self, batch, batch_idx):
        self.drawn.update(torch.cat(batch[2:]).tolist())
        return super().training_step(batch, batch_idx)

    def noise(self, images, copies):
        noise = super().noise(images, copies)
        self.drawn.add(noise.flatten()[0].item())
        return noise


def random_numbers(workers, ckpt_path=None, **options):
    seed_everything(0, verbose=False)
    module = build(Recording)
    module.drawn = set()
    loader = DataLoader(Augmented(), 2, num_workers=workers, persistent_workers=workers > 0)
    (trainer := Trainer(**options, **UNSAVED)).fit(module, loader, ckpt_path=ckpt_path)
    trainer.save_checkpoint("last.ckpt")
    return module.drawn


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_training_draws_new_numbers_and_a_repeated_one_the_same(workers, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # seed_everything writes there
    first = random_numbers(workers, max_epochs=1)
    assert first == random_numbers(workers, max_epochs=1)
    resumed = random_numbers(workers, "last.ckpt", max_epochs=2)
    assert len(resumed) == len(first) == 14 and not first & resumed


class Splitting(GaussianNoiseModule):
    """Splits its data without a generator, wherever Lightning lets it."""

    def split(self):
        self.splits.append((part := random_split(dataset(32), [16, 16])[0]).indices)
        return DataLoader(part, 8)

    train_dataloader = val_dataloader = split

    def setup(self, stage):
        super().setup(stage)
        self.split()


def splits(ckpt_path=None, **options):
    module = build(Splitting)
    module.splits = []
    (trainer := Trainer(**options, **UNSAVED)).fit(module, ckpt_path=ckpt_path)
    trainer.save_checkpoint("last.ckpt")
    module.split()
    return module.splits


def test_a_resumed_training_splits_its_data_as_before():
    assert splits(max_epochs=1)[:3] == splits("last.ckpt", max_epochs=2)[:3]


if __name__ == "__main__":
    made = splits(max_epochs=2, devices=2, strategy="ddp", reload_dataloaders_every_n_epochs=1)
    torch.save(made, f"splits-{os.environ['RANK']}.pt")
    for workers in (0, 1):
        drawn = random_numbers(workers, max_epochs=2, devices=2, strategy="ddp")
        torch.save(list(drawn), f"drawn-{workers}-{os.environ['RANK']}.pt")
    for kind in METHODS:
        trainer = Trainer(max_epochs=2, devices=2, strategy="ddp", enable_checkpointing=False, **QUIET)
        trainer.fit(module := build(kind), *loaders())
        torch.save(module.network[0].weight.data, f"{kind.__name__}-{trainer.global_rank}.pt")
