"""The seconds of each command and each Python entry point, on a small and a large input.

Commands run in a fresh process, imports included. Both sizes of a row share the settings that it does not name.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import common
import torch
from lightning import Trainer

from certgap.certification import Crown, IntervalBounds, SmoothedClassifier, Smoothing
from certgap.datamodules import MNISTDataModule
from certgap.evaluation.metrics import PercentC
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.run import Settings, evaluate
from certgap.lightning_modules import GaussianNoiseModule
from certgap.networks import Network
from certgap.reporting import export, load_run, write_report
from certgap.runs.folder import MANIFEST, SUMMARY

#: What is timed, what its size counts, the two sizes, and the work.
Case = tuple[str, str, tuple[int, ...], Callable[[int], object]]
REPORTED, STUDIED = (10, 10_000), (2, 12)


def certgap(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "certgap", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def enlarge(run: Path, images: int) -> None:
    """Copy a run to `reported-IMAGES`, with its records repeated and its attack as six, at scattered distances."""
    folder = RecordFolder(
        shutil.copytree(run, Path(f"reported-{images}"), ignore=shutil.ignore_patterns("gallery.npz"))
    )
    records, manifest = [r for r in folder.read_records().values() if r.closest()], folder.read_json(MANIFEST)
    settings, repeated = manifest["settings"], []
    settings |= {"images": images, "attacks": dict.fromkeys("abcdef", settings["attacks"]["caa_plus"])}
    for index, factors in enumerate((1 + torch.rand(images, 6)).tolist()):
        record = records[index % len(records)]
        found = record.attacks["caa_plus"]
        attacks = {n: replace(found, distance=f * found.distance) for n, f in zip("abcdef", factors, strict=True)}
        repeated.append(replace(record, index=index, radius=record.radius / factors[0], attacks=attacks))
    folder.write_records(repeated)
    for name in (MANIFEST, SUMMARY):
        folder.write_json(name, manifest)


def reseed(run: Path, seed: int) -> None:
    """Copy a run to `seedSEED`, as if it had been tested with that seed."""
    folder = RecordFolder(shutil.copytree(run, Path(f"seed{seed}")))
    with folder.editing_manifest() as manifest:
        manifest["settings"]["seed"] = seed


def commands(options: argparse.Namespace) -> list[Case]:
    data = ["--data=MNISTDataModule", f"--data.root={options.root}", "--trainer.enable_progress_bar=false"]
    fit = ["fit", "--config=mnist-lenet5-0.5", *data[1:], "--trainer.max_epochs=1"]
    model = [f"--ckpt_path={options.ckpt_path}", *data]
    return [
        ("certgap --help", "", (1,), lambda _: certgap("--help")),
        ("certgap fit", "batches", (1, 400), lambda n: certgap(*fit, f"--trainer.limit_train_batches={n}")),
        (
            "certgap validate",
            "images",
            (10, 10_000),
            lambda n: certgap("validate", *model, f"--data.validation_size={n}"),
        ),
        ("certgap test", "images", (1, 30), lambda n: certgap("test", *model, f"--evaluation.images={n}")),
        ("certgap report", "images", REPORTED, lambda n: certgap("report", f"reported-{n}", f"--output={n}.html")),
        ("certgap report of a study", "runs", STUDIED, lambda n: certgap("report", *(f"seed{k}" for k in range(n)))),
        ("certgap report --export", "images", REPORTED, lambda n: certgap("report", f"reported-{n}", "--export=out")),
    ]


def entry_points(network: Network, bounded: Network, data: MNISTDataModule) -> list[Case]:
    test, smoothing, module = data.split("test"), Smoothing(sigma=0.5), GaussianNoiseModule(network, 0.5)
    images = test.pixels / 255

    def fit(batches: int) -> None:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(devices=1, max_steps=batches, limit_val_batches=0, enable_model_summary=False, **quiet)
        trainer.fit(GaussianNoiseModule(Network("lenet5"), 0.5), data)

    def gradient(count: int) -> None:
        SmoothedClassifier(network, 0.5)(images[:count].clone().requires_grad_())[:, 0].sum().backward()

    return [
        ("Trainer.fit", "batches", (1, 400), fit),
        ("the callback", "images", (1, 30), lambda n: common.through_callback(module, data, images=n)),
        ("evaluate", "images", (1, 30), lambda n: evaluate(network, test, smoothing, Settings(n), root="fresh")),
        ("Smoothing.certify", "images", (1, 30), lambda n: smoothing.certify(network, images[:n])),
        ("SmoothedClassifier, with gradient", "images", (1, 30), gradient),
        ("IntervalBounds.certify", "images", (1, 1000), lambda n: IntervalBounds().certify(bounded, images[:n])),
        ("Crown.certify", "images", (1, 10), lambda n: Crown().certify(bounded, images[:n])),
        ("PercentC", "images", (10, 1_000_000), lambda n: PercentC()(1 + torch.rand(n), torch.rand(n))),
        ("write_report", "images", REPORTED, lambda n: write_report([load_run(f"reported-{n}")], f"{n}.html")),
        ("export", "images", REPORTED, lambda n: export([load_run(f"reported-{n}")], "out")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, about in (("root", "MNIST's"), ("ckpt_path", "a smoothed model's"), ("ibp_path", "an IBP model's")):
        parser.add_argument(f"--{name}", type=lambda path: Path(path).resolve(), required=True, help=about)
    options = parser.parse_args()
    common.quieten_lightning()
    network, bounded = common.read_network(options.ckpt_path), common.read_network(options.ibp_path)
    data, rows = MNISTDataModule(options.root), []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        run = evaluate(network, data.split("test"), Smoothing(sigma=0.5), Settings(5), progress_bar=False).path
        for images in REPORTED:
            enlarge(run, images)
        for seed in range(STUDIED[1]):
            reseed(Path(f"reported-{REPORTED[1]}"), seed)
        for name, unit, sizes, work in (*commands(options), *entry_points(network, bounded, data)):
            rows.append([name, unit])
            for size in sizes:
                started = time.perf_counter()
                work(size)
                rows[-1] += [f"{size:,}", time.perf_counter() - started]
        page = Path(f"{REPORTED[1]}.html").stat().st_size
    common.show(["", "size in", "small", "seconds", "large", "seconds"], rows)
    print(f"The large report has {page / 1e6:.2f} MB.")


if __name__ == "__main__":
    main()
