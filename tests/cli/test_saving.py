"""`certgap fit` loses no training, and replaces nothing of the user's."""

import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Trainer

from certgap.lightning_modules import GaussianNoiseModule
from certgap.networks import lenet5
from tests.cli.test_commands import FEW_DRAWS, last_checkpoint

ROOT = Path("runs/mnist-lenet5-0.5")
LAST = ROOT / "lightning_logs/version_0/checkpoints/last.ckpt"
#: An epoch has 4 steps.
STEPS = 4


@pytest.fixture
def common(mnist_root):
    return ["--config=mnist-lenet5-0.5", f"--data.root={mnist_root}", "--data.batch_size=8"]


@pytest.fixture
def fit(cli, common):
    return lambda *options: cli("fit", *common, *options)


@pytest.fixture
def certify(cli, common):
    quick = [*FEW_DRAWS, "--evaluation.images=1", "--evaluation.attacks={}"]
    return lambda path, *options: cli("test", *common, *quick, f"--ckpt_path={path}", *options)


def step(path=LAST):
    return torch.load(path)["global_step"]


def callbacks(name, **settings):
    return f"--trainer.callbacks={yaml.safe_dump([{'class_path': name, 'init_args': settings}])}"


def at_step(monkeypatch, number, act):
    def hook(module, *_):
        if module.global_step == number:
            act(module.trainer)

    monkeypatch.setattr(GaussianNoiseModule, "on_train_batch_end", hook)


def crash(trainer):
    raise MemoryError


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (["--trainer.max_epochs=1"], 4),
        (["--trainer.max_epochs=3"], 12),
        (["--trainer.max_steps=10"], 10),
        (["--trainer.max_epochs=1", "--trainer.val_check_interval=3", "--trainer.check_val_every_n_epoch=1"], 4),
        (["--trainer.max_epochs=3", callbacks("ModelCheckpoint", monitor="val/acr", mode="max")], 12),
        (["--trainer.max_epochs=3", callbacks("ModelCheckpoint", every_n_train_steps=5, save_last=True)], 12),
        (["--trainer.max_epochs=3", callbacks("StochasticWeightAveraging", swa_lrs=0.1, swa_epoch_start=1)], 12),
        ([callbacks("EarlyStopping", monitor="val/acr", mode="max", stopping_threshold=-1)], 8),
    ],
)
def test_the_final_weights_are_saved(options, steps, fit, certify, monkeypatch):
    final = {}
    monkeypatch.setattr(GaussianNoiseModule, "on_fit_end", lambda module: final.update(module.state_dict()))
    assert Path(last_checkpoint(fit(*options))) == LAST and step() == steps
    torch.testing.assert_close(torch.load(LAST)["state_dict"], final, rtol=0, atol=0)
    assert "unfinished" not in certify(LAST)


def test_only_a_validation_of_the_final_weights_is_printed(fit):
    quiet = "--trainer.enable_progress_bar=false"
    assert "val/acr" in fit(quiet, "--trainer.max_epochs=2") and "val/acr" not in fit(quiet, "--trainer.max_epochs=3")


@pytest.mark.parametrize("logger", ["true", "false", "{class_path: CSVLogger, init_args: {save_dir: logs}}"])
def test_a_broken_training_says_so_and_resumes_in_its_place(logger, fit, certify, monkeypatch):
    options = ["--trainer.max_epochs=3", f"--trainer.logger={logger}"]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        at_step(patch, 6, crash)
        fit(*options)
    (path,) = Path().rglob("*.ckpt")
    assert "unfinished training, at step 4 of 12" in certify(path)
    assert Path(last_checkpoint(fit(*options, f"--ckpt_path={path}"))) == path
    assert list(Path().rglob("*.ckpt")) == [path] and step(path) == 12 and "unfinished" not in certify(path)
    assert "Nothing was trained" in fit(*options, f"--ckpt_path={path}")


