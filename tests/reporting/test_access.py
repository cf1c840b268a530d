"""The cost of hiding a certificate, on curves for which it is known, and through the CLI."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from certgap.evaluation.query_cost import Curves, query_factor
from certgap.evaluation.records import AttackRecord, Record
from certgap.networks import Network
from certgap.reporting import access
from certgap.reporting.runs import Run, load_run

QUERIES = np.array([125, 250, 500, 1000])


def curves(speed, noise=0.0, seed=0, images=40):
    """Distances that fall as a power of the queries, on images of very different difficulty."""
    jitter = np.exp(noise * np.random.default_rng(seed).normal(size=(images, 1)))
    return Curves(QUERIES, np.geomspace(1, 9, images)[:, None] * jitter * (speed * QUERIES) ** -0.25)


@pytest.mark.parametrize("speed", [1, 3, 0.4])
def test_the_factor_is_the_ratio_of_the_speeds(speed):
    factor = query_factor(curves(1), curves(speed))
    assert (factor.least, factor.most, *factor.interval) == pytest.approx((speed,) * 4)


def test_the_interval_covers_the_true_factor(monkeypatch):
    monkeypatch.setattr("certgap.evaluation.query_cost.RESAMPLES", 100)
    found = [query_factor(curves(1, 0.1, seed), curves(2, 0.1, seed + 99)).interval for seed in range(20)]
    assert sum(low < 2 < high for low, high in found) >= 17 and all(low > 1 and high < 4 for low, high in found)


def test_short_curves_give_a_bound_and_failures_nothing():
    assert access._verdict("it", query_factor(curves(1), curves(20))).startswith(
        "Hiding it makes this attacker need at least 8 times the queries, with a 95% interval of 8 to ∞"
    )
    assert "at most 0.12 times" in access._verdict("it", query_factor(curves(20), curves(1)))
    failing = curves(1)
    failing.distances[:20] = math.inf
    assert query_factor(failing, curves(1)) is None and query_factor(curves(1, images=1), curves(2, images=1)) is None


def test_a_curve_is_read_only_where_its_queries_are_spent():
    found = [[[10, None], [30, 2.0]], [[20, 3.0]]]
    records = [Record(0, 1, 1, 0.5, attacks={"a": AttackRecord("failed", curve=curve)}) for curve in found]
    read = Curves.of([*records, Record(2, 1, 0, 0.5)], "a")
    assert read.queries.tolist() == [10, 20, 30]
    assert read.distances.tolist() == [[math.inf, math.inf, 2], [math.inf, 3, 3]]


def test_only_attacks_of_one_class_and_draws_are_compared():
    def attempt(speed, row):
        curve = np.stack([QUERIES, curves(speed).distances[row]], 1).tolist()
        return AttackRecord("confirmed", curve[-1][1], 0, queries=1000, curve=curve)

    terms = {"t": ("Transfer", "label", 100, 5), "l": ("Query", "label", 100, 1), "r": ("Query", "radius", 100, 3)}
    terms |= {"v": ("Query", "votes", 10, 2)}
    settings = {name: dict(zip(("class", "access", "draws"), own, strict=False)) for name, own in terms.items()}
    records = [Record(n, 1, 1, 0.1, attacks={k: attempt(own[3], n) for k, own in terms.items()}) for n in range(40)]
    manifest = {
        "settings": {"attacks": settings, "radii": None},
        "guarantee": {"norm": "L2"},
        "tested": {"epsilon": None},
    }
    assert access.verdicts(Run("run", Path(), records, manifest)) == [
        "Hiding the radius makes this attacker need 3 times the queries, with a 95% interval of 3 to 3 "
        "(l against r, on 40 images)."
    ]


def test_the_config_and_a_surrogate_reach_the_report(cli, mnist_root):
    for name in ("model", "surrogate"):
        network = Network("ibp_small")
        network.body[-1].bias.data[0] += 0.2
        torch.save(network.state_dict(), f"{name}.pt")
    Path("transfer.yaml").write_text(
        "evaluation:\n  attacks:\n    transfer:\n      class_path: Transfer\n      init_args:\n"
        "        attack: {class_path: PGD, init_args: {steps: 5}}\n"
        "        surrogate: {class_path: Network, init_args: {name: ibp_small, weights: surrogate.pt}}\n"
    )
    model = ["--config=mnist-ibp-l2", "--model.network.weights=model.pt", f"--data.root={mnist_root}"]
    few = [f"--evaluation.attacks.{name}.init_args.queries=20" for name in ("label", "radius", "votes")]
    for config, options in (("what-to-release", few), ("transfer.yaml", [])):
        cli("test", *model, f"--config={config}", *options, "--evaluation.images=20", "--evaluation.output_dir=out")
    cli("report", "out", "--output=page.html")
    page = Path("page.html").read_text()
    assert "What the service gives away" in page and "(label against radius, on" in page
    names = [row[0] for row in access.access_table(load_run("out")).rows]
    assert names == ["label", "radius", "votes", "transfer", "full access", "certificate"]
