"""Certify and attack at the end of `Trainer.test`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from certgap.attacks import Attack
from certgap.callbacks.logged import log_metrics
from certgap.callbacks.mailbox import Mailbox
from certgap.callbacks.tensorboard import log_figures
from certgap.callbacks.tested import completed
from certgap.certification import Certifier, Smoothing
from certgap.errors import InputError
from certgap.evaluation.randomness import borrowed_generators
from certgap.evaluation.run import Result, Settings, evaluate
from certgap.evaluation.selection import Selection
from certgap.evaluation.settings import with_norm
from certgap.execution.modes import eval_mode
from certgap.geometry import Norm
from certgap.lightning_modules import CertifiedModule, slurm
from certgap.networks.weights import check_intact
from certgap.reporting import console_summary, load_run, write_report
from certgap.runs.folder import REPORT, local_path
from certgap.runs.signals import TERMINATED


class CertifyAttackCallback(Callback):
    """Certifies test images, attacks those that are certified with their label, and has each example judged.

    After `Trainer.test`, `result` holds the folder, the summary and the records. A stopped run resumes by itself.

    Args:
        images: How many evenly spaced test images to take, or None for all.
        indices: Positions in the test set, in place of `images`.
        attacks: Attacks by name. By default CAAPlus; `{}` only certifies.
        certifier: By default the module's own kind. It takes σ or the norm from the module unless it has its own.
        judge_samples: The fresh draws on which each example is tested.
        output_dir: The run folder. By default it is named from a hash of whatever determines the results.
        seed: Seeds all noise.
        radii: Decide only these radii, such as [0.1, "8/255"], and do no more work. ACR, %-C and the like are then
            missing.
    """

    def __init__(
        self,
        images: int | None = 100,
        indices: Sequence[int] | None = None,
        attacks: dict[str, Attack] | None = None,
        certifier: Certifier | None = None,
        judge_samples: int = 10_000,
        output_dir: str | Path | None = None,
        seed: int = 0,
        radii: Sequence[float | str] | None = None,
    ) -> None:
        indices = indices.tolist() if hasattr(indices, "tolist") else indices  # type: ignore[union-attr]
        self.settings = Settings(images, indices, attacks, judge_samples, output_dir, seed, radii)
        if certifier is not None and certifier.norm is not None:  # or else the module will tell it
            self.settings.attacks_for(certifier)
        self.certifier = certifier
        self._mailbox = Mailbox()
        self._undo = ExitStack()

    @property
    def result(self) -> Result | None:
        """The last test's result, also in the process that started the workers of ddp_spawn or ddp_notebook."""
        return self._mailbox.get()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "test":
            return
        self._keep(trainer, None)
        if not self.settings.output_dir:
            local_path("default_root_dir", trainer.default_root_dir)
        self.settings.attacks_for(self._certifier(pl_module))
        if sum(isinstance(other, CertifyAttackCallback) for other in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise InputError("two CertifyAttackCallbacks would log under the same names: give each its own Trainer")
        if trainer.precision in ("16-true", "bf16-true"):
            raise InputError(f"precision {trainer.precision} would round the weights: test with 32-true")
        slurm.guard_weights(trainer)
        self._undo.enter_context(slurm.without_requeue_checkpoints(trainer))
        # Lightning's own loop draws a seed for the loader, and after an error leaves the module in eval mode.
        self._undo.enter_context(borrowed_generators(torch.device("cpu")))
        self._undo.enter_context(eval_mode(pl_module))
        # Lightning walks the loader before the hook. Unless a test step wants the batches, one is enough.
        if type(pl_module).test_step is CertifiedModule.test_step:
            self._undo.callback(setattr, trainer, "limit_test_batches", trainer.limit_test_batches)
            trainer.limit_test_batches = 1

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.close()
        if stage == "test" and self.result is None:
            raise InputError(
                "Lightning skipped the test: the loader has no batch (drop_last?), or limit_test_batches is 0"
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._undo.close()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path:
            check_intact(trainer.ckpt_path)
        loader = _test_loader(trainer, pl_module)
        selection = Selection.of(loader.dataset, self.settings.images, self.settings.indices, loader.collate_fn)
        selection.read(selection.indices[:2])

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.received_sigterm:
            raise SystemExit(TERMINATED)
        loader = _test_loader(trainer, pl_module)
        # Lightning's bar, tqdm's or Rich's, would fight with ours for the terminal.
        bar = trainer.progress_bar_callback
        if (shown := getattr(bar, "_test_progress_bar", None)) is not None:
            shown.leave = False
            shown.close()
        elif live := getattr(bar, "progress", None):
            live.stop()
        finished = cache(load_run)
        result = evaluate(
            pl_module.network if type(pl_module).forward is CertifiedModule.forward else pl_module,  # type: ignore[arg-type]
            loader.dataset,
            self._certifier(pl_module),
            replace(self.settings, tested=completed(self.settings.tested, trainer, pl_module, loader.dataset)),
            root=trainer.default_root_dir,
            collate=loader.collate_fn,
            distributed=trainer.world_size > 1,
            progress_bar=trainer.progress_bar_callback is not None,
            on_complete=lambda path: write_report([finished(path)], path / REPORT),
        )
        self._keep(trainer, result)
        log_metrics(pl_module, result)
        if trainer.is_global_zero:
            run = finished(result.path)
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):
                    log_figures(logger.experiment, run, trainer.global_step)
            text = f"\n{console_summary(run)}\n\nResults: {result.path}\nReport:  {result.path / REPORT}"
            encoding = sys.stdout.encoding or "utf-8"  # a log file on Windows has no ∞
            print(text.encode(encoding, "replace").decode(encoding))

    def _keep(self, trainer: Trainer, result: Result | None) -> None:
        in_worker = isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)
        self._mailbox.put(result, in_worker, sends=trainer.local_rank == 0)

    def _certifier(self, module: LightningModule) -> Certifier:
        if self.certifier is None and not isinstance(module, CertifiedModule):
            raise InputError(f"{type(module).__name__} is not one of certgap's modules: give the callback a certifier")
        certifier = self.certifier or module.certifier()  # type: ignore[operator]
        if isinstance(certifier, Smoothing) and certifier.sigma is None:
            if (sigma := getattr(module, "sigma", None)) is None:
                raise InputError(f"{type(module).__name__} has no sigma: use Smoothing(sigma=...)")
            return replace(certifier, sigma=sigma)
        if certifier.norm is None and isinstance(norm := getattr(module, "norm", None), Real | Norm):  # not a layer
            return with_norm(certifier, norm if isinstance(norm, Norm) else float(norm))
        if certifier.norm is None and isinstance(module, CertifiedModule):
            return with_norm(certifier, with_norm(module.certifier()).norm)
        return certifier


def _test_loader(trainer: Trainer, module: LightningModule) -> DataLoader[Any]:
    """The one test loader, unless reading straight from its data set would give other images than it does."""
    loaders = trainer.test_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
    loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
    if len(loaders) != 1:
        raise InputError(f"there are {len(loaders)} test loaders, and a run is about one: call test once for each")
    if not isinstance(loader := loaders[0], DataLoader):
        raise InputError(f"the test loader must be a DataLoader, not a {type(loader).__name__}")
    for owner in filter(None, (module, getattr(trainer, "datamodule", None))):
        for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
            if is_overridden(hook, owner):
                raise InputError(
                    f"{hook} would not be applied to the test images: move it into the data set or network"
                )
    if not isinstance(loader.dataset, IterableDataset):  # which the selection refuses by name
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        whole = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
        whole = whole and (type(sampler) is DistributedSampler or len(sampler) == len(loader.dataset))  # type: ignore[arg-type]
        if type(loader.batch_sampler) is not BatchSampler or not whole:
            raise InputError(
                "the test loader has a sampler of its own, or no batches: choose images with a Subset or `indices`"
            )
    return loader
