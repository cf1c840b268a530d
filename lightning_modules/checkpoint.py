"""What certgap adds to a Lightning checkpoint: a format version, and the model in plain values."""

from collections.abc import Mapping
from typing import Any

from certgap.errors import InputError

FORMAT = 1
KEY = "certgap"


def describe(module: str, network: dict[str, Any] | None) -> dict[str, Any]:
    """The entry for a module class and a `Network.spec`, which is None for a network of the user's own."""
    return {"format": FORMAT, "module": module, "network": network}


def description(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The entry of a checkpoint that this version can read."""
    if KEY not in checkpoint or "state_dict" not in checkpoint:
        raise InputError(
            "the checkpoint was not written by certgap; load others by --weights, or a Network's `weights` and `preset`"
        )
    if (found := checkpoint[KEY]["format"]) > FORMAT:
        raise InputError(
            f"the checkpoint has format version {found}, and this certgap reads up to {FORMAT}: upgrade it"
        )
    return checkpoint[KEY]
