"""From a name to an architecture: ours, timm's, torchvision's, Hugging Face's, or an ONNX file's."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from certgap.errors import InputError, one_line
from certgap.networks import architectures
from certgap.networks.built import Architecture
from certgap.networks.extras import needs_extra

# name: (builder, usual classes, usual channels)
_OURS: dict[str, tuple[Callable[[int, int], nn.Module], int, int]] = {
    "lenet5": (architectures.lenet5, 10, 1),
    "lenet": (architectures.lenet, 10, 1),
    "ibp_small": (architectures.ibp_small, 10, 1),
    "cifar_resnet20": (partial(architectures.cifar_resnet, 20), 10, 3),
    "cifar_resnet110": (partial(architectures.cifar_resnet, 110), 10, 3),
    "resnet18_fine_stem": (architectures.resnet18_fine_stem, 1000, 3),
}
#: Those that are built for a size and a width, and their usual channels.
_SCALABLE: dict[str, tuple[Callable[..., nn.Module], int]] = {
    "cnn4": (architectures.cnn4, 1),
    "cnn4_clipped": (architectures.cnn4_clipped, 1),
    "cnn7": (architectures.cnn7, 3),
    "orthogonal_mlp": (architectures.orthogonal_mlp, 1),
    "aol": (architectures.aol, 3),
}


def size_of(state: Mapping[str, Tensor]) -> int | None:
    """The side of the images that a torchvision ViT's weights are for: one position a patch, and one for the class."""
    positions = [value for key, value in state.items() if key.endswith("encoder.pos_embedding")]
    patches = [value for key, value in state.items() if key.endswith("conv_proj.weight")]
    return isqrt(positions[0].shape[1] - 1) * patches[0].shape[-1] if positions and patches else None


def build(
    name: str,
    classes: int | None,
    channels: int | None,
    pretrained: bool,
    size: int | None,
    width: int | None,
    definition: str | None,
) -> Architecture:
    """One of ours, `timm/NAME`, `torchvision/NAME` or `hf/NAME`. Any other bare name is timm's, else torchvision's."""
    if name.startswith("hf/"):
        with needs_extra("huggingface"):
            from certgap.networks import hugging_face
        return hugging_face.build(name.removeprefix("hf/"), classes, pretrained, size, definition)
    if pretrained and name in _OURS | _SCALABLE:
        raise InputError(f"{name} has no pretrained weights: train it, or name a file with `weights`")
    if name in _SCALABLE:
        scalable, usual_channels = _SCALABLE[name]
        classes, channels = classes or 10, channels or usual_channels
        size = size or (28 if channels == 1 else 32)
        body = scalable(classes, channels, size, **({"width": width} if width else {}))
        return Architecture(body, classes, channels, size=size, width=width)
    if name in _OURS:
        if size:
            raise _takes_no_size(name)
        builder, usual_classes, usual_channels = _OURS[name]
        classes, channels = classes or usual_classes, channels or usual_channels
        return Architecture(builder(classes, channels), classes, channels)

    import timm  # these two imports take seconds
    from torchvision import models

    library, _, model = name.rpartition("/")
    classifiers = models.list_models(models)
    if library in ("", "timm") and timm.is_model(model):
        return _from_timm(model, classes, pretrained, size)
    if library in ("", "torchvision") and model in classifiers:
        return _from_torchvision(model, classes, pretrained, size)
    known = [*_OURS, *_SCALABLE, *(f"timm/{n}" for n in timm.list_models()), *(f"torchvision/{n}" for n in classifiers)]
    close = get_close_matches(name, known) or get_close_matches(f"timm/{model}", known, cutoff=0.8) or _OURS
    raise InputError(f"unknown model name {name!r}; try {', '.join(close)}")


def from_onnx(path: str | Path | None, definition: str | None, channels: int | None, size: int | None) -> Architecture:
    """The classifier in an ONNX file, or else the architecture alone from its `definition`."""
    with needs_extra("onnx"):
        from certgap.networks import onnx_network
    if path is not None:
        return onnx_network.from_file(Path(path).expanduser(), channels, size)
    if definition is None:
        raise InputError("an ONNX network needs its file as `weights`")
    return onnx_network.from_definition(definition, channels)


def _takes_no_size(name: str) -> InputError:
    return InputError(f"{name} is not built for a `size`: that is for vision transformers, and {', '.join(_SCALABLE)}")


def _from_timm(name: str, classes: int | None, pretrained: bool, size: int | None) -> Architecture:
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"unknown model name {name!r}: {error}") from error
    if size and not (config and config.fixed_input_size):
        raise _takes_no_size(name)
    options: dict[str, Any] = {"img_size": size} if size else {}
    body = timm.create_model(name, pretrained=pretrained, num_classes=classes, **options)
    classes = classes or int(body.num_classes)  # type: ignore[arg-type]
    if pretrained and config:
        mean, std = tuple(config.mean), tuple(config.std)
        return Architecture(body, classes, config.input_size[0], mean, std, classes == config.num_classes, size)
    return Architecture(body, classes, config.input_size[0] if config else 3, size=size)


def _from_torchvision(name: str, classes: int | None, pretrained: bool, size: int | None) -> Architecture:
    from torchvision import models

    # These two normalise again inside `forward` when pretrained, to mean and std 0.5, and add heads for training.
    inception = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "transform_input": False, "init_weights": not pretrained} if inception else {}
    sized = name.startswith(("vit_", "maxvit_"))
    if size and not sized:
        raise _takes_no_size(name)
    classes = classes or 1000
    if not pretrained:
        sizing = {} if not size else {"image_size": size} if name.startswith("vit_") else {"input_size": (size, size)}
        try:
            body = models.get_model(name, num_classes=classes, **options, **sizing)
        except (AssertionError, ValueError) as error:
            raise InputError(f"{name} cannot be built for size {size}: {one_line(error)}") from error
        return Architecture(body, classes, 3, size=size)
    if classes != 1000:
        raise InputError(f"torchvision's pretrained {name} has 1000 classes, not {classes}; timm can replace the head")
    weights = models.get_model_weights(name)["DEFAULT"]
    own_size = weights.meta["min_size"][0] if sized else None
    if size not in (None, own_size):
        raise InputError(f"torchvision's pretrained {name} reads images of size {own_size}, not {size}")
    body = models.get_model(name, weights=weights)
    if inception:
        state, body = body.state_dict(), models.get_model(name, **options)
        body.load_state_dict({key: state[key] for key in body.state_dict()})
    preset = weights.transforms()
    mean, std = ((0.5,) * 3,) * 2 if inception else (tuple(preset.mean), tuple(preset.std))
    return Architecture(body, classes, 3, mean, std, trained=True, size=own_size)
