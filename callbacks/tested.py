"""Telling from a Trainer and its module what is being tested."""

import math
from dataclasses import replace
from numbers import Real

from lightning import LightningModule, Trainer

from certgap.evaluation.setup import network_name
from certgap.evaluation.tested import Tested
from certgap.lightning_modules import CertifiedModule
from certgap.runs.redaction import redacted

#: The run records these as its certifier's, or as `epsilon`.
_KNOWN_APART = ("sigma", "epsilon", "norm")


def _finite(value: float | str) -> float | str:
    """As JSON can hold it, and without secrets."""
    return redacted(value) if isinstance(value, str) else value if math.isfinite(value) else str(value)


def completed(known: Tested, trainer: Trainer, module: LightningModule, dataset: object) -> Tested:
    """What is `known`, with all that Lightning's objects tell."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    # The Trainer keeps the data module of an earlier call, so it counts only if the images are its own.
    for split, images in getattr(data, "_splits", {}).items():
        if images is dataset:
            known = replace(known, dataset=type(data).__name__, split=split)
    if isinstance(module, CertifiedModule):
        known = replace(known, network=network_name(module.network), training_seed=module.training_seed)
        plain = {name: value for name, value in module.hparams.items() if isinstance(value, int | float | str)}
        own = {name: value for name, value in plain.items() if name not in _KNOWN_APART and not name.startswith("_")}
        known = replace(known, hyperparameters={name: _finite(value) for name, value in own.items()})
    if isinstance(epsilon := getattr(module, "epsilon", None), Real) and 0 < float(epsilon) < math.inf:
        known = replace(known, epsilon=float(epsilon))
    checkpoint = trainer.ckpt_path or known.checkpoint
    return replace(known, method=type(module).__name__, checkpoint=redacted(str(checkpoint)) if checkpoint else None)
