"""What the benchmarks share: their options for a model and data, and a description of the machine."""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from tabulate import tabulate

from certgap import datamodules
from certgap.callbacks import CertifyAttackCallback
from certgap.cli.lightning import quieten_lightning
from certgap.datamodules.in_memory import TensorImages, shift_and_flip
from certgap.evaluation.run import Result
from certgap.lightning_modules.checkpoint import description
from certgap.networks import Network
from certgap.networks.weights import read_file

T = TypeVar("T")


class StoredImages(datamodules.base.ImageDataModule):
    """uint8 pixels and their labels, saved by PyTorch as `root/train.pt` and `root/test.pt`."""

    def __init__(self, root: Path, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = root

    def load(self, train: bool) -> TensorImages:
        pixels, labels, classes = torch.load(self.root / ("train.pt" if train else "test.pt"))
        return TensorImages(pixels, labels, classes, shift_and_flip if pixels.shape[1:] == (3, 32, 32) else None)


DATA = {
    "stored": StoredImages,
    "mnist": datamodules.MNISTDataModule,
    "cifar10": datamodules.CIFAR10DataModule,
    "imagenet": datamodules.ImageNetDataModule,
    "folder": datamodules.ImageFolderDataModule,
}


def parser(about: str | None) -> argparse.ArgumentParser:
    """Options for the data, and for a network from a checkpoint or by name."""
    quieten_lightning()
    options = argparse.ArgumentParser(description=about)
    options.add_argument("--data", choices=DATA, default="mnist")
    options.add_argument("--root", type=Path, default=Path("data"))
    source = options.add_mutually_exclusive_group(required=True)
    source.add_argument("--ckpt_path", type=Path, help="a checkpoint from `certgap fit`")
    source.add_argument("--network", help="a name; with --weights, or else pretrained")
    options.add_argument("--weights", type=Path)
    options.add_argument("--sigma", type=float, default=0.5)
    return options


def read_network(path: Path) -> Network:
    """The network of a checkpoint from `certgap fit`, in eval mode."""
    checkpoint = read_file(path)
    network = Network(**description(checkpoint)["network"])
    network.load_state_dict({key.removeprefix("network."): value for key, value in checkpoint["state_dict"].items()})
    return network.eval()


def load(options: argparse.Namespace) -> tuple[Network, datamodules.base.ImageDataModule]:
    """The network in eval mode, and the data."""
    if options.ckpt_path:
        network = read_network(options.ckpt_path)
    else:
        network = Network(options.network, weights=options.weights, pretrained=not options.weights).eval()
    return network, DATA[options.data](options.root)


def through_callback(module: LightningModule, data: LightningDataModule, **settings: Any) -> Result:
    """One quiet run of the callback, in a fresh folder unless the settings name one."""
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        callback = CertifyAttackCallback(**settings)
        alone = {"devices": 1, "plugins": [LightningEnvironment()]}  # or Lightning starts MPI, if that is installed
        trainer = Trainer(callbacks=[callback], default_root_dir=root, enable_progress_bar=False, **alone)
        trainer.test(module, data, verbose=False)
    assert callback.result
    return callback.result


def device() -> torch.device:
    """Where a Trainer of one device runs."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    """Until the device has finished it."""
    started = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def alone(work: Callable[..., T], *arguments: object) -> T:
    """In a process of its own, where no library is warm. The caller must not have used CUDA."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def show(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table under a line about the machine."""
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')} ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.cuda.get_device_name() if device().type == "cuda" else cpu
    print(f"{name}, threads: {torch.get_num_threads()}, torch {torch.__version__}")
    print(tabulate(rows, header, floatfmt=".4g", missingval="–"))
