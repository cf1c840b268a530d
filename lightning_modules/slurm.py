"""Keeping the checkpoint of one SLURM job out of another.

On the requeue signal, Lightning saves `hpc_ckpt_N.ckpt` in the root folder. Under SLURM it then loads the newest such
file in every call that names no checkpoint, over the weights that it was given. It has no hook or setting for either.
"""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning import Trainer

from certgap.errors import InputError
from certgap.lightning_modules import checkpoint as checkpoints

_NUMBER = re.compile(r"(?<=\bhpc_ckpt_)\d+(?=\.ckpt$)")
_CALLS = (Trainer.fit.__code__, Trainer.validate.__code__, Trainer.test.__code__, Trainer.predict.__code__)


def job() -> str | None:
    """The running job's id, which a requeue keeps."""
    return os.environ.get("SLURM_JOB_ID")


def guard_weights(trainer: Trainer) -> None:
    """From now on, load such a file only if it is named, or to resume the training that wrote it."""
    vars(trainer._checkpoint_connector)["_restore_modules_and_callbacks"] = partial(_restore, trainer)


@contextmanager
def without_requeue_checkpoints(trainer: Trainer) -> Iterator[None]:
    """Save no such file. The job is still requeued, and its run folder resumes."""
    save = trainer.save_checkpoint

    def save_others(filepath: Any, *args: Any, **kwargs: Any) -> None:
        if not _NUMBER.search(str(filepath)):
            save(filepath, *args, **kwargs)

    vars(trainer)["save_checkpoint"] = save_others
    try:
        yield
    finally:
        del vars(trainer)["save_checkpoint"]


def _restore(trainer: Trainer, path: Any = None, *args: Any, **kwargs: Any) -> None:
    connector, call = trainer._checkpoint_connector, _running_call()
    if (newest := _NUMBER.search(str(path))) and call.get("ckpt_path") is None and not connector._user_managed:
        paths = (_NUMBER.sub(str(number), str(path)) for number in range(int(newest[0]), 0, -1))
        own = next((each for each in paths if _resumes(trainer, each, call.get("weights_only") is not False)), None)
        if own is None and call.get("model") is None:
            raise InputError(
                f"Lightning would load {path}, which a SLURM requeue left, in place of the model's weights: "
                "delete it, or rename it and give it as ckpt_path"
            )
        if own is None and trainer.is_global_zero and trainer.state.fn == "fit":
            print(f"{path} is not of this job and model, so a new training starts.", file=sys.stderr)
        path = own
    type(connector)._restore_modules_and_callbacks(connector, path, *args, **kwargs)


def _resumes(trainer: Trainer, path: str, weights_only: bool) -> bool:
    """Whether this is a training, and the file is of the same job, method and settings."""
    module = trainer.lightning_module
    if trainer.state.fn == "fit":
        with suppress(InputError, OSError):  # deleted, or cut short by the end of its job
            entry = checkpoints.description(content := checkpoints.read(path, weights_only))
            stored = entry.get("job"), entry["module"], content.get("hyper_parameters", {})
            return stored == (job(), type(module).__name__, module.hparams)
    return False


def _running_call() -> dict[str, Any]:
    """The arguments of the running `fit`, `test` or the like. Lightning shows only the path that it made of them."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code in _CALLS)
    return next((dict(frame.f_locals) for frame in frames), {})
