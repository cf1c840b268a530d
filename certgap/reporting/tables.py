"""A run's tables, as text cells that the console, the page and the exports all show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv
from tabulate import tabulate

from certgap.evaluation import measures
from certgap.reporting.runs import Run

MISSING, ALL_ATTACKS = "–", "best of all"
#: Stands for `show_length` among format specifications.
LENGTH = "length"
RESAMPLES = 2000
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Table:
    """Rows under a header. The first column holds names, which may be a user's."""

    key: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def show_length(value: float) -> str:
    """Three decimals, or three digits of a radius or distance as small as those in L∞."""
    return format(value, "#.3g" if 0 < value < 0.1 else ".3f")


def _show(value: float | None, form: str) -> str:
    return MISSING if value is None else show_length(value) if form == LENGTH else format(value, form)


def certification_table(runs: Sequence[Run]) -> Table:
    """One row a run."""
    forms = {"images": "d", "accuracy": ".1%", "abstention": ".1%", "acr": LENGTH, "median_radius": LENGTH}
    forms |= {"at_ceiling": ".1%", "seconds": ".3g"}
    if asked := all(run.scale.asked for run in runs):
        forms = {key: forms[key] for key in ("images", "accuracy", "abstention", "seconds")}
    header = ["run", *({"abstention": "abstained", "acr": "ACR"}.get(key, key.replace("_", " ")) for key in forms)]
    rows = [[run.name, *(_show(run.metrics[key], form) for key, form in forms.items())] for run in runs]
    note = (
        "ACR is the mean radius, with 0 for a wrong or abstained image. The ceiling is the largest radius that the "
        "draws can certify: there, a part of the gap measures their number and not the model."
    )
    return Table("certification", "Certificates", header, rows, "" if asked else note)


def accuracy_table(run: Run) -> Table:
    """The two bounds on robust accuracy: at the asked radii, beside the clean accuracy, or else across the results."""
    lower, upper = run.metrics["certified_accuracy"], run.metrics.get("accuracy_under_attack")
    radii = list(lower) if run.scale.asked else _spanning(lower, upper, run.scale.epsilon)
    curves = {"clean": dict.fromkeys(radii, run.metrics["accuracy"])} if run.scale.asked else {}
    curves |= {"certified": lower} | ({"under attack": upper} if upper else {})
    rows = [[name, *(f"{values[at]:.1%}" for at in radii)] for name, values in curves.items()]
    note = "Certified accuracy is a lower bound, and accuracy under attack an upper bound." if upper else ""
    if upper and run.scale.asked and run.metrics["abstention"]:
        note += " An abstention counts against the clean accuracy, but not against that under attack."
    return Table("accuracy", "Robust accuracy", [f"{run.norm} radius", *radii], rows, note)


def _spanning(lower: dict[str, float], upper: dict[str, float] | None, epsilon: float | None) -> list[str]:
    """The radii up to the first at which both bounds have stopped falling, and the module's own ε."""
    falling = sum(bool(lower[at] or (upper and upper[at] > min(upper.values()))) for at in lower)
    own = min(lower, key=lambda at: abs(float(at) - (epsilon or 0)))
    return [at for number, at in enumerate(lower) if number <= falling or at == own]


def effort_table(run: Run) -> Table:
    """The attacks of a run with `radii`, which cannot be ranked."""
    forms = {"attacked": "d", "seconds": ".3g", "draws": ".0f"}
    attacks = run.metrics["attacks"]
    rows = [[name, *(_show(values[key], form) for key, form in forms.items())] for name, values in attacks.items()]
    note = (
        "Each attack takes only the images on which an asked radius is still undecided, and may stop once it has "
        "decided them. So success, r50 and %-C are not measured."
    )
    return Table("attacks", "Attacks", ["attack", "images", "seconds", "draws"], rows, note)


def attack_table(run: Run) -> Table:
    """The paper's table."""
    forms = {"success": ".1%", "proposed": ".1%", "best": ".1%", "r50": LENGTH, "r50_of_all": LENGTH}
    forms |= {"percent_c": ".1f", "percent_c_below_ceiling": ".1f", "seconds": ".3g", "draws": ".0f"}
    header = [
        "attack",
        "success",
        "proposed",
        "best",
        "r50",
        "r50 of all",
        "%-C",
        "%-C below ceiling",
        "seconds",
        "draws",
    ]

    def row(name: str, values: dict[str, Any]) -> list[str]:
        cells = {key: _show(values.get(key), form) for key, form in forms.items()}
        if values["r50_of_all"] is None and run.metrics["attacked"]:
            cells["r50_of_all"] = "∞"
        return [name, *cells.values()]

    rows = [row(name, values) for name, values in run.metrics["attacks"].items()]
    if len(rows) > 1:
        rows.append(row(ALL_ATTACKS, run.metrics["all_attacks"]))
    note = (
        f"Over the {run.metrics['attacked']:,} images that are certified with their label. r50 is the median distance "
        "of the confirmed examples, and %-C the median percentage by which they lie beyond the certificate. Both "
        "flatter an attack that fails on hard images; r50 of all counts a failure as infinite."
    )
    return Table("attacks", "Attacks", header, rows, note)


