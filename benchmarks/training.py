"""Epochs through `certgap fit`, beside adversarial-robustness-toolbox's, with the same recipe."""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
import time
from pathlib import Path

import common
import torch
from art.estimators.certification import randomized_smoothing as toolbox
from lightning import seed_everything
from torch import nn

from certgap.cli import main as certgap
from certgap.execution.hardware import keep_freed_memory
from certgap.networks import Network

SIGMA, SGD = 0.5, {"lr": 0.01, "momentum": 0.9}
#: Our module and its settings, and the toolbox's class and its names for the same settings.
METHODS = {
    "gaussian": ("GaussianNoiseModule", {}, toolbox.PyTorchRandomizedSmoothing, {}),
    "macer": (
        "MACERModule",
        {"copies": 16, "weight": 1.0, "start": 0},
        toolbox.PyTorchMACER,
        {"gaussian_samples": 16, "lmbda": 1.0, "beta": 16.0, "gamma": 8.0},
    ),
    "smoothadv": (
        "SmoothAdvModule",
        {"copies": 1, "steps": 10, "epsilon": 1.0, "warmup": 0},
        toolbox.PyTorchSmoothAdv,
        {"num_noise_vec": 1, "num_steps": 10, "epsilon": 1.0, "warmup": 1},
    ),
}


def ours(method: str, options: argparse.Namespace, seed: int) -> nn.Module:
    module, settings, _, _ = METHODS[method]
    parts = {
        "network": {"class_path": "Network", "init_args": {"name": options.network, "classes": 10}},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": SGD},
        "lr_scheduler": {"class_path": "torch.optim.lr_scheduler.ConstantLR", "init_args": {"factor": 1.0}},
    }
    model = json.dumps({"class_path": module, "init_args": settings | parts | {"sigma": SIGMA}})
    kind = common.DATA[options.data]
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        data = [f"--data={kind.__module__}.{kind.__name__}", f"--data.root={options.root}"]
        data += [f"--data.batch_size={options.batch_size}", f"--trainer.limit_train_batches={options.batches}"]
        # The toolbox does not validate either.
        trainer = [f"max_epochs={options.epochs}", "limit_val_batches=0", "devices=1", f"default_root_dir={root}"]
        trainer.append("plugins=lightning.pytorch.plugins.environments.LightningEnvironment")  # or it may start MPI
        certgap(["fit", f"--model={model}", f"--seed_everything={seed}", *data, *(f"--trainer.{t}" for t in trainer)])
        return common.read_network(next(Path(root).rglob("last.ckpt")))


def theirs(method: str, options: argparse.Namespace, seed: int) -> nn.Module:
    seed_everything(seed, verbose=False)
    _, _, kind, settings = METHODS[method]
    network, images = Network(options.network, 10).body, common.DATA[options.data](options.root).split("train")
    optimizer, shape = torch.optim.SGD(network.parameters(), **SGD), images.pixels.shape[1:]
    model = kind(network, nn.CrossEntropyLoss(), shape, 10, optimizer, scale=SIGMA, clip_values=(0, 1), **settings)
    count = options.batch_size * min(options.batches, len(images) // options.batch_size)
    model.fit((images.pixels[:count] / 255).numpy(), images.labels[:count].numpy(), options.batch_size, options.epochs)
    return network.cpu().eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", default="lenet")
    parser.add_argument("--data", choices=["mnist", "cifar10", "stored"], default="mnist")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--batches", type=int, default=1_000_000, help="an epoch; by default a whole one")
    parser.add_argument("--seeds", type=int, default=1, help="the two take turns; the table has their means")
    options = parser.parse_args()
    keep_freed_memory()  # for the toolbox as for certgap
    test = common.DATA[options.data](options.root).split("test")
    noisy, rows = test.pixels / 255 + SIGMA * torch.randn(test.pixels.shape), []
    for method in options.methods:
        seconds, accuracies = torch.empty(2, 2, options.seeds)
        for seed, (side, train) in itertools.product(range(options.seeds), enumerate((theirs, ours))):
            started = time.perf_counter()
            network = train(method, options, seed)
            seconds[side, seed] = time.perf_counter() - started
            with torch.no_grad():
                predictions = torch.cat([network(batch).argmax(1) for batch in noisy.split(250)])
            accuracies[side, seed] = (predictions == test.labels).float().mean()
        means, ratios = seconds.mean(1), seconds[0] / seconds[1]
        rows.append([method, *means, means[0] / means[1], ratios.min(), *accuracies.mean(1)])
    header = ["method", "toolbox s", "certgap s", "ratio", "least ratio", "toolbox accuracy", "certgap accuracy"]
    common.show(header, rows)


if __name__ == "__main__":
    main()
