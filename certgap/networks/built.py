"""What a source of networks hands to `Network`."""

from dataclasses import dataclass

from torch import nn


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
    #: The side of the images that it was built for, if it was given one.
    size: int | None = None
    #: Text that rebuilds it, where its name does not.
    definition: str | None = None
    #: Its width, if it was given one.
    width: int | None = None
