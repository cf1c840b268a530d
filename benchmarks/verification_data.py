"""The networks and properties of `verification.py`, read from the folder that its docstring describes."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from certgap.networks import Network


@dataclass(frozen=True)
class Property:
    """Does the network predict the label at every point of [0, 1] within the radius of the image?"""

    #: Its row in `results.csv` or `mnist-200.npz`.
    index: int
    name: str
    network: nn.Module
    #: Shaped (1, channels, height, width).
    image: Tensor
    label: int
    radius: float
    #: `unsat` if it holds, `sat` if not, and `open` if no verdict is published.
    published: str = "open"
    #: ONNX Runtime's, on the image.
    logits: Tensor | None = None


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def read_mlp(path: Path) -> nn.Module:
    hidden = nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()
    network = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10))
    network.load_state_dict(load_file(path))
    return network.eval().requires_grad_(False)


def competition(folder: Path) -> list[Property]:
    """The properties of VNN-COMP 2021, in the order of `results.csv`."""
    arrays = {path.stem: dict(np.load(path)) for path in (folder / "properties").glob("*.npz")}
    networks, properties = {}, []
    for index, row in enumerate(read_rows(folder / "results.csv")):
        stored, at, file = arrays[row["benchmark"]], int(row["row"]), folder / "onnx" / row["network"]
        if file not in networks:
            network = Network("onnx", weights=file, mean=stored["mean"].tolist(), std=stored["std"].tolist())
            networks[file] = network.eval().requires_grad_(False)
        image, logits = torch.from_numpy(stored["image"][at, None]) / 255, torch.from_numpy(stored["logits"][at])
        label, radius = int(stored["label"][at]), float(stored["eps"][at])
        properties.append(Property(index, file.stem, networks[file], image, label, radius, row["verdict"], logits))
    return properties


def on_mnist_200(folder: Path, name: str, network: nn.Module, radius: float) -> list[Property]:
    """One property for each of the 200 test images on which the papers report."""
    stored = np.load(folder / "extra" / "mnist-200.npz")
    pairs = zip((torch.from_numpy(stored["image"]) / 255).split(1), stored["label"].tolist(), strict=True)
    return [Property(index, name, network, image, label, radius) for index, (image, label) in enumerate(pairs)]
