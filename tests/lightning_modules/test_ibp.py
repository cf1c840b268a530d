"""IBP training on a class with its own `forward`."""

import copy
import math

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from certgap.certification.bounds import retracing
from certgap.errors import InputError
from certgap.lightning_modules import IBPModule
from certgap.networks import Normalize
from tests.certification.test_tracing import Own
from tests.devices.stand_in import DEVICE, stand_in
from tests.lightning_modules.test_training import UNSAVED


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 3, 3), nn.Conv2d(3, 3, 3, padding=1, bias=False)
        self.norm, self.head = nn.BatchNorm2d(3), nn.Linear(12, 3)
        self.norm.weight.data = torch.tensor([0.7, -1.2, 0.4])

    def forward(self, x):
        x = F.relu(self.first((x - 0.13) / 0.31))
        y = self.norm(self.second(x))
        y += x
        return self.head(torch.tanh(y).view(len(x), -1))

    def worst_logits(self, x, labels, epsilon, norm):
        """Gowal et al.'s formulas, with lower and upper ends, and the statistics of the clean batch."""

        def through(product, weight, low, high):
            rising, falling = weight.clamp_min(0), weight.clamp_max(0)
            return product(low, rising) + product(high, falling), product(high, rising) + product(low, falling)

        if norm == 2:
            reach = epsilon / 0.31 * self.first.weight.flatten(1).norm(dim=1).view(-1, 1, 1)
            ends = (self.first((x - 0.13) / 0.31) + side * reach for side in (-1, 1))
        else:
            box = (((x + side * epsilon).clamp(0, 1) - 0.13) / 0.31 for side in (-1, 1))
            ends = (end + self.first.bias.view(-1, 1, 1) for end in through(F.conv2d, self.first.weight, *box))
        low, high = map(F.relu, ends)
        clean = self.second(F.relu(self.first((x - 0.13) / 0.31)))
        variance, mean = torch.var_mean(clean, (0, 2, 3), correction=0, keepdim=True)
        ends = through(lambda x, weight: F.conv2d(x, weight, padding=1), self.second.weight, low, high)
        scale, shift = (values.view(-1, 1, 1) for values in self.norm.parameters())
        a, b = ((end - mean) / (variance + 1e-5).sqrt() * scale + shift for end in ends)
        low, high = (a.minimum(b) + low).tanh().flatten(1), (a.maximum(b) + high).tanh().flatten(1)
        rows = self.head.weight - self.head.weight[labels, None]
        worst = through(lambda x, weight: (weight @ x[..., None])[..., 0], rows, low, high)[1]
        return worst + self.head.bias - self.head.bias[labels, None]


def batch(channels=1):
    return torch.rand(6, channels, 4, 4), torch.arange(6) % 3


def fit(network, **options):
    loader, trainer = DataLoader(TensorDataset(*batch()), 3), Trainer(max_epochs=2, **UNSAVED | options)
    trainer.fit(IBPModule(network, 0.01), loader, loader)
    return trainer


@pytest.mark.parametrize("norm", [2, math.inf])
def test_the_loss_and_its_gradients_are_those_of_the_formulas_at_each_step(norm):
    network, (images, labels) = Skipping(), batch()
    module, optimizer = IBPModule(network, 0.03, norm, kappa=0), torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := module.losses(images, labels)["loss"]).backward()
        expected = F.cross_entropy(network.worst_logits(images, labels, 0.03, norm), labels)
        torch.testing.assert_close(loss, expected)
        gradients = torch.autograd.grad(expected, list(network.parameters()))
        torch.testing.assert_close(tuple(parameter.grad for parameter in network.parameters()), gradients)
        optimizer.step()
    assert network.norm.training and network.norm.num_batches_tracked == 3


