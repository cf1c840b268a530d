"""The small networks of the certification literature, with the parameter names of their published checkpoints."""

from collections import OrderedDict

from torch import nn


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
