"""The gap between certificate and attack under each kind of certified training, on the same MNIST test images.

It trains each config whose checkpoint is not yet under `--runs`, and resumes its tests there.
"""

import argparse
import math
import statistics
from pathlib import Path

import common

from certgap.certification import BranchAndBound, Certifier, IntervalBounds, Lipschitz, Smoothing
from certgap.cli import main as certgap
from certgap.datamodules import MNISTDataModule
from certgap.evaluation.records import Record
from certgap.evaluation.run import Settings, evaluate

ROWS: list[tuple[str, Certifier]] = [
    ("mnist-lenet5-0.5", Smoothing(sigma=0.5)),
    ("mnist-lipschitz-1.58", Lipschitz()),
    ("mnist-ibp-linf", IntervalBounds(math.inf)),
    ("mnist-ibp-linf", BranchAndBound(math.inf, domains=2000)),
    ("mnist-mtl-ibp-0.1", IntervalBounds(math.inf)),
    ("mnist-mtl-ibp-0.1", BranchAndBound(math.inf, domains=100)),
]


def distance_of(record: Record) -> float:
    return min((found.upper_bound or math.inf for found in record.attacks.values()), default=math.inf)


def row(config: str, certifier: Certifier, options: argparse.Namespace) -> list[object]:
    folder, name = options.runs / config, type(certifier).__name__
    if not (checkpoint := folder / "lightning_logs/version_0/checkpoints/last.ckpt").exists():
        certgap(["fit", f"--config={config}", f"--data.root={options.root}", f"--trainer.default_root_dir={folder}"])
    settings = Settings(images=options.images, output_dir=folder / f"gap-{name}-{options.images}")
    result = evaluate(common.read_network(checkpoint), MNISTDataModule(options.root).split("test"), certifier, settings)
    pairs = [(record.radius, distance_of(record)) for record in result.records if record.correct]
    radius, distance = map(statistics.median, zip(*pairs, strict=True))
    gaps = statistics.quantiles([100 * (d - r) / r for r, d in pairs], n=4)
    counts = len(pairs), sum(d < math.inf for _, d in pairs), sum(d < r for r, d in pairs)
    return [config, name, certifier.guarantee.norm.name, *counts, radius, distance, *gaps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--images", type=int, default=50)
    options = parser.parse_args()
    header = ["config", "certifier", "norm", "certified", "broken", "alarms", "radius", "distance"]
    common.show([*header, "gap %: first quartile", "median", "third"], [row(*case, options) for case in ROWS])


if __name__ == "__main__":
    main()
