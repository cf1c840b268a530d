"""A network that can be described in plain values, and so travel inside a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from certgap.errors import InputError, check_choice, check_count
from certgap.networks import zoo
from certgap.networks.normalize import Normalize
from certgap.networks.weights import PRESETS, Preset, load_weights


class Network(nn.Sequential):
    """An architecture by name, behind its normalisation: images in [0, 1] go in, and logits come out.

    Args:
        name: `lenet5`, `lenet`, `ibp_small`, `cifar_resnet20`, `cifar_resnet110`, `resnet18_fine_stem`,
            `timm/NAME` or `torchvision/NAME`.
        classes: The number of classes; by default, the architecture's usual one.
        channels: The channels of the images. One channel is repeated for an architecture that reads three.
        mean: Subtracted from each channel. By default that of the preset or the pretrained weights, or else 0.
        std: Divides each channel. By default that of the preset or the pretrained weights, or else 1.
        pretrained: Download the library's weights.
        weights: A state dict, a safetensors file or, with `preset`, a checkpoint of another code base.
        preset: The code base and data set of `weights`, such as `cohen-cifar10`.
    """

    def __init__(
        self,
        name: str,
        classes: int | None = None,
        channels: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        pretrained: bool = False,
        weights: str | Path | None = None,
        preset: str | None = None,
    ) -> None:
        super().__init__()
        if preset is not None:
            check_choice("preset", preset, PRESETS)
            if weights is None:
                raise InputError(f"preset {preset} describes a file: name it with `weights`")
        if pretrained and weights is not None:
            raise InputError("give either `pretrained` or `weights`, not both")
        if classes is not None:
            check_count("classes", classes, 1_000_000, least=2)
        convention = PRESETS[preset] if preset else Preset()
        built = zoo.build(name, classes, channels, pretrained)
        if channels not in (None, 1, built.channels):
            raise InputError(f"{name} reads images of {built.channels} channels or of 1, not {channels}")
        if weights is not None:
            load_weights(built.body, weights, convention)

        def per_channel(values: Sequence[float]) -> list[float]:
            if len(values) not in (1, built.channels):
                raise InputError(f"{name} reads {built.channels} channels, but mean or std has {len(values)} values")
            return [float(value) for value in values] * (built.channels // len(values))

        mean = per_channel(mean or convention.mean or built.mean or [0.0])
        std = per_channel(std or convention.std or built.std or [1.0])
        self.add_module("normalize", Normalize(mean, std))
        self.add_module("body", built.body)
        #: Whether the constructor loaded every weight.
        self.loaded = built.trained or weights is not None
        #: Arguments that rebuild this network, without its weights.
        self.spec: dict[str, Any] = {"name": name, "classes": built.classes, "channels": channels}
        self.spec |= {"mean": mean, "std": std}
