"""What certgap adds to a Lightning checkpoint: a format version, and the model and its data in plain values."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from certgap.errors import InputError
from certgap.lightning_modules.trained_on import TrainedOn
from certgap.networks.weights import read_file

FORMAT = 2
KEY = "certgap"


def describe(
    module: str,
    network: dict[str, Any] | None,
    data: dict[str, Any] | None,
    unfinished: list[int] | None,
    job: str | None,
    seed: int | None,
) -> dict[str, Any]:
    """The entry.

    Args:
        module: The name of the module's class.
        network: What `spec_of` gives: plain values, or None for a network of the user's own.
        data: The fields of a `TrainedOn`.
        unfinished: The steps done and planned, or None at the end of a training.
        job: The id of the SLURM job that writes it.
        seed: The seed with which the training started, if it had one.
    """
    entry = {"module": module, "network": network, "data": data, "unfinished": unfinished, "job": job, "seed": seed}
    return {"format": FORMAT} | entry


def trained_on(entry: Mapping[str, Any]) -> TrainedOn | None:
    """The training data that an entry describes, if it does."""
    data = entry["data"]
    return TrainedOn(**{f.name: data[f.name] for f in fields(TrainedOn) if f.name in data}) if data else None


def description(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The entry of a checkpoint that this version can read, in today's format."""
    if KEY not in checkpoint or "state_dict" not in checkpoint:
        raise InputError(
            "the checkpoint was not written by certgap; load others by --weights, or a Network's `weights` and `preset`"
        )
    if (found := checkpoint[KEY]["format"]) > FORMAT:
        raise InputError(
            f"the checkpoint has format version {found}, and this certgap reads up to {FORMAT}: upgrade it"
        )
    return _from_1(checkpoint[KEY]) if found == 1 else checkpoint[KEY]


def _from_1(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had no seed, and could lack the data, the steps and the job."""
    return {**dict.fromkeys(("data", "unfinished", "job", "seed")), **entry, "format": 2}


def read(source: str | Path | IO[bytes], weights_only: bool) -> Mapping[str, Any]:
    """A checkpoint from a path, a URL or an open file, whose position is kept."""
    if not isinstance(source, str | Path):
        start = source.tell()
        content = torch.load(source, map_location="cpu", weights_only=weights_only)
        source.seek(start)
        return content
    if weights_only and "://" not in str(source):
        return read_file(source)
    return TorchCheckpointIO().load_checkpoint(source, weights_only=weights_only)
