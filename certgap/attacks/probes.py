"""Random directions for an attack without gradients. An image's last two dimensions are its height and width."""

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.geometry import each

#: The width of `blur`, as a share of the image's: 5 pixels on MNIST.
BLUR = 1 / 6


def smooth_noise(like: Tensor, cells: int) -> Tensor:
    """Normals on a grid of so many cells a side, shifted at random and scaled up.

    That leaves few values to estimate, which a classifier responds to most. A flat input gets white noise.
    """
    if like.ndim < 3 or cells >= max(like.shape[-2:]):
        return torch.randn_like(like)
    height, width = like.shape[-2:]
    coarse = like.new_empty(len(like), like[0].numel() // (height * width), cells + 1, cells + 1).normal_()
    spare = height // cells + 1, width // cells + 1
    fine = F.interpolate(coarse, (height + spare[0], width + spare[1]), mode="bilinear")
    top, left = (int(torch.randint(most + 1, (), device="cpu")) for most in spare)
    return fine[..., top : top + height, left : left + width].reshape(like.shape)


def blur(images: Tensor) -> Tensor:
    """The mean of each value's neighbourhood."""
    if images.ndim < 3:
        return images
    planes = images.reshape(len(images), -1, *images.shape[-2:])
    rows, columns = (int(BLUR * size / 2) for size in images.shape[-2:])
    for reach in ((rows, 0), (0, columns)):
        planes = F.avg_pool2d(planes, (2 * reach[0] + 1, 2 * reach[1] + 1), 1, reach, count_include_pad=False)
    return planes.reshape(images.shape)


def relative(sizes: Tensor) -> Tensor:
    """Each image over its mean, or zero."""
    return sizes / each(sizes.flatten(1).mean(1), sizes).clamp_min(1e-12)


def contrast(images: Tensor) -> Tensor:
    """How much each image varies around each value, relative to its mean variation."""
    return relative(blur((images - blur(images)).abs()))
