"""What certgap adds to a Lightning checkpoint: a format version, and the model and its data in plain values."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from certgap.errors import InputError
from certgap.lightning_modules.trained_on import TrainedOn

FORMAT = 1
KEY = "certgap"


def describe(
    module: str, network: dict[str, Any] | None, data: dict[str, Any] | None, unfinished: list[int] | None
) -> dict[str, Any]:
    """The entry. A checkpoint may lack `data` and `unfinished`.

    Args:
        module: The name of the module's class.
        network: A `Network.spec`, or None for a network of the user's own.
        data: The fields of a `TrainedOn`.
        unfinished: The steps done and planned, or None at the end of a training.
    """
    return {"format": FORMAT, "module": module, "network": network, "data": data, "unfinished": unfinished}


def trained_on(entry: Mapping[str, Any]) -> TrainedOn | None:
    """The training data that an entry describes, if it does."""
    data = entry.get("data")
    return TrainedOn(**{f.name: data[f.name] for f in fields(TrainedOn) if f.name in data}) if data else None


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
