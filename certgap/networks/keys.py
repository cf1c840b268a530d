"""From the keys of a saved state dict to those of a network, through the wrappers that it was trained in."""

import re
from collections.abc import Collection, Mapping

from torch import Tensor, nn

#: What `torch.compile` and `DataParallel` add, around a whole network or any part of it.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")
#: The heads of GoogLeNet and Inception v3 that only training runs.
_AUXILIARY = re.compile(r"(?<![^.])(aux1|aux2|AuxLogits)\.")
#: The class weights of a loss that a LightningModule holds beside its network.
_LOSS = re.compile(r"(\w+_)?(loss|criterion)(_\w+)?\.(pos_)?weight")


def _unwrapped(keys: Collection[str]) -> dict[str, str]:
    """Each key by its name without wrappers, unless two would then share a name."""
    names = {_WRAPPERS.sub("", key): key for key in keys}
    return names if len(names) == len(keys) else {key: key for key in keys}


def align(state: Mapping[str, Tensor], network: nn.Module) -> tuple[str, dict[str, Tensor], dict[str, Tensor]]:
    """The prefix that `state` has the network under, the weights there by the network's keys, and those beside it."""
    own = _unwrapped(network.state_dict())
    saved = {name: state[key] for name, key in _unwrapped(state).items()}
    first = next(iter(own), "")
    prefixes = ["", *(name.removesuffix(first) for name in saved if name.endswith(f".{first}"))]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in saved for name in own))
    inside = {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}
    if any(hasattr(module, "aux_logits") for module in network.modules()):
        inside = {name: value for name, value in inside.items() if name in own or not _AUXILIARY.search(name)}
    beside = {name: value for name, value in saved.items() if not (name.startswith(prefix) or _LOSS.fullmatch(name))}
    return prefix, {own.get(name, name): value for name, value in inside.items()}, beside
