"""Converted and denoised networks give the CPU's logits and gradients on a GPU."""

import pytest
import torch

from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.sampling import input_gradient
from certgap.networks import Denoised, Denoiser, DiffusionDenoiser, Network
from tests.lightning_modules.test_denoiser import diffusion_folder
from tests.networks.test_onnx import Handwritten, exported
from tests.oracles import SHAPE, linear


def diffused():
    diffusion_folder()
    return Denoised(DiffusionDenoiser("diffusion", 0.25), linear())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Denoised(Denoiser(3), Network("onnx", weights=exported(Handwritten(), (1, 3, 6, 5)))), (3, 6, 5)),
        (diffused, SHAPE),
    ],
    ids=["onnx", "diffusion"],
)
def test_logits_and_gradients_are_the_cpus(make, shape, device):
    def results(network, images):
        logits = network(images)
        return logits.cpu(), input_gradient(network, images, torch.ones_like(logits)).cpu()

    network, images = frozen_copy(make()), torch.rand(3, *shape)
    with true_float32(device):
        found = results(frozen_copy(network, device=device), images.to(device))
    torch.testing.assert_close(found, results(network, images), rtol=1e-3, atol=1e-4)