def test_a_training_that_runs_out_of_time_keeps_its_last_step(fit, certify, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lightning.pytorch.callbacks.Timer.time_elapsed", lambda *_: 0)
        at_step(patch, 5, lambda _: patch.setattr("lightning.pytorch.callbacks.Timer.time_elapsed", lambda *_: 99))
        fit("--trainer.max_epochs=3", "--trainer.max_time=00:00:01:00")
    assert "at step 6 of 12" in certify(LAST)
    fit("--trainer.max_epochs=3", f"--ckpt_path={LAST}")
    assert step() > 6 and "unfinished" not in certify(LAST)


@pytest.mark.parametrize(("limit", "first", "then", "steps"), [("epochs", 1, 3, 12), ("steps", 6, 11, 11)])
def test_a_finished_training_can_be_extended(limit, first, then, steps, fit):
    fit(f"--trainer.max_{limit}={first}")
    fit(f"--trainer.max_{limit}={then}", f"--ckpt_path={LAST}")
    assert step() == steps and not (ROOT / "lightning_logs/version_1").exists()


def test_a_save_that_is_cut_short_leaves_the_one_before(fit, monkeypatch):
    def cut(trainer, path, **_):
        Path(path).write_bytes(b"half")
        raise MemoryError

    at_step(monkeypatch, 6, lambda _: monkeypatch.setattr(Trainer, "save_checkpoint", cut))
    with pytest.raises(MemoryError):
        fit()
    assert step() == STEPS


def test_only_the_requeued_job_goes_on_in_its_checkpoint(fit, cli, common, monkeypatch):
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda *_, **__: 0)

    def first_step(job, *options, requeue_at=None):
        steps = []
        with monkeypatch.context() as patch, pytest.raises(MemoryError) if requeue_at else nullcontext():
            patch.setenv("SLURM_JOB_ID", job)
            patch.setattr(GaussianNoiseModule, "on_train_batch_start", lambda own, *_: steps.append(own.global_step))
            at_step(patch, requeue_at, lambda _: crash(signal.raise_signal(signal.SIGUSR1)))
            fit("--trainer.max_epochs=3", *options)
        return steps[0]

    assert first_step("0", requeue_at=6) == first_step("1", requeue_at=9) == 0
    (ROOT / "hpc_ckpt_3.ckpt").write_bytes(b"cut")
    assert first_step("0") == 6 and step() >= 12 and list(LAST.parent.iterdir()) == [LAST]
    assert first_step("1", "--model.sigma=1") == 0 and first_step("1") == 9
    assert first_step("2", f"--ckpt_path={ROOT / 'hpc_ckpt_1.ckpt'}") == 6
    torch.save(lenet5().state_dict(), "other.pt")
    monkeypatch.setattr(GaussianNoiseModule, "on_load_checkpoint", lambda _, content: crash(content))
    assert "val/acr" in cli("validate", *common, "--model.network.weights=other.pt")


@pytest.mark.parametrize("change", ["--model.sigma=1", "--trainer.default_root_dir=elsewhere", "--ckpt_path=last.ckpt"])
def test_a_training_that_branches_off_leaves_its_source(change, fit):
    fit("--trainer.max_epochs=1")
    Path("last.ckpt").write_bytes(LAST.read_bytes())
    output = fit("--trainer.max_epochs=2", f"--ckpt_path={LAST}", change)
    assert (step(), step("last.ckpt"), step(last_checkpoint(output))) == (4, 4, 8)


@pytest.mark.parametrize("logger", ["false", "{class_path: TensorBoardLogger, init_args: {save_dir: ., version: 3}}"])
def test_nothing_is_overwritten(logger, fit, certify):
    Path("config.yaml").write_text("# mine\ntrainer: {default_root_dir: .}")
    options = ["--config=config.yaml", f"--trainer.logger={logger}"]
    first = last_checkpoint(fit(*options, "--trainer.max_epochs=1"))
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    second = last_checkpoint(fit(*options, "--trainer.max_epochs=2"))
    certify(first, *options)
    assert step(second) == 8 and all(path.read_bytes() == content for path, content in before.items())
    assert Path("config.yaml").read_text().startswith("# mine")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_save_one_checkpoint(strategy, common):
    options = ["--trainer.accelerator=cpu", "--trainer.devices=2", f"--trainer.strategy={strategy}"]
    command = [sys.executable, "-m", "certgap", "fit", *common, *options, "--trainer.max_epochs=3"]
    output = subprocess.run(command, check=True, timeout=200, stdout=subprocess.PIPE, text=True).stdout
    assert output.count(f"Checkpoint: {LAST}") == 1 and list(Path().rglob("*.ckpt")) == [LAST] and step() == 6


@pytest.mark.parametrize("command", ["fit", "validate", "test"])
@pytest.mark.parametrize("root", ["memory://runs", "simplecache::memory://runs"])
def test_a_remote_root_is_refused(command, root, refused, common):
    assert "local folder" in refused(command, *common, f"--trainer.default_root_dir={root}")
    assert not list(Path().iterdir())
