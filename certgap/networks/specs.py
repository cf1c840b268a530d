"""Our own kinds of network in plain values, as checkpoints store them. A spec can name no other class."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from certgap.networks.denoised import Denoised
from certgap.networks.denoisers import Denoiser, DiffusionDenoiser
from certgap.networks.network import Network

_KINDS = {kind.__name__: kind for kind in (Network, Denoised, Denoiser, DiffusionDenoiser)}


def spec_of(network: nn.Module) -> dict[str, Any] | None:
    """A network's arguments, with its `kind` unless it is a `Network`. None if any part is of the user's own class."""
    if type(network) not in _KINDS.values():
        return None
    if isinstance(network, Denoised):
        parts = {name: spec_of(part) for name, part in network.named_children()}
        return {"kind": Denoised.__name__, **parts} if all(parts.values()) else None
    return ({} if type(network) is Network else {"kind": type(network).__name__}) | vars(network)["spec"]


def from_spec(spec: Mapping[str, Any]) -> nn.Module:
    """The network, for a state dict to be loaded into."""
    kind, arguments = _parsed(spec)
    return kind(**{name: from_spec(value) if kind is Denoised else value for name, value in arguments.items()})


def as_config(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The network as a config file names it."""
    kind, arguments = _parsed(spec)
    arguments = {name: as_config(value) if kind is Denoised else value for name, value in arguments.items()}
    return {"class_path": f"certgap.networks.{kind.__name__}", "init_args": arguments}


def _parsed(spec: Mapping[str, Any]) -> tuple[type[nn.Module], dict[str, Any]]:
    arguments = dict(spec)
    return _KINDS[arguments.pop("kind", Network.__name__)], arguments
