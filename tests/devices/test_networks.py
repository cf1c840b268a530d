"""Converted and denoised networks give the CPU's logits and gradients on a GPU."""

import pytest
import torch

from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.sampling import input_gradient
from certgap.networks import Denoised, Denoiser, DiffusionDenoiser, Network
from tests.lightning_modules.test_denoiser import diffusion_folder
from tests.networks.test_onnx import written
from tests.oracles import SHAPE, linear


def diffused():
    diffusion_folder()
    return Denoised(DiffusionDenoiser("diffusion", 0.25), linear())


def converted():
    nodes = [("Pad", "x pads", "a", {}), ("Div", "a two", "b", {}), ("Reshape", "b flat", "y", {})]
    path = written(nodes, [1, *SHAPE], pads=[0, 0, 1, 0, 0, 0, 0, 1], two=torch.tensor(2.0), flat=[1, 25])
    return Denoised(Denoiser(), Network("onnx", weights=path))


@pytest.mark.parametrize("make", [converted, diffused])
def test_logits_and_gradients_are_the_cpus(make, device):
    def results(network, images):
        logits = network(images)
        return logits.cpu(), input_gradient(network, images, torch.ones_like(logits)).cpu()

    network, images = frozen_copy(make()), torch.rand(3, *SHAPE)
    with true_float32(device):
        found = results(frozen_copy(network, device=device), images.to(device))
    torch.testing.assert_close(found, results(network, images), rtol=1e-3, atol=1e-4)
