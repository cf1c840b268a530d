"""Run attacks on one model, and compare each with the first by the median ratio of distances on common images."""

import json
import time
from dataclasses import replace
from pathlib import Path

import common
import numpy as np
import torch
from torch import nn

from certgap import attacks
from certgap.certification import IntervalBounds, Smoothing
from certgap.evaluation import measures
from certgap.evaluation.summary import Columns
from certgap.lightning_modules import GaussianNoiseModule

ATTACKS = {
    "caa_plus": attacks.CAAPlus(),
    "caa": attacks.CAA(),
    "caa_large_steps": attacks.CAA(min_step=10 / 255, max_step=1.0),
    "ddn": attacks.DDN(),
    "pgd": attacks.PGD(),
    "carlini_wagner": attacks.CarliniWagner(),
    "deepfool": attacks.DeepFool(),
    "autoattack": attacks.AutoAttack(),
}


def plain_seconds_a_draw(network: nn.Module, image: torch.Tensor, sigma: float) -> float:
    """The cost of a draw in a plain forward-and-backward loop, with the weights frozen.

    A CPU takes chunks of 100, and a GPU all 1,500 draws of one of the authors' steps.
    """
    size = 1500 if common.device().type == "cuda" else 100
    network, chunks = network.to(common.device()).requires_grad_(False), 200
    point = image.to(common.device()).requires_grad_()

    def run(count: int) -> None:
        for _ in range(count):
            batch = point.repeat(size, 1, 1, 1)
            network(batch + sigma * torch.randn_like(batch)).softmax(1)[:, 0].mean().backward()

    common.seconds_of(run, 10)
    return common.seconds_of(run, chunks) / (size * chunks)


def foolbox_rows(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> dict[str, tuple[np.ndarray, float]]:
    """Distances and total seconds of foolbox's minimum-norm attacks, at their defaults but for 100 steps."""
    import foolbox

    model = foolbox.PyTorchModel(network.cpu().requires_grad_(False), bounds=(0, 1), device="cpu")
    peers = {
        "foolbox ddn": foolbox.attacks.DDNAttack(steps=100),
        "foolbox fmn": foolbox.attacks.L2FMNAttack(steps=100),
        "foolbox deepfool": foolbox.attacks.L2DeepFoolAttack(steps=100),
    }
    rows = {}
    for name, attack in peers.items():
        started = time.perf_counter()
        points, _, broken = attack(model, images, labels, epsilons=None)
        distances = (points - images).flatten(1).norm(dim=1).masked_fill(~broken, torch.inf)
        rows[name] = distances.numpy(), time.perf_counter() - started
    distances, seconds = zip(*rows.values(), strict=True)
    return rows | {"foolbox, best of 3": (np.min(distances, 0), sum(seconds))}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=[n for n in ATTACKS if n != "caa_large_steps"])
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--draws", type=int, help="a step, for the attacks that take 1,500 by default")
    parser.add_argument("--bounds", action="store_true", help="certify by intervals, and run foolbox's attacks too")
    parser.add_argument("--authors", type=Path, help="results of the CAA authors' code, as JSON lines; sets the images")
    parser.add_argument("--output_dir", type=Path, help="keep the run here, and resume it")
    options = parser.parse_args()
    network, data = common.load(options)

    chosen = {name: ATTACKS[name] for name in options.attacks}
    if options.draws:
        chosen = {name: replace(a, draws=options.draws) if a.draws == 1500 else a for name, a in chosen.items()}
    theirs = [json.loads(line) for line in options.authors.read_text().splitlines()] if options.authors else []
    result = common.through_callback(
        GaussianNoiseModule(network, options.sigma),
        data,
        images=options.images,
        indices=sorted({row["index"] for row in theirs}) or None,
        attacks=chosen,
        certifier=IntervalBounds() if options.bounds else Smoothing(),
        output_dir=options.output_dir,
    )
    attacked = [record for record in result.records if record.correct]
    table = {}
    for name, distances in Columns.of(attacked, list(chosen)).distances.items():
        attempts = [record.attacks[name] for record in attacked]
        table[name] = distances, np.mean([a.draws for a in attempts]), np.mean([a.seconds for a in attempts])

    images = torch.stack([data.split("test")[record.index][0] for record in attacked])
    if options.bounds:
        peers = foolbox_rows(network, images, torch.tensor([record.label for record in attacked]))
        table |= {name: (distances, None, seconds / len(attacked)) for name, (distances, seconds) in peers.items()}
    if theirs:
        # Their seconds come from another machine, so show what their draws cost a plain loop on this one.
        cost, settings = plain_seconds_a_draw(network, images[0], options.sigma), sorted({r["setting"] for r in theirs})
        for setting in settings:
            rows = {row["index"]: row for row in theirs if row["setting"] == setting}
            distances = [rows[r.index]["distance"] if rows[r.index]["confirmed"] else np.inf for r in attacked]
            draws = np.mean([row["draws"] for row in rows.values()])
            table[f"authors, {setting}"] = np.array(distances), draws, draws * cost
        table["authors, the better"] = np.min([table[f"authors, {s}"][0] for s in settings], 0), None, None

    def ratio(first: str, second: str) -> float:
        return measures.median(measures.paired_ratios(table[first][0], table[second][0]))

    first = options.attacks[0]
    common.show(
        ["attack", f"confirmed of {len(attacked)}", "r50 of all", f"{first} over it", "draws", "seconds"],
        [[n, int(np.isfinite(d).sum()), measures.median(d), ratio(first, n), *rest] for n, (d, *rest) in table.items()],
    )
    for ours, setting in (("caa", "default"), ("caa_large_steps", "large_steps")):
        if theirs and ours in table:
            print(f"{ours} over the authors' code at the same setting: {ratio(ours, f'authors, {setting}'):.4f}")


if __name__ == "__main__":
    main()
