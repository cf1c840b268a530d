"""Models whose answers are known in closed form, and short ways to run them."""

import json
import math
from pathlib import Path

import torch
from scipy.stats import binom
from torch import nn
from torch.utils.data import TensorDataset

from certgap.certification import Job
from certgap.evaluation.pipeline import Pipeline

SHAPE = (1, 4, 4)


def linear(shape=SHAPE, offset=0.0, scale=1.0):
    """Class 1 where `w · (x − 1/2) > 0`, for a unit w. Smoothing does not move this boundary."""
    layer = nn.Linear(math.prod(shape), 2)
    with torch.no_grad():
        layer.weight[0], layer.weight[1] = 0, scale * normal(shape).flatten()
        layer.bias[0], layer.bias[1] = offset, offset - layer.weight[1].sum() / 2
    return nn.Sequential(nn.Flatten(), layer)


def normal(shape=SHAPE):
    signs = 1.0 - 2 * (torch.arange(math.prod(shape)) % 3 == 0)
    return (signs / signs.norm()).view(shape)


def at_distances(distances, shape=SHAPE):
    """Images at signed distances from the boundary of `linear`, and their classes."""
    distances = torch.as_tensor(distances, dtype=torch.float32)
    return 0.5 + distances.view(-1, 1, 1, 1) * normal(shape), (distances > 0).long()


def dataset(count=12, shape=SHAPE):
    return TensorDataset(*at_distances([(0.2 + 0.6 * n / count) * (-1) ** n for n in range(count)], shape))


def within_alpha(errors, trials, alpha):
    return errors <= binom.ppf(0.999, trials, alpha)


def attack_records(network, certifier, images, labels, attack, judge_samples=10_000, radii=()):
    """The pipeline's record of one attack, for each image that it attacks."""
    model = certifier.bind(network, Job(images[:4], len(images), radii=radii))
    pipeline = Pipeline(model, judge_samples, seed=0, norm=certifier.guarantee.norm, radii=radii)
    records = pipeline.certify(list(range(len(images))), images, labels)
    records, _ = pipeline.attack(records, images, {"it": attack})
    return [record.attacks["it"] for record in records if record.correct]


def outcome(folder):
    """A run's records, metrics and examples, without the times."""

    def untimed(pairs):
        return {key: value for key, value in pairs if key != "seconds"}

    folder = Path(folder)
    lines = (folder / "records.jsonl").read_text().splitlines()
    return (
        [json.loads(line, object_pairs_hook=untimed) for line in lines],
        json.loads((folder / "summary.json").read_text(), object_pairs_hook=untimed)["metrics"],
        {path.relative_to(folder): path.read_bytes() for path in folder.glob("examples/*/*.npy")},
    )
