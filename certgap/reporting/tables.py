"""A run's tables, as text cells that the console, the page and the exports all show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from certgap.evaluation import measures
from certgap.reporting import formats
from certgap.reporting.formats import MISSING, Format, digits, length, lower_bound, percent, show, tenths, whole
from certgap.reporting.runs import Run
from certgap.reporting.uncertainty import Interval, median_interval, share_interval

ALL_ATTACKS = "best of all"
VOTE_SHARES = (0.6, 0.7, 0.8, 0.9, 0.99, 0.999)


@dataclass(frozen=True)
class Table:
    """Rows under a header. The first column holds names, which may be a user's.

    A line break in any other cell sets off a detail, such as an interval.
    """

    key: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    #: What each column or row means, by its name.
    definitions: Mapping[str, str] = field(default_factory=dict)


class Column(NamedTuple):
    header: str
    form: Format
    definition: str


#: Columns by their keys in the summary.
CERTIFICATES = {
    "images": Column("images", whole, "the images that were tested"),
    "plain_accuracy": Column("plain accuracy", percent, "the share that the network gets right without any noise"),
    "accuracy": Column("accuracy", percent, "the share that is certified with its label, at any radius"),
    "abstention": Column("abstained", percent, "the share on which no class could be certified"),
    "acr": Column("ACR", lower_bound, "the mean certified radius, with 0 for an image not certified with its label"),
    "median_radius": Column("median radius", lower_bound, "over the images that are certified with their label"),
    "ceiling": Column("ceiling", lower_bound, "the largest radius that the certifier could prove with its settings"),
    "at_ceiling": Column("at ceiling", percent, "the share that reaches it, and whose true radius may be much larger"),
    "draws": Column("draws", whole, "the mean number of noisy copies behind a certificate"),
    "seconds": Column("seconds", digits, "the median time to certify an image"),
}
ATTACKS = {
    "attacked": Column("images", whole, "the images that the attack took"),
    "broken": Column("broken", whole, "the images with an example that the judge confirmed, within any asked radii"),
    "success": Column("success", percent, "the broken images, as a share of the attacked ones"),
    "proposed": Column("proposed", percent, "the share on which it proposed a point, confirmed or not"),
    "best": Column("best", percent, "the share on which its example is the closest; a tie splits the credit"),
    "r50_of_all": Column("r50 of all", length, "the median distance over all attacked images, with ∞ for a failure"),
    "r50": Column("r50", length, "the median distance over the broken images; it flatters an attack that often fails"),
    "percent_c": Column("%-C", tenths, "the median percentage by which its examples lie beyond their certificates"),
    "percent_c_below_ceiling": Column("%-C below ceiling", tenths, "the same, without the images at the ceiling"),
    "seconds": Column("seconds", digits, "the median time to attack an image"),
    "draws": Column("passes", whole, "the mean number of passes through the network for an image"),
}


def _table(key: str, title: str, first: str, columns: Mapping[str, Column], rows: Mapping[str, Any]) -> Table:
    """The values of each named row, without the columns that no row has."""
    kept = {k: column for k, column in columns.items() if any(row.get(k) is not None for row in rows.values())}
    cells = [[name, *(show(row.get(k), column.form) for k, column in kept.items())] for name, row in rows.items()]
    definitions = {column.header: column.definition for column in kept.values()}
    return Table(key, title, [first, *definitions], cells, definitions=definitions)


def with_interval(text: str, form: Format, interval: Interval) -> str:
    """A cell with its 95% interval."""
    return f"{text}\n[{show(interval[0], form)}, {show(interval[1], form)}]" if interval else text


def shown_radii(run: Run) -> dict[str, float]:
    """By their names: the asked radii; or those up to the first at which nothing changes any more, and ε."""
    radii, last = run.scale.radii(*run.columns.reaches), max(run.columns.reaches)
    changing = len(radii) if run.scale.asked else sum(at <= last for at in radii.values())
    return {
        formats.radius_name(at, name): at
        for number, (name, at) in enumerate(radii.items())
        if number <= changing or at == run.scale.epsilon
    }


def answer_table(run: Run) -> Table:
    """The images that are proved safe, broken and unknown at each radius."""
    rows = []
    for name, at in shown_radii(run).items():
        counts = run.outcomes(at)
        intervals = (share_interval(count, len(run.records)) for count in counts)
        shares = zip(formats.percents_of_whole(counts), intervals, strict=True)
        rows.append([name, *(with_interval(text, formats.in_percent, interval) for text, interval in shares)])
    definitions = {
        "proved safe": "classified correctly, and certified to stay so under every change within the radius",
        "broken": "misclassified as it is" + ", or after a confirmed change within the radius" * bool(run.attacks),
        "unknown": "neither of those" + "; abstentions count here" * bool(run.metrics["abstention"]),
    }
    note = "In brackets: 95% intervals (Clopper-Pearson) for the share among all images of this kind."
    if run.metrics.get("all_attacks", {}).get("alarms"):
        note += " An image whose example lies inside its certificate counts as broken from that distance on."
    return Table("answer", "", [f"{run.norm} radius", *definitions], rows, note, definitions)


def certification_table(runs: Sequence[Run]) -> Table:
    """One row a run."""

    def values(run: Run) -> dict[str, Any]:
        found = run.metrics | {"ceiling": run.ceiling}
        if run.noisy and run.scale.asked:
            found["draws"] = measures.mean(np.array([record.draws for record in run.records], float))
        absent = {
            "plain_accuracy": not run.noisy and found.get("plain_accuracy") == found["accuracy"],
            "abstention": bool(run.manifest) and not run.noisy and not found["abstention"],
            "at_ceiling": run.ceiling is None,
        }
        return {key: value for key, value in found.items() if not absent.get(key)}

    return _table("certification", "", "run", CERTIFICATES, {run.name: values(run) for run in runs})


def accuracy_table(run: Run) -> Table:
    """The answer as papers print it."""
    columns, radii = run.columns, shown_radii(run)
    curves = {"clean accuracy": [run.metrics["accuracy"]] * len(radii)} if run.scale.asked else {}
    curves["certified accuracy"] = [
        measures.certified_accuracy(columns.radius, columns.correct, at) for at in radii.values()
    ]
    if run.attacks:
        curves["accuracy under attack"] = [
            measures.accuracy_under_attack(columns.least, columns.wrong, at) for at in radii.values()
        ]
    meanings = {
        "clean accuracy": "the share that is certified with its label when nothing is changed",
        "certified accuracy": "the share that is certified with its label: a lower bound on the robust accuracy",
        "accuracy under attack": "the share that is not broken: an upper bound on it",
    }
    rows = [[name, *map(percent, values)] for name, values in curves.items()]
    definitions = {name: meanings[name] for name in curves}
    return Table("accuracy", "As papers print it", [f"{run.norm} radius", *radii], rows, definitions=definitions)


def vote_share_table(shares: Mapping[str, Sequence[str]]) -> Table:
    """From each name's cells at `VOTE_SHARES`."""
    note = (
        "The share of images that are certified with their label, and give it at least this share of their votes. "
        "Unlike ACR, it shows the hard images as well as the easy ones."
    )
    header = ["vote share of at least", *(f"{at:g}" for at in VOTE_SHARES)]
    return Table("vote-share", "", header, [[k, *v] for k, v in shares.items()], note)


