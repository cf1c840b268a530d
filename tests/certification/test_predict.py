"""Deployment: `predict`, the set-up that calls share, and `Trainer.predict`."""

import copy
import gc
import math
import weakref

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from certgap.certification import IntervalBounds, Smoothing
from certgap.datamodules import MNISTDataModule
from certgap.errors import InputError
from certgap.lightning_modules import GaussianNoiseModule, IBPModule
from tests.oracles import at_distances, dataset, linear

IMAGES, LABELS = at_distances([0.6, -0.6])
SIGN = 1


class Signed(nn.Module):
    shared = 1

    def __init__(self):
        super().__init__()
        self.inner, self.options = linear(), {"sign": 1}

    def forward(self, x):
        return self.inner(x) * (SIGN * self.shared * self.options["sign"])


@pytest.fixture
def bound(monkeypatch):
    """Weak references to the models that are set up."""
    models, bind = [], Smoothing.bind

    def watched(*arguments):
        models.append(weakref.ref(model := bind(*arguments)))
        return model

    monkeypatch.setattr(Smoothing, "bind", watched)
    return models


def predict(network, images=IMAGES):
    return Smoothing(sigma=0.5, alpha=1e-6).predict(network, images)


def test_a_clear_image_takes_few_draws_and_a_tie_abstains():
    seen, network = [], linear()
    network.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    certifier, noises = Smoothing(sigma=0.1), []
    for _ in range(3):
        seen.clear()
        assert certifier.predict(network, IMAGES[:1]).tolist() == [1]
        noises.append(seen[-1])
    assert sum(map(len, seen)) < 20 and not torch.equal(*noises[1:])
    assert predict(linear(), at_distances([0.0, 0.1])[0]).tolist() == [-1, 1]


def test_images_outside_the_box_are_refused():
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        predict(linear(), IMAGES - 1)


def test_calls_share_their_set_up_until_the_network_is_gone(bound):
    network = Signed()
    for count in (1, 2, 1):
        assert torch.equal(predict(network, IMAGES[:count]), LABELS[:count])
        Smoothing(200, sigma=0.5).certify(network, IMAGES)
    assert len(bound) == 2
    Smoothing(200, sigma=0.25).certify(network, IMAGES)
    assert len(bound) == 3
    del network
    gc.collect()
    assert not any(model() for model in bound)


def flip_weights(network, _):
    for parameter in network.parameters():
        parameter.data.numpy()[:] *= -1


@pytest.mark.parametrize(
    "change",
    [
        flip_weights,
        lambda network, _: network.options.update(sign=-1),
        lambda network, _: setattr(network, "inner", linear(scale=-1)),
        lambda network, _: network.inner.register_forward_hook(lambda _, __, logits: -logits),
        lambda _, patch: patch.setattr(Signed, "shared", -1),
        lambda _, patch: patch.setattr(Signed, "forward", lambda self, x: -self.inner(x)),
        lambda _, patch: patch.setitem(globals(), "SIGN", -1),
    ],
)
def test_a_changed_network_is_never_served_from_a_stale_copy(change, monkeypatch):
    network = Signed()
    assert torch.equal(predict(network), LABELS)
    change(network, monkeypatch)
    assert torch.equal(predict(network), 1 - LABELS)


def test_a_bound_certifier_follows_the_weights_too():
    network = linear()
    assert torch.equal(IntervalBounds().certify(network, IMAGES).prediction, LABELS)
    flip_weights(network, None)
    assert torch.equal(IntervalBounds().certify(network, IMAGES).prediction, 1 - LABELS)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_network_that_cannot_be_compared_is_set_up_each_time(bound):
    network = torch.jit.script(linear())
    assert torch.equal(predict(network), LABELS) and torch.equal(predict(network), LABELS) and len(bound) == 2


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("make", "scale", "error"),
    [(lambda: GaussianNoiseModule(linear(), 0.5), 1, 0.1), (lambda: IBPModule(linear(), norm=math.inf), 4, 1e-3)],
)
def test_the_trainer_gives_predictions_and_radii(make, scale, error, labelled):
    data = dataset(6)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    batches = trainer.predict(make(), DataLoader(data if labelled else data.tensors[0], batch_size=5))
    prediction, radius = (torch.cat([batch[key] for batch in batches]) for key in ("prediction", "radius"))
    assert torch.equal(prediction, data.tensors[1])
    assert (scale * radius).tolist() == pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6, 0.7], abs=error)


def test_the_trainer_predicts_on_our_data_modules(mnist_root):
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, limit_predict_batches=1)
    (batch,) = trainer.predict(IBPModule(linear((1, 28, 28))), MNISTDataModule(mnist_root, batch_size=3))
    assert batch["radius"].shape == (3,) and batch["radius"].min() > 0


def test_screening_is_calibrated_on_each_calls_own_images():
    """In bf16 these weights are ±1, which is harmless on a black image and gives a white one the wrong class."""
    layer, white = nn.Linear(784, 2), torch.ones(1, 784)
    layer.weight.data = torch.stack([torch.tensor([1.0, -1]).repeat(392) + 0.0018, torch.zeros(784)])
    layer.bias.data = torch.tensor([0, 0.7])
    certifier = Smoothing(sigma=0.009, precision="screened", alpha=1e-6)
    for _ in range(4):
        network = copy.deepcopy(layer)
        assert [certifier.predict(network, image).item() for image in (0 * white, white)] == [1, 0]


def test_a_change_that_only_noisy_images_show_is_noticed(bound, monkeypatch):
    network = nn.Sequential(Clipping(), linear())
    predict(network)
    monkeypatch.setattr(Clipping, "limits", (0, 1))
    predict(network)
    assert len(bound) == 2


class Clipping(nn.Module):
    limits = (-9, 9)

    def forward(self, x):
        return x.clamp(*self.limits)


def test_weights_that_are_loaded_during_the_set_up_reach_the_next_call(monkeypatch):
    network, bind = linear(), Smoothing.bind

    def bind_and_load(*arguments):
        model = bind(*arguments)
        network.load_state_dict(linear(scale=-1).state_dict())
        return model

    monkeypatch.setattr(Smoothing, "bind", bind_and_load)
    assert torch.equal(predict(network), LABELS) and torch.equal(predict(network), 1 - LABELS)
