"""Input normalisation as a layer, so that noise and distances stay in [0, 1] space."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certgap.errors import InputError


class Normalize(nn.Module):
    """`(x - mean) / std` for each channel. Three values repeat a one-channel image to three channels."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        if len(mean) != len(std) or not all(value > 0 for value in std):
            raise InputError(f"mean and std need one value a channel, with std above 0, not {mean} and {std}")
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std
