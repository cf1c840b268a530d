"""Run folders with made-up records, written without any model."""

import json
import math
from pathlib import Path
from statistics import NormalDist

import numpy as np

from certgap.evaluation.gallery import write_gallery
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import AttackRecord, Record
from certgap.runs.folder import example_path

MANIFEST = Path(__file__).parents[1] / "fixtures" / "run-format-2" / "run.json"
SMOOTHING = {"class": "Smoothing", "samples": 10_000, "alpha": 0.005, "bound": "cohen", "precision": "auto"}
#: The ceiling of those settings, over σ.
CEILING = 3.274
METHODS = ("GaussianNoise", "MACER", "Consistency")


def write(path, records, *, sigma=0.5, attacks=(), weights="w", seed=0, radii=None, certifier=None, **tested):
    """A smoothed run, or one of CROWN in L∞ if `sigma` is None."""
    manifest = json.loads(MANIFEST.read_text())
    own = SMOOTHING | {"sigma": sigma} if sigma else {"class": "Crown", "norm": "inf"}
    manifest["settings"] |= {
        "certifier": own | (certifier or {}),
        "attacks": {name: {"class": "CAA"} for name in attacks},
        "images": len(records),
        "images_sha256": str(hash(tuple(record.index for record in records))),
        "weights_sha256": weights,
        "seed": seed,
        "radii": radii,
    }
    if sigma:
        manifest["guarantee"] = {"norm": "L2", "error": 0.005, "subject": "the smoothed classifier", "noisy": True}
    manifest |= {"classes": 10, "ceiling": CEILING * sigma if sigma else 1.0}
    manifest["tested"] |= {"dataset": "MNISTDataModule", "split": "test", "network": "lenet5", "epsilon": None}
    manifest["tested"] |= {"method": "GaussianNoiseModule" if sigma else "IBPModule"} | tested
    Path(path).mkdir(parents=True)
    folder = RecordFolder(Path(path))
    folder.write_records(records)
    for name in ("run.json", "summary.json"):
        folder.write_json(name, manifest)
    return folder.path


def illustrate(path):
    """Give a run a gallery of random pictures."""
    folder, chance = RecordFolder(path), np.random.default_rng(0)
    records = list(folder.read_records().values())
    folder.append(b"", {found[1].example: chance.random((1, 8, 8)) for r in records if (found := r.closest())})
    write_gallery(folder, records, lambda indices: chance.random((len(indices), 1, 8, 8)))
    return path


def records(indices, *, sigma=0.5, scale=1.0, attacks=None, seed=0):
    """About one image in eight is misclassified. `attacks` gives each one's rate of success and typical excess."""
    chance, found = np.random.default_rng(seed), []
    for index in indices:
        label, radius, votes = index % 10, scale * chance.gamma(2, 0.45), None
        prediction = label if chance.random() > 0.12 else (label + 1) % 10
        if sigma:
            radius = min(radius, CEILING * sigma)
            top = 10_000 if radius == CEILING * sigma else math.ceil(10_000 * NormalDist().cdf(radius / sigma))
            votes = [top, 10_000 - top]
            prediction, radius = (None, 0.0) if radius < 0.1 * sigma else (prediction, radius)
        attempts = {}
        for name, (success, excess) in (attacks or {}).items() if prediction == label else ():
            distance, file = radius + scale * excess * chance.gamma(4, 0.25), example_path(name, index)
            confirmed = AttackRecord("confirmed", distance, (label + 3) % 10, 0.0, 0.21, 6400, file)
            attempts[name] = confirmed if chance.random() < success else AttackRecord("failed", draws=900)
        ceiling = bool(sigma) and radius == CEILING * sigma
        found.append(
            Record(index, label, prediction, radius, ceiling, votes, 0.15, attempts, None, prediction or label)
        )
    return found


def twelve(root, images=60):
    """Three methods, two values of σ and two seeds, as `METHOD-σ/seedN`."""
    paths = []
    for number, method in enumerate(METHODS):
        for sigma in (0.25, 0.5):
            for seed in (0, 1):
                made = records(
                    range(images), sigma=sigma, scale=0.7 + 0.2 * number, attacks={"a": (1, 0.4)}, seed=len(paths)
                )
                settings = {"weights": str(len(paths)), "method": f"{method}Module", "training_seed": seed}
                paths.append(
                    write(Path(root, f"{method}-{sigma}", f"seed{seed}"), made, sigma=sigma, attacks="a", **settings)
                )
    return paths


def pages(root):
    """The runs of each kind of page."""
    root, command = Path(root), "certgap test --ckpt_path runs/mnist/lightning_logs/version_0/checkpoints/last.ckpt"
    known = {"command": command + " --data MNISTDataModule", "checkpoint": command.split()[-1], "training_seed": 0}
    three = {"caa_plus": (1, 0.3), "carlini_wagner": (0.9, 0.5), "deepfool": (0.1, 0.05)}
    smoothed = write(root / "smoothed", records(range(0, 600, 6), attacks=three), attacks=three, **known)
    far = {"caa_plus": (1, 30), "pgd": (0.8, 35)}
    tiny = records(range(100), sigma=None, scale=0.0006, attacks=far)
    linf = write(root / "linf", tiny, sigma=None, attacks=far, epsilon=2 / 255, **known)
    bare = write(root / "crown", records(range(100), sigma=None, scale=0.012), sigma=None, **known)
    near = {"pgd": (0.9, 0.5)}
    made = records(range(100), sigma=None, scale=0.02, attacks=near)
    asked = write(root / "asked", made, sigma=None, attacks=near, radii=[2 / 255, 8 / 255], epsilon=8 / 255)
    single = {"smoothed": smoothed, "linf": linf, "no-attacks": bare, "asked": asked}
    return {name: [illustrate(path)] for name, path in single.items()} | {"study": twelve(root / "study")}
