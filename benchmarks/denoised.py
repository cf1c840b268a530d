"""Denoised smoothing of classifiers that never saw noise: a trained denoiser on MNIST, a diffusion model on CIFAR-10.

Each step keeps its result in `--out`, and is skipped or resumed when the command is given again.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from certgap.cli import main as certgap
from certgap.datamodules import MNISTDataModule
from certgap.networks import Network


@contextmanager
def timed(step: str) -> Iterator[None]:
    started = time.process_time()
    yield
    print(f"{step}: {(time.process_time() - started) / 60:.1f} minutes of CPU time", flush=True)


def clean_lenet(root: Path) -> nn.Module:
    """Two epochs on the images as they are."""
    network, images = Network("lenet"), MNISTDataModule(root).split("train")
    batches = torch.cat([torch.randperm(len(images)) for _ in range(2)]).split(128)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(images.pixels[batch] / 255), images.labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return network


def mnist(root: Path, out: Path) -> None:
    weights, checkpoint = out / "lenet.pt", out / "lightning_logs/version_0/checkpoints/last.ckpt"
    if not weights.exists():
        with timed("classifier"):
            torch.save(clean_lenet(root).state_dict(), weights)
    shared = ["--config=mnist-denoiser-0.5", f"--data.root={root}", f"--trainer.default_root_dir={out}"]
    if not checkpoint.exists():
        with timed("denoiser"):
            certgap(["fit", *shared, f"--model.network.weights={weights}"])
    with timed("certificates"):
        certgap(
            [
                "test",
                *shared,
                f"--ckpt_path={checkpoint}",
                "--evaluation.attacks={}",
                f"--evaluation.output_dir={out}/run",
            ]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["mnist", "cifar10"])
    parser.add_argument("--root", type=Path, default=Path("data"), help="for CIFAR-10, of class folders")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    {"mnist": mnist}[options.data](options.root, options.out)


if __name__ == "__main__":
    main()
