"""The weights that are certified are the ones that were given."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from torch.utils.data import DataLoader

from certgap.callbacks import CertifyAttackCallback
from certgap.certification import Smoothing
from certgap.errors import InputError
from certgap.lightning_modules import GaussianNoiseModule
from tests.oracles import dataset, linear


def job(*callbacks):
    callback = CertifyAttackCallback(None, attacks={}, certifier=Smoothing(300))
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 1}
    return Trainer(accelerator="cpu", devices=1, callbacks=[callback, *callbacks], default_root_dir="root", **options)


def accuracy(trainer, scale, **options):
    """A scale of −1 gets every image wrong."""
    module = scale and GaussianNoiseModule(linear(scale=scale), 0.5)
    return trainer.test(module, DataLoader(dataset(4)), verbose=False, **options)[0]["test/accuracy"]


@pytest.fixture
def requeued(monkeypatch):
    """A SLURM job whose `scontrol` calls end in this list."""
    for name, value in {"NTASKS": "1", "JOB_NAME": "test", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    calls = []
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda c: calls.append(c) or 0)
    return calls


def test_a_requeued_test_leaves_no_checkpoint(requeued):
    class Requeue(Callback):
        def on_test_batch_end(self, *_):
            os.kill(os.getpid(), signal.SIGUSR1)

    assert accuracy(job(Requeue()), 1) == 1
    assert requeued == [["scontrol", "requeue", "7"]] and not list(Path("root").glob("*.ckpt"))


def test_a_checkpoint_that_a_requeue_left_is_used_only_if_it_is_named(requeued):
    accuracy(trainer := job(), 1)
    trainer.save_checkpoint("root/hpc_ckpt_1.ckpt")
    assert accuracy(trainer, -1) == 0
    with pytest.raises(InputError, match="hpc_ckpt_1.ckpt"):
        accuracy(trainer, None)
    assert accuracy(job(), -1, ckpt_path="hpc") == accuracy(job(), -1, ckpt_path="root/hpc_ckpt_1.ckpt") == 1


def test_a_checkpoint_that_fails_its_checksum_is_refused():
    accuracy(trainer := job(), 1)
    trainer.save_checkpoint(path := Path("model.ckpt"))
    weights = torch.load(path)["state_dict"]["network.1.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(InputError, match="model.ckpt is damaged"):
        accuracy(job(), 1, ckpt_path=path)
