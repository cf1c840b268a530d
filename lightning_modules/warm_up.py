"""What lets IBP train on a short ramp (Shi et al., 2021, https://arxiv.org/abs/2103.17268)."""

import math

import torch
from torch import Tensor, nn

from certgap.networks import Network

#: A ratio of at least this costs nothing.
TOLERANCE = 0.5


def weights(network: nn.Module) -> list[Tensor]:
    """Those of the convolutions and linear layers, in the order in which the network lists them."""
    return [layer.weight for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def initialise(network: nn.Module) -> None:
    """Draw weights with deviation √(2π) / fan-in, so that intervals do not grow.

    The last layer keeps its weights, as do frozen layers and any `Network` that has loaded some.
    """
    loaded = (part for part in network.modules() if isinstance(part, Network) and part.pretrained)
    kept = {weight for part in loaded for weight in part.parameters()}
    for weight in weights(network)[:-1]:
        if weight.requires_grad and weight not in kept:
            nn.init.normal_(weight, std=math.sqrt(2 * math.pi) / weight[0].numel())


def penalty(input_width: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """For the bounds on one ReLU layer's input: for growing wider than the image's, and for lopsided signs.

    The second part compares the surely active neurons with the surely inactive ones, and is 0 unless there are both.
    """
    centre = (lower + upper) / 2
    with torch.no_grad():
        sides = torch.stack([lower > 0, upper < 0]).to(centre.dtype).flatten(1)
    flat = centre.flatten()
    sums = torch.stack([sides @ flat.abs(), sides @ (flat - flat.mean()).square()])
    balance = _shortfall(sums.amin(1), sums.amax(1)).sum() * (sides.amax(1).amin() > 0)
    return _shortfall(input_width, (upper - lower).mean()) + balance


def _shortfall(small: Tensor, large: Tensor) -> Tensor:
    return (1 - small / (TOLERANCE * large).clamp_min(1e-12)).relu()
