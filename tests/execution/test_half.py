import pytest
import torch
from torch import nn

from certgap.execution.half import in_half
from certgap.execution.modes import frozen_copy
from certgap.networks import Network


@pytest.mark.parametrize(
    ("name", "shape"), [("lenet", (1, 28, 28)), ("torchvision/resnet18", (1, 28, 28)), ("cifar_resnet20", (3, 16, 16))]
)
@torch.no_grad()
def test_bf16_is_close_to_float32_and_changes_no_input(name, shape):
    network, images = frozen_copy(Network(name, 10, shape[0], [0.4], [0.3])), torch.rand(4, *shape)
    exact, before = network(images), images.clone()
    rough = in_half(network, images, torch.bfloat16)(images)
    assert 1e-5 < (rough - exact).abs().max() / exact.abs().max() < 0.03
    assert torch.equal(images, before) and torch.equal(network(images), exact)


def pooled_conv():
    return frozen_copy(nn.Sequential(nn.Conv2d(64, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


@torch.no_grad()
def test_rounding_errors_cancel_on_the_mean_input():
    network, images = pooled_conv(), 2 * torch.rand(64, 64, 6, 6)
    network[0].weight -= network[0].weight.mean((1, 2, 3), keepdim=True)  # small outputs hide no error in their own
    rounded = frozen_copy(network).bfloat16().float()
    ours, nearest = (
        (f(images) - network(images)).mean(0).norm() for f in (in_half(network, images[:4], torch.bfloat16), rounded)
    )
    assert ours < 0.4 * nearest


@torch.no_grad()
def test_a_layer_whose_input_is_zero_keeps_its_weights():
    network, images = pooled_conv(), torch.rand(2, 64, 6, 6)
    torch.testing.assert_close(in_half(network, 0 * images, torch.bfloat16)(images), network(images), rtol=0, atol=0.01)
