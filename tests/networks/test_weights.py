from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from torch import nn

from certgap.errors import InputError
from certgap.networks import Network, lenet
from certgap.networks.weights import Preset, check_intact, load_weights, read_file


@pytest.mark.parametrize("damage", [bytes(8192), b"\x55"], ids=["zeroed", "one byte"])
@pytest.mark.parametrize("read", [check_intact, read_file, lambda path: Network("lenet", weights=path)])
def test_a_file_that_fails_its_checksum_is_refused(read, damage):
    torch.save(lenet().state_dict(), "model.pt")
    read("model.pt")
    with Path("model.pt").open("r+b") as file:
        file.seek(500_000)
        file.write(damage)
    with pytest.raises(InputError, match="model.pt is damaged.*again"):
        read("model.pt")


def test_files_without_checksums_load():
    state = lenet().state_dict()
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    for path in ("legacy.pt", "unchecked.pt"):
        torch.testing.assert_close(read_file(path), state)


def prefixed(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


def assert_loads(path, body):
    """Into a `Network`, and into a network of the user's own."""
    images, own = torch.rand(2, 1, 28, 28), lenet()
    load_weights(own, path, Preset())
    assert torch.equal(own(images), body(images)) and torch.equal(Network("lenet", weights=path)(images), body(images))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "backbone._orig_mod."])
@pytest.mark.parametrize("entry", [None, "state_dict", "model", "my_weights"])
def test_a_training_scripts_checkpoint_loads(entry, prefix):
    state = prefixed(prefix, body := lenet())
    torch.save({"epoch": 3, entry: state, "optimizer": {"state": {}}} if entry else state, "theirs.pt")
    assert_loads("theirs.pt", body)


def test_wrappers_around_parts_are_ignored_on_either_side():
    body, wrapped = lenet(), lenet()
    wrapped.conv2 = nn.DataParallel(wrapped.conv2)
    torch.save({"ema": lenet().state_dict(), "model": body.state_dict()}, "plain.pt")
    load_weights(wrapped, "plain.pt", Preset())
    torch.save(wrapped.state_dict(), "wrapped.pt")
    assert_loads("wrapped.pt", body)


def test_layers_that_ask_for_their_version_load_and_so_do_files_without_batch_counts():
    state = Network("torchvision/mnasnet0_5").body.state_dict()
    torch.save({key: value for key, value in state.items() if "num_batches" not in key}, "old.pt")
    torch.testing.assert_close(Network("torchvision/mnasnet0_5", weights="old.pt").body.state_dict(), state)


@dataclass
class Recipe:
    rate: float


class Classifier(LightningModule):
    def __init__(self, model, settings=None):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.criterion = model, nn.CrossEntropyLoss(weight=torch.ones(10))


def save_checkpoint(module):
    trainer = Trainer(accelerator="cpu", barebones=True)
    trainer.strategy.connect(module)
    trainer.save_checkpoint("theirs.ckpt")


@pytest.mark.filterwarnings("ignore:Attribute 'model'")
def test_a_users_lightning_checkpoint_loads_past_its_settings():
    settings = [Namespace(root=Path("data")), Recipe(0.1), np.float64(0.9), np.ones(2), partial(torch.optim.SGD, lr=1)]
    save_checkpoint(Classifier(body := lenet(), settings))
    assert_loads("theirs.ckpt", body)
    with pytest.raises(InputError, match="could run code"):
        read_file("theirs.ckpt")


@pytest.mark.filterwarnings("ignore:Attribute 'model'")
def test_a_saved_network_brings_its_normalisation():
    theirs, images = Network("lenet", mean=[0.1307], std=[0.3081]), torch.rand(2, 1, 28, 28)
    save_checkpoint(Classifier(theirs))
    for given in ({}, {"mean": [0.1307]}):
        assert torch.equal(Network("lenet", weights="theirs.ckpt", **given)(images), theirs(images))
    with pytest.raises(InputError, match=r"std is \[1\], but its weights need \[0.3081\]"):
        Network("lenet", weights="theirs.ckpt", std=[1])
    with pytest.raises(InputError, match="unexpected keys .*normalize.mean"):
        load_weights(lenet(), "theirs.ckpt", Preset())


@pytest.mark.parametrize(
    ("entry", "prefix"), [("state_dict", "1.module."), ("state_dict", "net.1."), (None, "1."), (None, "module.model.")]
)
def test_a_normalisation_that_the_file_does_not_store_must_be_stated(entry, prefix):
    state, images = prefixed(prefix, body := lenet()), torch.rand(2, 1, 28, 28)
    torch.save({entry: state} if entry else state, "theirs.pt")
    with pytest.raises(InputError, match="Name the preset .* or give `mean` and `std`"):
        Network("lenet", weights="theirs.pt")
    assert torch.equal(Network("lenet", weights="theirs.pt", mean=[0.5], std=[2])(images), body((images - 0.5) / 2))
    if "1." in prefix:
        with pytest.raises(InputError, match="lacks a layer before it"):
            load_weights(lenet(), "theirs.pt", Preset())


@pytest.mark.parametrize("key", ["mean", "normalize.std", "temperature", "fc2.bias", "model.aux1.bias"])
def test_no_weight_that_may_change_the_logits_is_dropped(key):
    torch.save({"state_dict": prefixed("model.", lenet()) | {key: torch.ones(10)}}, "theirs.ckpt")
    with pytest.raises(InputError, match=f"unexpected keys .*{key.removeprefix('model.')}"):
        Network("lenet", weights="theirs.ckpt")


def test_the_wrong_preset_and_our_own_checkpoint_are_refused():
    torch.save({"state_dict": prefixed("model.", lenet())}, "theirs.ckpt")
    with pytest.raises(InputError, match="does not fit the preset cohen-mnist"):
        Network("lenet", weights="theirs.ckpt", preset="cohen-mnist")
    with pytest.raises(InputError, match="--ckpt_path"):
        Network("lenet", weights=Path(__file__).parents[1] / "fixtures" / "checkpoint-format-1.ckpt")
