"""What `certgap fit` prints when it ends."""

from lightning import Callback, LightningModule, Trainer

from certgap.cli.saving import LastCheckpoint


class Outcome(Callback):
    """Prints the last metrics, and where the weights are."""

    def __init__(self) -> None:
        self._validated_at: int | None = None
        self._started = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_at = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        current = self._validated_at == trainer.global_step  # or else the validation was of earlier weights
        metrics = {name: value for name, value in trainer.callback_metrics.items() if current or "val/" not in name}
        print(", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        if trainer.ckpt_path and not self._started:
            print("Nothing was trained: the checkpoint has already reached max_epochs, max_steps or max_time.")
        for callback in trainer.checkpoint_callbacks:
            path = getattr(callback, "best_model_path", None)
            if isinstance(callback, LastCheckpoint):
                print(f"Checkpoint: {path or trainer.ckpt_path or 'none, since no step was run'}")
            elif path:
                print(f"Kept by {type(callback).__name__}: {path}")