def attack_table(run: Run) -> Table:
    """The paper's table; or with `radii`, the little that is known of each attack."""
    distances = run.columns.distances | {ALL_ATTACKS: run.columns.least}
    several = len(run.attacks) > 1

    def values(name: str, metrics: dict[str, Any]) -> dict[str, Any]:
        within = distances[name] <= max(run.scale.asked, default=math.inf)
        found = metrics | {"broken": (np.isfinite(distances[name]) & within).sum()}
        if found["success"] is not None and found["r50_of_all"] is None:
            found["r50_of_all"] = math.inf
        absent = {"best": not several, "percent_c_below_ceiling": not run.columns.at_ceiling.any()}
        absent |= dict.fromkeys(("seconds", "draws"), name == run.finder)  # its cost is the certificate's
        return {key: value for key, value in found.items() if not absent.get(key)}

    metrics = run.metrics["attacks"]
    if several and not run.scale.asked:
        metrics = metrics | {ALL_ATTACKS: run.metrics["all_attacks"]}
    columns = ATTACKS | ({"draws": ATTACKS["draws"]._replace(header="draws")} if run.noisy else {})
    table = _table("attacks", "", "attack", columns, {name: values(name, m) for name, m in metrics.items()})
    combined = (
        {ALL_ATTACKS: "each image's closest example, whichever attack found it"} if ALL_ATTACKS in metrics else {}
    )
    return replace(table, definitions={**table.definitions, **combined})


def interval_table(run: Run) -> Table:
    """The attacks' main figures with their uncertainty."""
    correct, radius = run.columns.correct, run.columns.radius[run.columns.correct]

    def median(values: np.ndarray, form: Format) -> str:
        return with_interval(show(measures.median(values), form), form, median_interval(values))

    rows = []
    for name, distances in run.columns.distances.items():
        found = np.isfinite(distance := distances[correct])
        success = show(measures.success(distance), percent)
        success = with_interval(success, formats.in_percent, share_interval(found.sum(), len(found)))
        gaps = measures.gaps_in_percent(distance, radius)
        rows.append([name, success, median(distance, length), median(distance[found], length), median(gaps, tenths)])
    header = ["attack", *(ATTACKS[key].header for key in ("success", "r50_of_all", "r50", "percent_c"))]
    note = "The columns above with their 95% intervals: Clopper-Pearson's for success, and the bootstrap's for medians."
    return Table("intervals", "Uncertainty", header, rows, note)


def ratio_table(run: Run) -> Table:
    """Each attack against each other one."""
    distances, form = run.columns.distances, "{:.3f}".format

    def cell(name: str, other: str) -> str:
        if name == other:
            return MISSING
        ratios = measures.paired_ratios(distances[name], distances[other])
        ratio = with_interval(show(measures.median(ratios), form), form, median_interval(ratios))
        return f"{ratio}\nn = {len(ratios)}"

    rows = [[name, *(cell(name, other) for other in distances)] for name in distances]
    note = (
        "The median of the row's distance over the column's, with its 95% bootstrap interval, on the n images that "
        "both broke. Below 1, the row's attack is the closer one."
    )
    return Table("ratios", "Paired distance ratios", ["attack", *distances], rows, note)
