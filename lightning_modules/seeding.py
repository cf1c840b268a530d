"""Random numbers of their own for each rank, and for a resumed training.

Lightning gives every rank the same seed, and a resumed training the seed that it began with. So noise, augmentation
and shuffling would repeat. But an unseeded `random_split` relies on just that, so only the steps have their own.
"""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader

from certgap.execution.noise import derive_seed


def branch_generators(trainer: Trainer) -> None:
    """Seed the global generators by rank and step, once the loaders are made. Rank 0 of a new training keeps them."""
    loop = trainer.fit_loop
    for source in _sources(trainer):
        vars(source)["dataloader"] = partial(_later_loader, trainer, source)
    if not (trainer.global_rank or trainer.global_step):
        return
    _seed(derive_seed(_draw(), trainer.global_rank, trainer.global_step))
    # Lightning has already started the loaders' workers, with seeds from before. Other loaders may hold a position.
    loaders = loop._combined_loader.flattened  # type: ignore[union-attr]
    if all(type(loader).__iter__ is DataLoader.__iter__ for loader in loaders) and any(x.num_workers for x in loaders):
        for loader in loaders:
            loader._iterator = None  # which holds persistent workers
        iter(loop._data_fetcher)  # type: ignore[arg-type]


def join_generators(trainer: Trainer) -> None:
    """Give all ranks the same global generators again, for whatever the program splits next."""
    for source in _sources(trainer):
        vars(source).pop("dataloader", None)
    if trainer.world_size > 1:
        _seed(trainer.strategy.broadcast(_draw()))


def _sources(trainer: Trainer) -> list[Any]:
    """What calls `train_dataloader` and `val_dataloader`, if there are several ranks."""
    loop = trainer.fit_loop
    return [loop._data_source, loop.epoch_loop.val_loop._data_source] if trainer.world_size > 1 else []


def _later_loader(trainer: Trainer, source: Any) -> Any:
    """A loader that Lightning asks for during the training, made alike on all ranks."""
    _seed(trainer.strategy.broadcast(_draw()))
    loader = type(source).dataloader(source)
    _seed(derive_seed(_draw(), trainer.global_rank, trainer.global_step))
    return loader


def _draw() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    torch.manual_seed(seed)
