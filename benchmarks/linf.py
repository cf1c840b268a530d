"""The default attack in L∞ beside exact distances, foolbox's FMN and the reference AutoAttack, in CPU seconds.

The weights are those of Wong and Kolter's small MNIST network, as one `nn.Sequential`.
"""

import argparse
import csv
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import common
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from certgap.attacks import CAAPlus
from certgap.certification import IntervalBounds, Job
from certgap.datamodules import MNISTDataModule
from certgap.evaluation.pipeline import Pipeline

#: From a network, images and labels to the distance of each image's example: 0 if misclassified, infinite if none.
Distances = Callable[[nn.Module, Tensor, Tensor], Tensor]


def read_network(path: Path) -> nn.Module:
    convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    network = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))
    network.load_state_dict(load_file(path))
    return network.eval().requires_grad_(False)


def mnist(root: Path, indices: list[int]) -> tuple[Tensor, Tensor]:
    data = MNISTDataModule(root).split("test")
    return torch.stack([data[index][0] for index in indices]), torch.tensor([int(data[index][1]) for index in indices])


def caa_plus(network: nn.Module, images: Tensor, labels: Tensor, radii: tuple[float, ...] = ()) -> Tensor:
    """The whole pipeline: interval certificates, the attack and the judge."""
    certifier = IntervalBounds(math.inf)
    model = certifier.bind(network, Job(images[:16], len(images), radii=radii))
    pipeline, distances = Pipeline(model, 1, seed=0, norm=certifier.guarantee.norm, radii=radii), []
    with model.running():
        for rows in torch.arange(len(images)).split(model.group_size):
            records = pipeline.certify(rows.tolist(), images[rows], labels[rows])
            records, _ = pipeline.attack(records, images[rows], {"it": CAAPlus()})
            distances += [(r.attacks["it"].upper_bound or math.inf) if r.correct else 0.0 for r in records]
    return torch.tensor(distances, dtype=torch.float64)


def fmn(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    import foolbox

    model = foolbox.PyTorchModel(network, bounds=(0, 1), device="cpu")
    points, _, _ = foolbox.attacks.LInfFMNAttack(steps=1000)(model, images, labels, epsilons=None)
    return measured(network, images, labels, points)


def autoattack(network: nn.Module, images: Tensor, labels: Tensor, radius: float) -> Tensor:
    from pyautoattack import AutoAttack

    attack = AutoAttack(network, norm="Linf", eps=radius, version="standard", device="cpu", seed=0)
    points, _ = attack.run_standard_evaluation(images, labels)
    return (
        measured(network, images, labels, points).clamp(max=radius).where(network(points).argmax(1) != labels, math.inf)
    )


def measured(network: nn.Module, images: Tensor, labels: Tensor, points: Tensor) -> Tensor:
    distances = (points.double() - images.double()).flatten(1).abs().amax(1)
    return distances.where(network(points).argmax(1) != labels, math.inf)


def timed(attack: Distances, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[np.ndarray, float]:
    started = time.process_time()
    distances = attack(network, images, labels)
    return distances.numpy(), time.process_time() - started


def against_exact(network: nn.Module, options: argparse.Namespace) -> None:
    with options.exact.open() as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "exact"]
    lower, table = np.array([float(row["lower"]) for row in rows]), []
    data = mnist(options.root, [int(row["test_index"]) for row in rows])
    for name, attack in {"CAAPlus": caa_plus, "foolbox FMN": fmn}.items():
        distances, seconds = timed(attack, network, *data)
        excess = 100 * (distances / lower - 1)
        table.append([name, np.median(excess), excess.min(), excess.max(), seconds])
    common.show(["attack", f"median % above {len(rows)} exact distances", "least", "most", "seconds"], table)


def against_fmn(network: nn.Module, options: argparse.Namespace) -> None:
    images, labels = mnist(options.root, list(range(0, 10_000, options.every)))
    right = network(images).argmax(1) == labels
    found = {
        name: timed(attack, network, images[right], labels[right])
        for name, attack in {"CAAPlus": caa_plus, "foolbox FMN": fmn}.items()
    }
    ours = found["CAAPlus"][0]
    common.show(
        ["attack", f"confirmed of {len(ours)}", "r50 of all", "CAAPlus over it", "seconds"],
        [
            [n, np.isfinite(d).sum(), np.median(d), np.median((ours / d)[np.isfinite(d)]), s]
            for n, (d, s) in found.items()
        ],
    )


def against_autoattack(network: nn.Module, options: argparse.Namespace) -> None:
    stored, radius = np.load(options.images), options.radius
    images = torch.from_numpy(stored["image"]).reshape(-1, 1, 28, 28) / 255
    attacks = {"CAAPlus": partial(caa_plus, radii=(radius,)), "AutoAttack": partial(autoattack, radius=radius)}
    table = []
    for name, attack in attacks.items():
        distances, seconds = timed(attack, network, images, torch.from_numpy(stored["label"]).long())
        table.append([name, 100 * (distances > radius).mean(), seconds])
    common.show(["attack", f"% accuracy at {radius} on {len(images)} images", "seconds"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="a .safetensors file")
    parser.add_argument("--root", type=Path, default=Path("data"), help="MNIST's folder")
    parser.add_argument("--exact", type=Path, help="a CSV file with the columns test_index, status and lower")
    parser.add_argument("--every", type=int, help="compare with FMN on every so many test images")
    parser.add_argument("--images", type=Path, help="compare with pyautoattack on an .npz of uint8 image, and label")
    parser.add_argument("--radius", type=float, default=0.3, help="for --images")
    options = parser.parse_args()
    parts = (options.exact, against_exact), (options.every, against_fmn), (options.images, against_autoattack)
    if not any(asked for asked, _ in parts):
        parser.error("give --exact, --every or --images")
    for asked, part in parts:
        if asked:
            part(read_network(options.weights), options)


if __name__ == "__main__":
    main()
