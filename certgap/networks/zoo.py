"""From a name to an architecture: ours, timm's or torchvision's."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial

from torch import nn

from certgap.errors import InputError
from certgap.networks import architectures

# name: (builder, usual classes, usual channels)
_OURS: dict[str, tuple[Callable[[int, int], nn.Module], int, int]] = {
    "lenet5": (architectures.lenet5, 10, 1),
    "lenet": (architectures.lenet, 10, 1),
    "ibp_small": (architectures.ibp_small, 10, 1),
    "cifar_resnet20": (partial(architectures.cifar_resnet, 20), 10, 3),
    "cifar_resnet110": (partial(architectures.cifar_resnet, 110), 10, 3),
    "resnet18_fine_stem": (architectures.resnet18_fine_stem, 1000, 3),
}


@dataclass(frozen=True)
class Architecture:
    """A built network, the channels that it reads, and the normalisation that its pretrained weights need."""

    body: nn.Module
    classes: int
    channels: int
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    #: All weights are pretrained; a head for other classes is not.
    trained: bool = False


def build(name: str, classes: int | None, channels: int | None, pretrained: bool) -> Architecture:
    """Build one of ours, `timm/NAME` or `torchvision/NAME`. Any other bare name is timm's, else torchvision's."""
    if name in _OURS:
        if pretrained:
            raise InputError(f"{name} has no pretrained weights: train it, or name a file with `weights`")
        builder, usual_classes, usual_channels = _OURS[name]
        classes, channels = classes or usual_classes, channels or usual_channels
        return Architecture(builder(classes, channels), classes, channels)

    import timm  # these two imports take seconds
    from torchvision import models

    library, _, model = name.rpartition("/")
    classifiers = models.list_models(models)
    if library in ("", "timm") and timm.is_model(model):
        return _from_timm(model, classes, pretrained)
    if library in ("", "torchvision") and model in classifiers:
        return _from_torchvision(model, classes, pretrained)
    known = [*_OURS, *(f"timm/{n}" for n in timm.list_models()), *(f"torchvision/{n}" for n in classifiers)]
    close = get_close_matches(name, known) or get_close_matches(f"timm/{model}", known, cutoff=0.8) or _OURS
    raise InputError(f"unknown model name {name!r}; try {', '.join(close)}")


def _from_timm(name: str, classes: int | None, pretrained: bool) -> Architecture:
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"unknown model name {name!r}: {error}") from error
    body = timm.create_model(name, pretrained=pretrained, num_classes=classes)
    classes = classes or int(body.num_classes)  # type: ignore[arg-type]
    if pretrained and config:
        return Architecture(
            body, classes, config.input_size[0], tuple(config.mean), tuple(config.std), classes == config.num_classes
        )
    return Architecture(body, classes, config.input_size[0] if config else 3)


def _from_torchvision(name: str, classes: int | None, pretrained: bool) -> Architecture:
    from torchvision import models

    # These two normalise again inside `forward` when pretrained, to mean and std 0.5, and add heads for training.
    inception = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "transform_input": False, "init_weights": not pretrained} if inception else {}
    classes = classes or 1000
    body = models.get_model(name, num_classes=classes, **options)
    if not pretrained:
        return Architecture(body, classes, 3)
    if classes != 1000:
        raise InputError(f"torchvision's pretrained {name} has 1000 classes, not {classes}; timm can replace the head")
    weights = models.get_model_weights(name)["DEFAULT"]
    state = models.get_model(name, weights=weights).state_dict()
    body.load_state_dict({key: state[key] for key in body.state_dict()})
    preset = weights.transforms()
    mean, std = ((0.5,) * 3,) * 2 if inception else (tuple(preset.mean), tuple(preset.std))
    return Architecture(body, classes, 3, mean, std, trained=True)
