"""Keeping SLURM's automatic checkpoints out of a test.

On the requeue signal, Lightning saves `hpc_ckpt_N.ckpt` in the root folder. Under SLURM it then loads the newest such
file in every call that names no checkpoint, over the weights that it was given. It has no hook or setting for either.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Trainer

from certgap.errors import InputError


@contextmanager
def without_requeue_checkpoints(trainer: Trainer) -> Iterator[None]:
    """Load no such file over a given model, and save none. The job is still requeued, and its run folder resumes."""
    connector, call = trainer._checkpoint_connector, _test_call()
    keep_model = call.get("model") is not None and not _names_a_checkpoint(trainer)
    save, restore = trainer.save_checkpoint, connector._restore_modules_and_callbacks

    def save_others(filepath: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_automatic(filepath):
            save(filepath, *args, **kwargs)

    def restore_others(path: Any = None, *args: Any, **kwargs: Any) -> None:
        restore(None if keep_model and _is_automatic(path) else path, *args, **kwargs)

    vars(trainer)["save_checkpoint"], vars(connector)["_restore_modules_and_callbacks"] = save_others, restore_others
    try:
        yield
    finally:
        del vars(trainer)["save_checkpoint"], vars(connector)["_restore_modules_and_callbacks"]


def check_asked_for(trainer: Trainer) -> None:
    """Refuse weights that Lightning has loaded all the same, as when `test` is given no model."""
    if _is_automatic(trainer.ckpt_path) and not _names_a_checkpoint(trainer):
        raise InputError(
            f"Lightning loaded {trainer.ckpt_path}, which a SLURM requeue left, in place of the model's weights: "
            "delete it, or rename it and give it as ckpt_path"
        )


def _is_automatic(path: object) -> bool:
    return bool(re.fullmatch(r"hpc_ckpt_\d+\.ckpt", Path(str(path)).name))


def _names_a_checkpoint(trainer: Trainer) -> bool:
    return _test_call().get("ckpt_path") is not None or trainer._checkpoint_connector._user_managed


def _test_call() -> dict[str, Any]:
    """The arguments of the running `Trainer.test`. Lightning shows a callback only the path that it made of them."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is Trainer.test.__code__)
    return next((dict(frame.f_locals) for frame in frames), {})
