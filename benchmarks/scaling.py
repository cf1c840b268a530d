"""How the time and peak memory of `certgap test` grow with the draws and images, and fall with a second process.

Options that this script does not know go to `certgap test`: give a model and data there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import common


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--processes", action="store_true", help="compare one and two processes of one thread instead")
    options, given = parser.parse_known_args()
    images, samples = options.images, options.samples

    jobs: dict[str, tuple[int, ...]] = {"the job": (images, samples)}
    jobs |= {"10 × the draws": (images, 10 * samples), "10 × the images": (10 * images, samples)}
    if options.processes:
        jobs = {"one process": (images, samples, 1, 1), "two processes": (images, samples, 2, 1)}
    rows = []
    for name, job in jobs.items():
        # Start-up is the same command with next to no work: mostly the import of PyTorch and Lightning.
        start_up, _ = run_test([*given, "--evaluation.attacks={}"], 1, 100, *job[2:])
        seconds, memory = run_test(given, *job)
        rows.append([name, seconds, start_up, seconds - start_up, memory])
    common.show(["", "seconds", "start-up", "work", "peak GiB"], rows)


if __name__ == "__main__":
    main()
