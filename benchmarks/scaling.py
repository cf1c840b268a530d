"""How the time and peak memory of `certgap test` grow with the draws and images, and fall with a second process.

Options that this script does not know go to `certgap test`: give a model and data there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import common
import numpy as np


def run_test(given: list[str], images: int, samples: int, devices: int = 1, threads: int = 0) -> tuple[float, float]:
    """The seconds of the whole command, and the peak GiB of its largest process."""
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-m", "certgap", "test", *given, f"--evaluation.images={images}"]
        command += ["--evaluation.certifier=Smoothing", f"--evaluation.certifier.samples={samples}"]
        command += [f"--trainer.devices={devices}", f"--trainer.default_root_dir={root}"]
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        started = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("certgap test failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def separately(given: list[str], images: int, samples: int) -> tuple[float, float]:
    """Two unrelated runs of one thread at once, each on half as many images: what the machine itself allows."""
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: run_test(given, -(-images // 2), samples, threads=1), range(2)))
    return tuple(np.max(runs, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--processes", action="store_true", help="compare one and two processes of one thread instead")
    parser.add_argument("--repeats", type=int, default=1, help="the jobs take turns; the table has their means")
    options, given = parser.parse_known_args()
    images, samples = options.images, options.samples

    jobs: dict[str, tuple[Callable[..., tuple[float, float]], int, int]] = {
        "the job": (run_test, images, samples),
        "10 × the draws": (run_test, images, 10 * samples),
        "10 × the images": (run_test, 10 * images, samples),
    }
    if options.processes:
        jobs = {
            "one process": (partial(run_test, threads=1), images, samples),
            "two processes": (partial(run_test, devices=2, threads=1), images, samples),
            "two separate runs": (separately, images, samples),
        }
    measured = np.empty((options.repeats, len(jobs), 4))
    for repeat in measured:
        for row, (run, *size) in zip(repeat, jobs.values(), strict=True):
            # Start-up is the same command with next to no work: mostly the import of PyTorch and Lightning.
            start_up, _ = run([*given, "--evaluation.attacks={}"], 1, 100)
            seconds, memory = run(given, *size)
            row[:] = seconds, start_up, seconds - start_up, memory
    rows = [[name, *row] for name, row in zip(jobs, measured.mean(0), strict=True)]
    common.show(["", "seconds", "start-up", "work", "peak GiB"], rows)


if __name__ == "__main__":
    main()