def interval_table(run: Run) -> Table:
    """The attacks' main figures with their uncertainty."""
    correct, radius = run.columns.correct, run.columns.radius[run.columns.correct]
    rows = []
    for name, distances in run.columns.distances.items():
        distance, values = distances[correct], run.metrics["attacks"][name]
        found = np.isfinite(distance)
        gaps = measures.gaps_in_percent(distance, radius)
        cells = [
            _with_interval(values["success"], ".1%", _share_interval(found)),
            _with_interval(values["r50"], LENGTH, _median_interval(distance[found])),
            _with_interval(values["percent_c"], ".1f", _median_interval(gaps)),
        ]
        rows.append([name, *cells])
    note = "95% intervals: Clopper-Pearson's for success, and for the medians from 2,000 bootstrap resamples."
    return Table("intervals", "Uncertainty", ["attack", "success", "r50", "%-C"], rows, note)


def ratio_table(run: Run) -> Table:
    """Each attack against each other one."""
    distances = run.columns.distances

    def cell(name: str, other: str) -> str:
        ratios = measures.paired_ratios(distances[name], distances[other])
        return _with_interval(run.metrics["attacks"][name]["ratio_to"].get(other), ".3f", _median_interval(ratios))

    rows = [[name, *(cell(name, other) for other in distances)] for name in distances]
    note = (
        "The median of the row's distance over the column's, on the images that both broke, with its 95% bootstrap "
        "interval. Below 1, the row's attack is the closer one."
    )
    return Table("ratios", "Paired distance ratios", ["attack", *distances], rows, note)


def _makers(run: Run) -> list[Callable[[Run], Table]]:
    """The tables that a run has numbers for, the two main ones first."""
    if not run.attacks:
        return [accuracy_table]
    if run.scale.asked:
        return [accuracy_table, effort_table]
    return [accuracy_table, attack_table, interval_table, *[ratio_table] * (len(run.attacks) > 1)]


def run_tables(run: Run) -> list[Table]:
    """All tables about one run."""
    return [make(run) for make in _makers(run)]


def console_summary(run: Run) -> str:
    """The main tables as plain text, with any alerts last, where a terminal shows them."""
    tables = [certification_table([run]), *(make(run) for make in _makers(run)[:2])]
    texts = [
        tabulate(t.rows, t.header, disable_numparse=True, colalign=["left"] + ["right"] * (len(t.header) - 1))
        for t in tables
    ]
    return "\n\n".join([*texts, *run.alerts])


def _with_interval(value: float | None, form: str, interval: Interval) -> str:
    if value is None or interval is None:
        return _show(value, form)
    return f"{_show(value, form)} [{_show(interval[0], form)}, {_show(interval[1], form)}]"


def _share_interval(flags: np.ndarray) -> Interval:
    """Exact, since a bootstrap would claim certainty where every image is a success."""
    hits, misses = flags.sum(), (~flags).sum()
    return betaincinv(hits, misses + 1, 0.025) if hits else 0.0, betaincinv(hits + 1, misses, 0.975) if misses else 1.0


def _median_interval(values: np.ndarray) -> Interval:
    if len(values) < 2:
        return None
    low, high = np.quantile(_bootstrap_median(values), [0.025, 0.975])
    return low, high


def _bootstrap_median(values: np.ndarray) -> np.ndarray:
    """The medians of resamples, drawn directly: a resample's middle ranks are order statistics of uniforms."""
    count = len(values)
    generator, rank = np.random.default_rng(0), (count + 1) // 2
    lower = generator.beta(rank, count + 1 - rank, RESAMPLES)
    upper = lower if count % 2 else lower + (1 - lower) * generator.beta(1, count - rank, RESAMPLES)
    positions = np.minimum((np.stack([lower, upper]) * count).astype(int), count - 1)
    return np.sort(values)[positions].mean(0)
