"""A network that can be described in plain values, and so travel inside a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from certgap.errors import InputError, check_choice, check_count
from certgap.networks import zoo
from certgap.networks.normalize import Normalize
from certgap.networks.weights import PRESETS, Preset, Weights, follows_a_layer


class Network(nn.Sequential):
    """An architecture by name, behind its normalisation: images in [0, 1] go in, and logits come out.

    Args:
        name: `lenet5`, `lenet`, `ibp_small`, `cifar_resnet20`, `cifar_resnet110`, `resnet18_fine_stem`,
            `cnn4`, `cnn4_clipped`, `cnn7`, `orthogonal_mlp`, `aol`,
            `timm/NAME`, `torchvision/NAME`, `hf/NAME` or `hf/FOLDER` for Hugging Face's, or `onnx` for a file.
        classes: The number of classes; by default, the architecture's usual one.
        channels: The channels of the images. One channel is repeated for an architecture that reads three.
        mean: Subtracted from each channel. By default that of the preset or the pretrained weights, or else 0.
        std: Divides each channel. By default that of the preset or the pretrained weights, or else 1.
        pretrained: Download the library's weights.
        weights: A state dict, a safetensors file, a training checkpoint that holds a state dict, or an ONNX file.
        preset: The code base and data set of `weights`, such as `cohen-cifar10`.
        size: The side of the images, for an architecture that is built for one size, such as a vision transformer.
            By default that of the pretrained weights or of a torchvision ViT's `weights`, or else the usual one,
            which for ours is 28 with one channel and 32 with more.
        resize: Scale the images to this side, bicubically, inside the network. Noise and radii stay on the originals.
        definition: The architecture of an ONNX or Hugging Face network, as a checkpoint stores it.
        width: The channels or units of the first layer, for our architectures from `cnn4` to `aol`.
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
        size: int | None = None,
        resize: int | None = None,
        definition: str | None = None,
        width: int | None = None,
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
        for setting, side in (("size", size), ("resize", resize), ("width", width)):
            if side is not None:
                check_count(setting, side, 4096)
        convention = PRESETS[preset] if preset else Preset()
        if name == "onnx":
            file, built = None, zoo.from_onnx(weights, definition, channels, size)
        elif str(weights).endswith(".onnx"):
            raise InputError(f"{weights} holds an architecture too: name the network `onnx`, not {name}")
        else:
            file = None if weights is None else Weights.read(weights, convention)
            size = size or (zoo.size_of(file.state) if file else None)
            built = zoo.build(name, classes, channels, pretrained, size, width, definition)
        if width != built.width:
            raise InputError(f"{name} has no `width` to set")
        if classes not in (None, built.classes):
            raise InputError(f"the network has {built.classes} classes, not {classes}")
        if channels not in (None, 1, built.channels):
            raise InputError(f"{name} reads images of {built.channels} channels or of 1, not {channels}")
        mean, std = mean or convention.mean or built.mean, std or convention.std or built.std
        if file:
            prefix, stored = file.load_into(built.body, normalised=True)
            if stored:
                mean, std = _as_stored("mean", mean, stored["mean"]), _as_stored("std", std, stored["std"])
            else:
                _check_prefix(file, prefix, preset, stated=bool(mean or std))

        def per_channel(values: Sequence[float]) -> list[float]:
            if len(values) not in (1, built.channels):
                raise InputError(f"{name} reads {built.channels} channels, but mean or std has {len(values)} values")
            return [float(value) for value in values] * (built.channels // len(values))

        mean, std = per_channel(mean or [0.0]), per_channel(std or [1.0])
        self.add_module("normalize", Normalize(mean, std))
        if resize:
            self.add_module("resize", nn.Upsample((resize, resize), mode="bicubic"))
        self.add_module("body", built.body)
        #: Whether the constructor loaded every weight.
        self.loaded = built.trained or weights is not None
        #: Whether it loaded any.
        self.pretrained = pretrained or self.loaded
        #: Arguments that rebuild this network, without its weights.
        self.spec: dict[str, Any] = {"name": name, "classes": built.classes, "channels": channels}
        self.spec |= {"mean": mean, "std": std}
        optional = {"size": built.size, "resize": resize, "width": width, "definition": built.definition}
        self.spec |= {key: value for key, value in optional.items() if value}


def _as_stored(name: str, given: Sequence[float] | None, stored: Tensor) -> Sequence[float]:
    """The mean or std in the file of a whole `Network`, unless another is given."""
    values = stored.flatten().tolist()
    if given and not (len(given) in (1, len(values)) and np.allclose(given, values)):
        raise InputError(f"the network's {name} is {list(given)}, but its weights need {np.round(values, 6).tolist()}")
    return given or values


def _check_prefix(file: Weights, prefix: str, preset: str | None, stated: bool) -> None:
    """Refuse keys that are not the preset's, or that show a normalisation which is neither stored nor `stated`."""
    if preset:
        if prefix not in ("", *PRESETS[preset].prefixes):
            raise InputError(f"{file.path} does not fit the preset {preset}: its keys start with {prefix!r}")
    # The CAA authors save a bare state dict of a wrapper that normalises for its `model`.
    elif not stated and (follows_a_layer(prefix) or (prefix == "model." and file.entry is None)):
        raise InputError(
            f"the keys of {file.path} start with {prefix!r}, as behind a normalisation that the file does not store. "
            f"Name the preset of the code that wrote it ({', '.join(PRESETS)}), or give `mean` and `std` "
            "([0] and [1] for none)"
        )
