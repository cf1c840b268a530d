"""Kill runs with SIGKILL at random moments, resume them, and compare with an unbroken run.

    python -m tests.killing --runs 50

Runs are forked from this process, so that each does not pay for the imports again.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import torch
from lightning import Trainer
from torch.utils.data import DataLoader

from certgap.attacks import CAA, CAAPlus
from certgap.callbacks import CertifyAttackCallback
from certgap.certification import Smoothing
from certgap.cli.lightning import quieten_lightning
from certgap.lightning_modules import GaussianNoiseModule
from tests.oracles import dataset, linear, outcome

IMAGES = 134  # four groups, and a short one


def evaluate(folder, processes=1, images=IMAGES, attacks=None, strategy="ddp_fork"):
    quieten_lightning()
    attacks = attacks or {"caa": CAA(draws=50, steps=10), "plus": CAAPlus(effort=0.1)}
    callback = CertifyAttackCallback(None, None, attacks, Smoothing(300), 300, folder)
    trainer = Trainer(
        accelerator="cpu",
        devices=processes,
        strategy=strategy if processes > 1 else "auto",
        callbacks=[callback],
        logger=False,
        enable_progress_bar=False,
    )
    return trainer.test(GaussianNoiseModule(linear(), 0.5), DataLoader(dataset(images)), verbose=False)


def start(folder, processes, **settings):
    """A run in a process group of its own. Its errors go to the file `FOLDER.err`."""

    def main():
        os.setsid()
        torch.set_num_threads(1)
        with (
            Path(f"{folder}.err").open("a", buffering=1) as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            try:
                evaluate(folder, processes, **settings)
            except Exception as error:
                print(error)
                raise SystemExit(1) from None

    (process := multiprocessing.get_context("fork").Process(target=main)).start()
    return process


def wait_for(path, process):
    while not path.exists() and process.is_alive():
        time.sleep(0.005)


def finish(folder, processes, **settings):
    (process := start(folder, processes, **settings)).join(120)
    assert process.exitcode == 0, Path(f"{folder}.err").read_text()


def unbroken(folder):
    """Its outcome, and the seconds from its first file to its last."""
    process = start(folder, 1)
    wait_for(folder / "run.json", process)
    started = time.monotonic()
    wait_for(folder / "summary.json", process)
    seconds = time.monotonic() - started
    process.join()
    return outcome(folder), seconds


def kill_and_resume(folder, seed, seconds):
    """Returns the outcome, and how many records the killed run had written."""
    chance = random.Random(seed)
    process = start(folder, 1 + seed % 2)
    wait_for(folder / ".certgap", process)
    time.sleep(chance.uniform(0, 1.1 * seconds))
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    records = folder / "records.jsonl"
    written = records.read_bytes().count(b"\n") if records.exists() else 0
    if seed % 3 == 0:  # a kill seldom lands inside a write, so do that damage by hand
        for path in [records, *sorted(folder.glob("examples/*/*.npy"))[-1:]]:
            if path.exists():
                path.write_bytes(path.read_bytes()[: -chance.randint(2, 60)])
    finish(folder, chance.choice([1, 2]))
    return outcome(folder), written


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--first_seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        expected, seconds = unbroken(Path(root, "unbroken"))
        for seed in range(options.first_seed, options.first_seed + options.runs):
            found, written = kill_and_resume(Path(root, str(seed)), seed, seconds)
            assert found == expected, f"seed {seed} ended with other records"
            print(f"seed {seed}: killed at {written} of {IMAGES} records, and resumed to the same outcome", flush=True)


if __name__ == "__main__":
    main()
