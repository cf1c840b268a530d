"""What a command leaves on disk: the newest weights and the config, neither in place of anything else."""

import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.plugins.io import AsyncCheckpointIO

LOGS = "lightning_logs"


def is_remote(path: object) -> bool:
    """Whether fsspec, and so Lightning, would read a path as a URL."""
    return bool(re.search(r"\w\w+(://|::)", str(path)))


def version_of(checkpoint: Path, logs: Path) -> str | None:
    """The version folder in `logs` whose last checkpoint this is, if any."""
    folder = checkpoint.parent.resolve()
    inside = folder.name == "checkpoints" and folder.parent.parent == logs.resolve()
    return folder.parent.name if inside and _is_last(checkpoint) else None


def _is_last(checkpoint: Path) -> bool:
    return bool(re.fullmatch(r"last(-v\d+)?\.ckpt", checkpoint.name))


def _numbered(path: Path) -> Iterator[Path]:
    """`name.ext`, `name-v1.ext`, `name-v2.ext` and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-v{number}") for number in count(1))


class LastCheckpoint(ModelCheckpoint):
    """Saves after every epoch, and when training ends for whatever reason.

    A new training takes the first free name of `last.ckpt`, `last-v1.ckpt` and so on.

    Args:
        resumed: The checkpoint of the training that goes on. It is updated if it is a last one of this run folder.
    """

    def __init__(self, resumed: Path | None = None) -> None:
        super().__init__(save_top_k=0)  # which leaves the inherited hooks nothing to save
        self.resumed = resumed
        self._taken: set[Path] = set()
        self._before_requeue = ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        root = Path(trainer.default_root_dir)
        folder = root / "checkpoints" if is_remote(self.dirpath) else Path(str(self.dirpath))
        for other in trainer.checkpoint_callbacks:
            if other is not self and isinstance(other, ModelCheckpoint) and not is_remote(other.dirpath):
                if other.save_last:  # its own `last.ckpt` would lag behind, as it is written only with its other files
                    other.save_last, folder = False, Path(other.dirpath or folder)
                self._taken.add(Path(other.dirpath or folder, f"{other.filename}.ckpt").resolve())
        self.dirpath = str(folder)
        if (resumed := self.resumed) and _is_last(resumed) and resumed.resolve() not in self._taken:
            here = resumed.parent.resolve() in (folder.resolve(), (root / "checkpoints").resolve())
            logs = [root / LOGS, *(Path(log.save_dir, log.name or "") for log in trainer.loggers if log.save_dir)]
            if here or any(version_of(resumed, each) for each in logs):
                self.best_model_path = str(resumed)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A requeued SLURM job resumes from a file of Lightning's own, and logs to the folder that it had.
        requeued = Path(trainer.ckpt_path or "").name.startswith("hpc_ckpt_")
        if requeued and Path(self._before_requeue).parent == Path(str(self.dirpath)):
            self.best_model_path = self._before_requeue

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)  # again, since weight averaging and pruning change the weights now

    def state_dict(self) -> dict[str, Any]:
        return {"path": self.best_model_path}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before_requeue = state_dict["path"]

    def _save(self, trainer: Trainer) -> None:
        if not self.best_model_path:
            names = _numbered(Path(str(self.dirpath), "last.ckpt"))
            free = next(path for path in names if not os.path.lexists(path) and path.resolve() not in self._taken)
            self.best_model_path = trainer.strategy.broadcast(str(free))
        # Lightning's own temporary file may lie on another disk, from where a kill can cut the move short.
        path = Path(self.best_model_path)
        partial = (
            path if isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO) else path.with_suffix(".partial")
        )
        trainer.save_checkpoint(partial, weights_only=False)
        if trainer.is_global_zero:
            if partial != path:
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)


class SaveConfig(SaveConfigCallback):
    """Writes the settings to the log folder, under the first of `config.yaml`, `config-v1.yaml`, ... that is free."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.text = self.parser.dump(self.config, skip_none=False).encode()
        del self.parser, self.config  # which a spawned process could not unpickle

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        logs = trainer.log_dir  # which every rank must ask for
        if not trainer.is_global_zero:
            return
        folder = Path(trainer.default_root_dir if not logs or is_remote(logs) else logs)
        folder.mkdir(parents=True, exist_ok=True)
        for path in _numbered(folder / self.config_filename):
            try:
                with path.open("xb") as file:
                    file.write(self.text)
                return
            except FileExistsError:
                if path.is_file() and path.read_bytes() == self.text:
                    return
