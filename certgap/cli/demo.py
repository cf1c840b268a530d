"""`certgap demo`: train, certify and attack a small model, with nothing to download."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger

from certgap.attacks import CAA, Attack, CAAPlus
from certgap.callbacks import CertifyAttackCallback
from certgap.cli.lightning import quieten_lightning
from certgap.datamodules import DigitsDataModule
from certgap.evaluation.tested import Tested
from certgap.lightning_modules import GaussianNoiseModule
from certgap.networks import Network
from certgap.runs.folder import RunFolder
from certgap.runs.redaction import command_line


def demo(output_dir: Path) -> None:
    """A second call on the same folder reuses the model, and resumes the evaluation."""
    quieten_lightning()
    seed_everything(0, verbose=False)
    folder = RunFolder(output_dir.expanduser())
    folder.check_ours()
    with folder.writing():
        folder.path.mkdir(parents=True, exist_ok=True)
    checkpoint = folder.path / "demo.ckpt"
    data = DigitsDataModule(batch_size=64, validation_size=100)
    model = GaussianNoiseModule(Network("lenet5"), sigma=0.5, optimizer=partial(torch.optim.AdamW, lr=5e-3))
    attacks: dict[str, Attack] = {"caa_plus": CAAPlus(), "caa": CAA(min_step=10 / 255, max_step=1.0, draws=500)}
    callback = CertifyAttackCallback(images=30, attacks=attacks, output_dir=folder.path)
    command = command_line(["certgap", "demo", "--output_dir", str(output_dir)])
    callback.settings = replace(callback.settings, tested=Tested(command=command))
    trainer = Trainer(
        devices=1,
        max_epochs=20,
        check_val_every_n_epoch=20,
        logger=TensorBoardLogger(folder.path, name="tensorboard"),
        callbacks=[callback],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    if not checkpoint.exists():
        print("Training LeNet-5 on 4,400 MNIST digits, under noise of σ = 0.5")
        trainer.fit(model, data)
        trainer.save_checkpoint(checkpoint)
    trainer.test(model, data, ckpt_path=checkpoint, weights_only=True, verbose=False)
