"""Image classifiers from Hugging Face's transformers. No code from a model's repository is ever run."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

from certgap.errors import InputError, one_line
from certgap.networks.built import Architecture

_SAFE: dict[str, Any] = {"trust_remote_code": False}


class HuggingFaceClassifier(nn.Module):
    """A transformers model that reads normalised RGB images and returns logits."""

    def __init__(self, model: nn.Module, bgr: bool, any_size: bool) -> None:
        super().__init__()
        self.model, self.bgr = model.train(), bgr
        self.options = {"interpolate_pos_encoding": True} if any_size else {}

    def forward(self, images: Tensor) -> Tensor:
        try:
            return self.model(images.flip(1) if self.bgr else images, **self.options, return_dict=True).logits
        except ValueError as error:  # for images of the wrong shape, where PyTorch's layers raise this
            raise RuntimeError(error) from error


def build(name: str, classes: int | None, pretrained: bool, size: int | None, definition: str | None) -> Architecture:
    """A model by its name on the Hub or its local folder; or else, without its weights, from its `definition`."""
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    trained, bgr, mean, std = False, False, None, None
    config: Any
    try:
        if definition and not pretrained:
            stored = json.loads(definition)
            # Such a setting can name a kernel on the Hub, which transformers would fetch and run.
            settings = {key: value for key, value in stored["config"].items() if "_implementation" not in key}
            config, bgr = AutoConfig.for_model(**settings), stored["bgr"]
        else:
            config = AutoConfig.from_pretrained(source, **_SAFE)
        if classes not in (None, config.num_labels):
            config.num_labels = classes
        if pretrained:
            model, report = AutoModelForImageClassification.from_pretrained(
                source,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **_SAFE,
            )
            trained = not (report["missing_keys"] or report["mismatched_keys"])
            mean, std, bgr = _normalisation(source, getattr(config, "num_channels", 3))
        else:
            model = AutoModelForImageClassification.from_config(config, dtype=torch.float32, **_SAFE)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be loaded as a Hugging Face image classifier: {one_line(error)}") from error
    any_size = size is not None and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    if size and not any_size:
        raise InputError(f"{name} is not built for a `size`: that is for models whose positions must be interpolated")
    settings = json.loads(config.to_json_string(use_diff=False))
    settings = {key: value for key, value in settings.items() if key not in ("id2label", "label2id", "_name_or_path")}
    definition = json.dumps({"config": settings | {"num_labels": config.num_labels}, "bgr": bgr})
    body, channels = HuggingFaceClassifier(model, bgr, any_size), getattr(config, "num_channels", 3)
    return Architecture(body, config.num_labels, channels, mean, std, trained, size, definition)


def _normalisation(source: str, channels: int) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
    """The mean and std of the model's image processor, and whether it reverses the channels.

    They are read from what it makes of plain colours, since some processors rescale or normalise in further ways.
    """
    processor = AutoImageProcessor.from_pretrained(source, **_SAFE)
    images = [Image.new("L" if channels == 1 else "RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    black, white, red = processor(images, return_tensors="pt")["pixel_values"].flatten(2).median(2).values.double()
    bgr = bool(red[-1] - black[-1] > red[0] - black[0])
    mean, std = (values.flip(0) if bgr else values for values in (-black / (white - black), 1 / (white - black)))
    return tuple(mean.round(decimals=6).tolist()), tuple(std.round(decimals=6).tolist()), bgr
