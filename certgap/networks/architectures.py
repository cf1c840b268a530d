"""The small networks of the certification literature, with the parameter names of any published checkpoints."""

import math
from collections import OrderedDict
from itertools import pairwise

from torch import nn

from certgap.errors import InputError
from certgap.networks.lipschitz_layers import AOLConv2d, AOLLinear, FirstValues, MaxMin, OrthogonalLinear


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def lenet5(classes: int = 10, channels: int = 1) -> nn.Sequential:
    """LeNet-5 for 28 px images, with 6 and 16 filters."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def lenet(classes: int = 10, channels: int = 1) -> nn.Sequential:
    """The LeNet of published smoothing results on MNIST, with 20 and 50 filters."""
    return _named(
        conv1=nn.Conv2d(channels, 20, 5),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(20, 50, 5),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(800, 500),
        relu3=nn.ReLU(),
        fc2=nn.Linear(500, classes),
    )


def ibp_small(classes: int = 10, channels: int = 1) -> nn.Sequential:
    """Wong and Kolter's network for 28 px images: two convolutions and two linear layers."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, classes)),
    )


def cnn7(classes: int = 10, channels: int = 3, size: int | tuple[int, int] = 32, width: int = 64) -> nn.Sequential:
    """The network of certified training (Shi et al., https://arxiv.org/abs/2103.17268), with batch norm throughout."""
    convs = [(width, 3, 1), (width, 3, 1), (2 * width, 3, 2), (2 * width, 3, 1), (2 * width, 3, 1)]
    return _with_batch_norm(classes, channels, size, convs, 8 * width)


def cnn4(classes: int = 10, channels: int = 1, size: int | tuple[int, int] = 28, width: int = 32) -> nn.Sequential:
    """`ibp_small`, wider and with batch norm. On MNIST it costs a fortieth of `cnn7`."""
    return _with_batch_norm(classes, channels, size, [(width, 4, 2), (2 * width, 4, 2)], 8 * width)


def cnn4_clipped(classes: int = 10, channels: int = 1, size: int = 28, width: int = 32) -> nn.Sequential:
    """`cnn4` on inputs clipped to [0, 1]. Behind a normalisation with a small `std`, that is a threshold on pixels."""
    return nn.Sequential(nn.Hardtanh(0, 1), *cnn4(classes, channels, size, width))


def _with_batch_norm(
    classes: int, channels: int, size: int | tuple[int, int], convs: list[tuple[int, int, int]], hidden: int
) -> nn.Sequential:
    """Padded convolutions, each given as its channels, kernel size and stride, and then two linear layers."""
    layers: list[nn.Module] = []
    sides = [size, size] if isinstance(size, int) else list(size)
    for outputs, kernel, stride in convs:
        padding = (kernel - 1) // 2
        layers += [nn.Conv2d(channels, outputs, kernel, stride, padding), nn.BatchNorm2d(outputs), nn.ReLU()]
        channels, sides = outputs, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    if min(sides) < 1:
        raise InputError(f"size {size} is too small for this architecture")
    layers += [nn.Flatten(), nn.Linear(channels * math.prod(sides), hidden), nn.BatchNorm1d(hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, classes))


def orthogonal_mlp(classes: int = 10, channels: int = 1, size: int = 28, width: int = 256) -> nn.Sequential:
    """Six orthogonal layers, each before MaxMin, and a plain last layer."""
    _check_multiple("width", width, 2)
    sizes = pairwise([channels * size**2, *[width] * 6])
    hidden = (layer for pair in sizes for layer in (OrthogonalLinear(*pair), MaxMin()))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, classes))


def aol(classes: int = 10, channels: int = 3, size: int = 32, width: int = 192) -> nn.Sequential:
    """Prach and Lampert's small network on 4×4 patches (https://arxiv.org/abs/2208.03160). It is 1-Lipschitz.

    Fourteen convolutions have `width` channels, of which a twelfth go on to fourteen linear layers.
    """
    _check_multiple("size", size, 4)
    _check_multiple("width", width, 24)
    if (units := width // 12 * (size // 4) ** 2) < classes:
        raise InputError(f"aol of width {width} has {units} outputs at size {size}, too few for {classes} classes")
    return nn.Sequential(
        *(nn.PixelUnshuffle(4), AOLConv2d(16 * channels, width, 1), MaxMin()),
        *(layer for _ in range(12) for layer in (AOLConv2d(width, width, 3, padding=1), MaxMin())),
        *(AOLConv2d(width, width, 1), nn.Flatten(), FirstValues(units)),
        *(layer for _ in range(13) for layer in (AOLLinear(units, units), MaxMin())),
        *(AOLLinear(units, units), FirstValues(classes)),
    )


def _check_multiple(name: str, value: int, factor: int) -> None:
    if value % factor:
        raise InputError(f"this architecture's {name} must be a multiple of {factor}, not {value}")


def cifar_resnet(depth: int, classes: int = 10, channels: int = 3) -> nn.Sequential:
    """He et al.'s ResNet for CIFAR, of depth 6k + 2, with projection shortcuts."""
    from torchvision.models.resnet import BasicBlock  # importing torchvision takes seconds

    def stage(inputs: int, width: int) -> nn.Sequential:
        stride = width // inputs
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width))
        first = BasicBlock(inputs, width, stride, shortcut if stride > 1 else None)
        return nn.Sequential(first, *(BasicBlock(width, width) for _ in range((depth - 2) // 6 - 1)))

    network = _named(
        conv1=nn.Conv2d(channels, 16, 3, padding=1, bias=False),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        layer1=stage(16, 16),
        layer2=stage(16, 32),
        layer3=stage(32, 64),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(64, classes),
    )
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, BasicBlock):
            nn.init.zeros_(module.bn2.weight)  # blocks start as the identity, or 110 layers diverge at the usual rate
    return network


def resnet18_fine_stem(classes: int = 1000, channels: int = 3) -> nn.Module:
    """The paper's ImageNet network: torchvision's ResNet-18 with a 3×3 stem of stride 1."""
    from torchvision.models import resnet18

    network = resnet18(num_classes=classes)
    network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    return network
