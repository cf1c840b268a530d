"""What all training methods share: optimisation, logging and checkpoints."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from certgap.certification import Certifier, check_images
from certgap.errors import InputError
from certgap.execution.cuda.graphs import ReplayedLosses, comparable
from certgap.execution.hardware import is_accelerator
from certgap.execution.modes import eval_mode
from certgap.execution.profiling import has_narrow_conv, logits_of
from certgap.lightning_modules.checkpointed import CheckpointedModule
from certgap.lightning_modules.labels import class_labels
from certgap.lightning_modules.seeding import branch_generators


class CertifiedModule(CheckpointedModule, ABC):
    """A network and a way to train it. Subclasses give the loss, a validation metric and their kind of certifier.

    Args:
        network: Maps images in [0, 1] to logits.
        optimizer: Builds the optimiser from the parameters. By default AdamW at a rate of 0.002.
        lr_scheduler: Builds a scheduler, which is stepped after each epoch. By default the rate rises over the
            first 3% of the steps, and then falls in a straight line to zero.
    """

    #: The validation metric to maximise.
    monitor: str
    #: Whether `losses` also takes rows of class probabilities as labels, as MixUp makes them.
    soft_labels = True

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__()
        # Checkpoints hold plain types only, so that they load without running code.
        self.save_hyperparameters(ignore=["network", "optimizer", "lr_scheduler"])
        self.hparams.update({key: value.item() for key, value in self.hparams.items() if hasattr(value, "item")})
        self.network, self._classes, self._steps = network, 0, 0
        #: For each shape of image met so far, whether it must train in float32.
        self._needs_float32: dict[torch.Size, bool] = {}
        #: The latest labels on the device, and as the loader gave them.
        self._labels: tuple[object, Any] = (None, None)
        self._replayed = ReplayedLosses()
        self._unchecked: list[Tensor] = []
        self._make_optimizer, self._make_scheduler = optimizer, lr_scheduler

    @abstractmethod
    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        """The `loss` to minimise and any terms to log, when a share `progress` of training is done."""

    @abstractmethod
    def validation_metrics(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Means over the batch, by their logged names, `monitor` among them."""

    @abstractmethod
    def certifier(self) -> Certifier:
        """The kind of certifier that this method trains for, with its default settings."""

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # Lightning remarks on our hook whenever there is a data module, even one that has no such hook.
        warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningModule` but")
        self._steps, self._needs_float32 = 0, {}

    def on_train_start(self) -> None:
        super().on_train_start()
        self._steps = 0  # again, since a subclass often replaces `setup`
        branch_generators(self.trainer)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        if isinstance(batch, Sequence) and len(batch) > 1:
            self._labels = (moved[1], batch[1])
        return moved

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        images, labels = self._checked(batch, first=batch_idx == 0, allow_soft=self.soft_labels)
        # Schedules are functions of the step, which Lightning restores, so they resume with no state of their own.
        step = self.global_step
        with torch.autocast("cpu", enabled=False) if self._needs_float32[images.shape[1:]] else nullcontext():
            terms = self._losses(images, labels, step / self._total_steps())
        self._unchecked.append(terms["loss"].detach())
        every = max(self.trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
        if logged := (step + 1) % every == 0 or batch_idx == 0:  # logging each step would slow a small network
            self.log_dict({f"train/{name}": value for name, value in terms.items()}, prog_bar=True)
        last = self.trainer.is_last_batch or step + 1 >= self._total_steps()
        if logged or last or not is_accelerator(images.device):
            self._check_losses()
        return terms["loss"]

    def _losses(self, images: Tensor, labels: Tensor, progress: float) -> dict[str, Tensor]:
        # A subclass of the user's may choose anything in Python, and fp16's loss scale comes after the gradients.
        ours = type(self).__module__.startswith("certgap.")
        if not (images.is_cuda and ours) or self.trainer.precision == "16-mixed":
            return self.losses(images, labels, progress)
        # DDP reduces the gradients in autograd's hooks, and a callback may add to the loss.
        hooks = (getattr(other.on_before_backward, "__func__", None) for other in self.trainer.callbacks)  # type: ignore[attr-defined]
        direct = type(self.trainer.strategy) is SingleDeviceStrategy and set(hooks) <= {Callback.on_before_backward}
        settings = (self._scheduled(progress), [comparable(vars(self).get(name)) for name in self.hparams])
        return self._replayed(self.network, partial(self.losses, progress=progress), images, labels, settings, direct)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if loss.requires_grad or not self._replayed.backward(1 / self.trainer.accumulate_grad_batches):
            super().backward(loss, *args, **kwargs)

    def _scheduled(self, progress: float) -> object:
        """All that `losses` makes of `progress`. Steps for which this is equal can share a CUDA graph."""
        return None

    def _check_losses(self) -> None:
        """Stop if a loss since the last check was not finite. A GPU must wait for this, so it is done seldom."""
        losses, self._unchecked = self._unchecked, []
        # The scaler of fp16 skips such steps.
        if losses and self.trainer.precision != "16-mixed" and not torch.stack(losses).isfinite().all():
            raise InputError(f"the training loss is not finite by step {self.global_step}; lower the learning rate")

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        images, labels = self._checked(batch, first=batch_idx == 0, allow_soft=False)
        self.log_dict(self.validation_metrics(images, labels), prog_bar=True, sync_dist=True, batch_size=len(labels))

    def _checked(self, batch: Sequence[Tensor], first: bool, allow_soft: bool) -> tuple[Tensor, Tensor]:
        """A batch's images and class labels. Only a first batch, or one of a new shape, waits for the device."""
        if not isinstance(batch, Sequence) or len(batch) < 2 or not all(isinstance(x, Tensor) for x in batch[:2]):
            raise InputError("a batch must be a tensor of images and a tensor of labels, in this order")
        images, labels = batch[:2]
        is_new = images.shape[1:] not in self._needs_float32
        if first or is_new:
            check_images(images)
        if is_new:
            with eval_mode(self.network), torch.no_grad():
                self._classes = logits_of(self.network, images[:2]).shape[1]
                self._needs_float32[images.shape[1:]] = images.is_cpu and has_narrow_conv(self.network, images[:2])
        moved, given = self._labels
        on_cpu = (given if labels is moved else labels).cpu()
        return images, class_labels(labels, on_cpu, len(images), self._classes, allow_soft=allow_soft)

    def _total_steps(self) -> int:
        if not self._steps:
            if not 0 < (steps := self.trainer.estimated_stepping_batches) < math.inf:
                raise InputError("schedules need a known length: set the trainer's max_epochs or max_steps above 0")
            self._steps = int(steps)
        return self._steps

    def test_step(self, *_: Any, **__: Any) -> None:
        """Runs no network: `CertifyAttackCallback` does the work, when the test epoch ends."""

    def predict_step(self, batch: Tensor | Sequence[Tensor], *_: Any, **__: Any) -> dict[str, Tensor]:
        """Each image's `prediction`, which is −1 for an abstention, and its `radius`, from `certifier()`.

        A batch is a tensor of images, or a sequence that starts with one.
        """
        found = self.certifier().certify(self.network, batch[0] if isinstance(batch, Sequence) else batch)
        return {"prediction": found.prediction, "radius": found.radius}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        total = self._total_steps()
        if self._make_optimizer:
            optimizer = self._make_optimizer(self.parameters())
        else:
            fused = not self.trainer.gradient_clip_val
            optimizer = torch.optim.AdamW(self.parameters(), lr=2e-3, fused=fused)
        if optimizer.defaults.get("fused") and self.trainer.gradient_clip_val and "mixed" in self.trainer.precision:
            raise InputError(
                "Lightning cannot clip a fused optimiser's gradients in mixed precision: set fused to false"
            )
        if self._make_scheduler:
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": self._make_scheduler(optimizer), "monitor": self.monitor},
            }
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(min((step + 1) / (0.03 * total), 1 - step / total), 0.0)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _image_shapes(self) -> Iterable[Sequence[int]]:
        return self._needs_float32

    def on_fit_end(self) -> None:
        self._replayed = ReplayedLosses()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_losses()  # or broken weights could replace good ones
        super().on_save_checkpoint(checkpoint)


def check_ramp(start: float, end: float) -> None:
    if not 0 <= start <= end <= 1:
        raise InputError(f"ramp_start and ramp_end must be in order within [0, 1], not {start} and {end}")


def ramp(progress: float, start: float, end: float) -> float:
    """0 until `start`, 1 from `end`, and a straight line between."""
    return 1.0 if progress >= end else 0.0 if progress <= start else (progress - start) / (end - start)
