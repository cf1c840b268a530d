import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from certgap.errors import InputError
from certgap.lightning_modules import ConsistencyModule, GaussianNoiseModule, IBPModule, MACERModule, SmoothAdvModule
from tests.oracles import dataset
from tests.torchrun import torchrun

METHODS = [GaussianNoiseModule, MACERModule, ConsistencyModule, SmoothAdvModule, IBPModule]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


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


def test_every_method_trains_under_ddp():
    torchrun(__file__)
    for kind in METHODS:
        first, second = (torch.load(f"{kind.__name__}-{rank}.pt") for rank in (0, 1))
        assert torch.equal(first, second) and not torch.equal(first, build(kind).network[0].weight)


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


if __name__ == "__main__":
    for kind in METHODS:
        trainer = Trainer(max_epochs=2, devices=2, strategy="ddp", enable_checkpointing=False, **QUIET)
        trainer.fit(module := build(kind), *loaders())
        torch.save(module.network[0].weight.data, f"{kind.__name__}-{trainer.global_rank}.pt")