def test_a_kept_recording_follows_the_weights_and_any_change_of_the_network(monkeypatch):
    body = Normalize([0.5] * 3, [0.2] * 3), nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.LeakyReLU(), nn.Flatten()
    network, (images, labels) = nn.Sequential(*body, nn.Linear(8, 3)), batch()
    module, recorded, record = IBPModule(network, 0.1), [], retracing.record
    monkeypatch.setattr(retracing, "record", lambda n, image: recorded.append(n) or record(n, image))
    changes = [
        lambda: None,
        torch.optim.AdamW(network.parameters(), 0.1, fused=True).step,
        torch.optim.SGD(network.parameters(), 0.1).step,
        lambda: setattr(network[3], "negative_slope", 0.5),
        lambda: network.__setitem__(3, nn.Tanh()),
        lambda: setattr(network[5].weight, "data", torch.randn(3, 8)),
        lambda: setattr(network[5], "weight", nn.Parameter(network[5].weight.detach())),
    ]
    for change in changes:
        change()
        module.zero_grad()
        for each in (fresh := copy.deepcopy(module), module):
            each.losses(images, labels)["loss"].backward()
        torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (module, fresh)))
    assert recorded.count(network) == len(changes) - 2


def test_the_bounds_stay_in_float32_under_autocast():
    module, (images, labels) = IBPModule(Skipping().eval(), 0.03), batch()
    with torch.autocast("cpu"):
        found = module.losses(images, labels)["worst_case"]
    assert found == module.losses(images, labels)["worst_case"]


def test_what_validation_traces_in_inference_mode_serves_training_too():
    layers = Normalize([0.5] * 3, [0.2] * 3), nn.AvgPool2d(2), nn.ReLU(), nn.ReflectionPad2d(1), nn.Flatten()
    module, (images, labels) = IBPModule(nn.Sequential(nn.Conv2d(1, 1, 1), *layers, nn.Linear(48, 3))), batch()
    pooled = IBPModule(nn.Sequential(*layers, nn.Linear(48, 3)), 1e-6)
    with torch.inference_mode():
        module.validation_metrics(images.clone(), labels)
        metrics = pooled.validation_metrics(images.clone(), pooled(images).argmax(1))
    module.losses(images, labels)["loss"].backward()
    assert metrics["val/verified"] == 1 and module.network[0].weight.grad.any()


def test_later_steps_never_wait_for_a_gpu():
    with stand_in() as usage:
        layers = Normalize([0.5] * 3, [0.2] * 3), nn.Conv2d(3, 2, 1), nn.ConstantPad2d(1, 0.5), nn.ReLU(), nn.Flatten()
        module = IBPModule(nn.Sequential(*layers, nn.Linear(72, 3))).to(DEVICE)
        images, labels = (tensor.to(DEVICE) for tensor in batch())
        module.losses(images, labels)
        waits = usage.waits
        module.losses(images, labels)["loss"].backward()
        assert usage.waits == waits


def test_a_network_that_changes_its_input_is_bounded_around_the_images():
    (images, labels), changing, plain = batch(), Own(lambda n, x: x.sub_(0.5)), Own(lambda n, x: x - 0.5)
    plain.load_state_dict(changing.state_dict())
    assert IBPModule(changing).losses(images.clone(), labels) == IBPModule(plain).losses(images, labels)


def frozen_by_no_grad(n, x):
    with torch.no_grad():
        return x + n.shift


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda n, x: F.gelu(x), "`gelu`"),
        (lambda n, x: x - x.mean(), "depend on the batch"),
        (frozen_by_no_grad, "while gradients are off"),
        (lambda n, x: n.shift.repeat(len(x), 1, 1, 1).add_(x), "trained weights alone"),
    ],
)
def test_an_unsupported_network_is_refused_before_its_first_step(function, words):
    weight = (network := Own(function)).head.weight.clone()
    with pytest.raises(InputError, match=words):
        fit(network)
    assert torch.equal(network.head.weight, weight)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_a_class_of_ones_own_trains_and_validates(precision):
    trainer = fit(Skipping(), precision=precision)
    assert (
        trainer.global_step == 4
        and trainer.callback_metrics["val/verified"] <= trainer.callback_metrics["val/accuracy"]
    )
