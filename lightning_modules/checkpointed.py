"""A module whose checkpoints describe it, and which holds later data to what it was trained on."""

import inspect
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, Self

from lightning import LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor, nn

from certgap.errors import InputError, one_line
from certgap.lightning_modules import checkpoint as checkpoints
from certgap.lightning_modules import slurm
from certgap.lightning_modules.seeding import join_generators
from certgap.lightning_modules.trained_on import TrainedOn, class_names
from certgap.networks import Denoised, Network
from certgap.networks.denoised import classifier_of
from certgap.networks.outputs import restore_output, return_logits
from certgap.networks.specs import from_spec, spec_of
from certgap.networks.weights import check_fits


class CheckpointedModule(LightningModule):
    """The part of `CertifiedModule` that writes and reads certgap's entry in a checkpoint."""

    network: nn.Module

    def __init__(self) -> None:
        super().__init__()
        #: The data behind the weights, from a training or a checkpoint. Set it to None to test on any other.
        self.trained_on: TrainedOn | None = None
        #: The seed with which the training started, if `seed_everything` set one.
        self.training_seed: int | None = None
        #: The steps done and planned, if the weights are from before the end of their training.
        self._unfinished: list[int] | None = None

    def _image_shapes(self) -> Iterable[Sequence[int]]:
        """The shapes of the images that this training has met."""
        raise NotImplementedError

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """As Lightning's, but it rebuilds a `Network`, and by default loads on to the CPU and runs no code.

        Give a network of your own class as `network`.
        """
        weights_only = weights_only is not False
        entry = checkpoints.description(checkpoints.read(checkpoint_path, weights_only))
        parameters = inspect.signature(cls).parameters.values()
        if "network" not in kwargs and any(p.name == "network" or p.kind is p.VAR_POSITIONAL for p in parameters):
            if not entry["network"]:
                raise InputError("the checkpoint holds a network of your own: give one of that class as `network`")
            kwargs["network"] = from_spec(entry["network"])
        try:
            return super().load_from_checkpoint(
                checkpoint_path, map_location or "cpu", hparams_file, strict, weights_only, **kwargs
            )
        except (TypeError, InputError) as error:  # another method's settings may be unknown here, or out of range
            if entry["module"] == cls.__name__:
                raise
            raise InputError(f"load the checkpoint with {entry['module']}, its class: {one_line(error)}") from error

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._note_training()
        data = asdict(self.trained_on) if self.trained_on else None
        checkpoint[checkpoints.KEY] = checkpoints.describe(
            type(self).__name__, spec_of(self.network), data, self._unfinished, slurm.job(), self.training_seed
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = checkpoints.description(checkpoint)
        check_fits(self, checkpoint["state_dict"], "the checkpoint")
        classifier = classifier_of(self.network)
        if entry["network"] and isinstance(classifier, Network):
            spec = entry["network"].get("classifier", entry["network"])
            for name in ("mean", "std", "resize"):
                if (own := classifier.spec.get(name)) != (stored := spec.get(name)):
                    raise InputError(f"the network's {name} is {own}, but the checkpoint's weights need {stored}")
        self.trained_on, self._unfinished = checkpoints.trained_on(entry), entry["unfinished"]
        self.training_seed = entry["seed"]
        if self._trainer is not None:
            self._supply(self.trained_on)

    def setup(self, stage: str) -> None:
        slurm.guard_weights(self.trainer)
        self._supply(None if stage == "fit" else self.trained_on)  # a new training may well be on other data
        restore_output(self.network)  # since Lightning skips `teardown` after an error
        if stage in ("fit", "validate"):  # certifiers work on copies
            return_logits(self.network)

    def teardown(self, stage: str) -> None:
        self._supply(None)
        restore_output(self.network)

    def on_test_start(self) -> None:
        if not isinstance(self.network, Denoised):
            return
        certifiers = [getattr(callback, "certifier", None) for callback in self.trainer.callbacks]  # type: ignore[attr-defined]
        own = getattr(self, "sigma", None)
        sigma = next((other.sigma for other in certifiers if getattr(other, "sigma", None)), own)  # type: ignore[union-attr]
        if (built_for := self.network.sigma or own) and sigma not in (None, built_for):
            self.print(f"Warning: the denoiser is for sigma = {built_for}. At {sigma} it is sound, but certifies less.")

    def on_train_start(self) -> None:
        if self.trainer.ckpt_path:
            self._check_classes(self.trainer.train_dataloader)
        else:
            seed = os.environ.get("PL_GLOBAL_SEED", "")
            self.training_seed = int(seed) if seed.isdecimal() else None

    def on_train_end(self) -> None:
        self._note_training()
        join_generators(self.trainer)

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch_idx == 0 and self.trainer.state.fn == "validate":
            self._check_evaluation(self.trainer.val_dataloaders, batch)

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch_idx == 0:
            self._check_evaluation(self.trainer.test_dataloaders, batch)

    def _note_training(self) -> None:
        trainer = self.trainer
        if not (shapes := [list(shape) for shape in self._image_shapes()]):  # no step has run
            return
        kinds = {"size": int, "resize": int, "background": str}
        found = {name: getattr(trainer.datamodule, name, None) for name in kinds}  # type: ignore[attr-defined]
        settings: dict[str, Any] = {name: value for name, value in found.items() if type(value) is kinds[name]}
        self.trained_on = TrainedOn(class_names(trainer.train_dataloader), shapes, **settings)

        # A training that was once stopped within an epoch runs out of epochs before it runs out of steps.
        out_of_epochs = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch and not trainer.should_stop
        converged = any(isinstance(c, EarlyStopping) and c.stopping_reason.value for c in trainer.callbacks)  # type: ignore[attr-defined]
        planned = int(trainer.estimated_stepping_batches)
        finished = trainer.global_step >= planned or out_of_epochs or converged
        self._unfinished = None if finished else [trainer.global_step, planned]

    def _supply(self, trained_on: TrainedOn | None) -> None:
        """Fill in the settings that one of our data modules leaves open, after emptying those that were filled in."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(data, "_splits"):
            return
        before = vars(data).pop("_supplied", {})  # kept there, since Lightning skips `teardown` after an error
        for name, value in before.items():
            if getattr(data, name) is value:
                setattr(data, name, None)
        settings = trained_on.data_settings(getattr(data, "size", None)) if trained_on else {}
        data._supplied = {name: value for name, value in settings.items() if getattr(data, name, value) is None}
        vars(data).update(data._supplied)
        if before or data._supplied:
            data._splits.clear()

    def _check_classes(self, loaders: Any) -> None:
        stated = bool(getattr(self.trainer.datamodule, "classes", None))  # type: ignore[attr-defined]
        loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
        for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
            if self.trained_on:
                self.trained_on.check_classes(class_names(loader), stated=stated)

    def _check_evaluation(self, loaders: Any, batch: Any) -> None:
        self._check_classes(loaders)
        if self.trained_on and isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
            self.trained_on.check_shape(batch[0].shape[1:])
            self.trained_on.check_background(getattr(self.trainer.datamodule, "background", None))  # type: ignore[attr-defined]
        if self._unfinished:
            done, planned = self._unfinished
            self.print(f"Warning: these weights are from an unfinished training, at step {done:,} of {planned:,}.")
