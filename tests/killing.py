"""Kill runs with SIGKILL at random moments, resume them, and compare with an unbroken run.

    python -m tests.killing --runs 50

Runs are forked from a server process, so that each does not pay for the imports again.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning import Trainer
from torch import distributed
from torch.utils.data import DataLoader

from certgap.attacks import CAA, CAAPlus
from certgap.callbacks import CertifyAttackCallback
from certgap.certification import Smoothing
from certgap.cli.lightning import quieten_lightning
from certgap.lightning_modules import GaussianNoiseModule
from certgap.reporting import load_run
from tests.oracles import dataset, linear, outcome

IMAGES = 134  # four groups, and a short one


@dataclass
class Scripted(CAA):
    """Writes its process id to a file, and then does what `script` says for its rank."""

    script: tuple[str, ...] = ("attack", "attack")

    def propose(self, *arguments):
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        Path(f"pid-{rank}").write_text(str(os.getpid()))
        if self.script[rank] == "raise":
            raise RuntimeError("the attack has a bug")
        if self.script[rank] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range({"attack": 0, "pause": 30, "dawdle": 250, "hang": 2000}[self.script[rank]]):
            time.sleep(0.05)
        return super().propose(*arguments)


def evaluate(folder, processes=1, images=IMAGES, attacks=None, strategy="ddp_fork", certifier=None, nodes=1):
    quieten_lightning()
    attacks = attacks or {"caa": CAA(draws=50, steps=10), "plus": CAAPlus(effort=0.1)}
    callback = CertifyAttackCallback(None, None, attacks, certifier or Smoothing(300), 300, folder)
    trainer = Trainer(
        accelerator="cpu",
        devices=processes,
        num_nodes=nodes,
        strategy=strategy if processes * nodes > 1 else "auto",
        callbacks=[callback],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.test(GaussianNoiseModule(linear(), 0.5), DataLoader(dataset(images)), verbose=False)
    if trainer.node_rank == 0:
        assert callback.result.path == folder and callback.result.records == load_run(folder).records
    return callback.result


def _main(folder, processes, settings):
    os.setsid()
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = Path(f"{folder}.err").open("a", buffering=1)  # noqa: SIM115 (open until the process ends)
    evaluate(folder, processes, **settings)


def forked(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["certgap.cli.lightning"])
    (process := context.Process(target=target, args=arguments)).start()
    return process


def start(folder, processes, **settings):
    """A run in a process group of its own. Its output goes to the file `FOLDER.err`."""
    return forked(_main, folder, processes, settings)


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
