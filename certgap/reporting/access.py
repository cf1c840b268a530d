"""What a service gives away: the restricted attacks' distances against their queries, and the verdict."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import FuncFormatter, NullLocator

from certgap.evaluation import measures
from certgap.evaluation.query_cost import Curves, Factor, query_factor
from certgap.reporting.canvas import Canvas, Plot, look, styled
from certgap.reporting.formats import MISSING, counted, digits, length, lower_bound, show
from certgap.reporting.runs import Run
from certgap.reporting.tables import Table, with_interval
from certgap.reporting.uncertainty import median_interval

HIDDEN = {"radius": "the radius", "votes": "the votes"}
#: The most ticks on the axis of queries.
TICKS = 6


def restricted(run: Run) -> dict[str, Curves]:
    """The curves of the attacks with a budget. A run with `radii` attacks each one's own images, and so has none."""
    found = {} if run.scale.asked else {name: Curves.of(run.records, name) for name in run.attacks}
    return {name: curves for name, curves in found.items() if curves}


def _pairs(run: Run, curves: dict[str, Curves]) -> Iterator[tuple[str, str]]:
    """Each attack that sees more than labels, after the first of its class and draws that sees only those."""
    settings = {name: run.settings["attacks"][name] for name in curves}
    for name, own in settings.items():
        twin = (own["class"], own.get("draws"), "label")
        twins = [other for other, s in settings.items() if (s["class"], s.get("draws"), s.get("access")) == twin]
        if own.get("access") in HIDDEN and twins:
            yield twins[0], name


def verdicts(run: Run) -> list[str]:
    """One sentence for each level that can be compared with `label`."""
    curves = restricted(run)
    return [
        _verdict(HIDDEN[run.settings["attacks"][shown]["access"]], query_factor(curves[hidden], curves[shown]))
        + f" ({hidden} against {shown}, on {counted(len(curves[shown].distances), 'image')})."
        for hidden, shown in _pairs(run, curves)
    ]


def _verdict(what: str, factor: Factor | None) -> str:
    if factor is None or (not factor.least and factor.most == math.inf):
        return f"There are too few confirmed examples or queries to tell what hiding {what} costs an attacker"
    least, most, low, high = (show(v, lambda v: digits(v, 2)) for v in (factor.least, factor.most, *factor.interval))
    times = least if least == most else f"{least} to {most}"
    times = f"at least {least}" if factor.most == math.inf else times if factor.least else f"at most {most}"
    doubt = ", so it may make no difference" if factor.interval[0] <= 1 <= factor.interval[1] else ""
    cost = f"Hiding {what} makes this attacker need {times} times the queries"
    return f"{cost}, with a 95% interval of {low} to {high}{doubt}"


def _full_access(run: Run, curves: dict[str, Curves]) -> np.ndarray | None:
    """Each attacked image's least distance among the attacks without a budget, if there are any."""
    others = [values for name, values in run.columns.distances.items() if name not in curves]
    return np.min(others, 0)[run.columns.correct] if others else None


def access_table(run: Run) -> Table:
    """Each restricted attack at the end of its budget, above full access and the certificate."""
    curves, correct = restricted(run), run.columns.correct
    full = _full_access(run, curves)

    def median(values: np.ndarray) -> str:
        return with_interval(show(measures.median(values), length), length, median_interval(values))

    def row(name: str, access: str, queries: str, distances: np.ndarray) -> list[str]:
        ratio = [] if full is None else [median(measures.paired_ratios(distances, full))]
        return [name, access, queries, str(np.isfinite(distances).sum()), median(distances), *ratio]

    rows = [
        row(name, run.settings["attacks"][name].get("access", MISSING), f"{c.queries[-1]:,.0f}", c.distances[:, -1])
        for name, c in curves.items()
    ]
    definitions = {
        "access": "what the service releases to the attack",
        "queries": "the most that it spent on an image",
        "broken": f"of the {counted(int(correct.sum()), 'attacked image')}, those with a confirmed example by then",
        "distance": "the median of each image's least confirmed distance by then, with ∞ for a failure",
    }
    if full is not None:
        rows.append([*row("full access", "full", MISSING, full)[:-1], MISSING])
        definitions["over full access"] = "the median ratio to the closest example of the attacks without a budget"
    certified = show(measures.median(run.columns.radius[correct]), lower_bound)
    rows.append(["certificate", MISSING, MISSING, MISSING, certified, *[MISSING] * (full is not None)])
    note = "Intervals are 95% bootstrap ones. A better attack could need fewer queries at any level."
    return Table("access", "Distance by access", ["attack", *definitions], rows, note, definitions)


@styled
def access_plots(run: Run, kind: str) -> list[Plot]:
    """The median confirmed distance against the queries."""
    curves, canvas = restricted(run), Canvas("queries for each image", f"median {run.norm} distance")
    for number, (name, curve) in enumerate(curves.items()):
        canvas.line(name, curve.queries.clip(1), np.median(curve.distances, 0), **look(number), ms=5)
    counts = np.unique(np.concatenate([curve.queries.clip(1) for curve in curves.values()]))
    ends = [counts[0] / 1.3, counts[-1] * 1.3]
    floors = (
        ("full access", _full_access(run, curves), "--"),
        ("certificate", run.columns.radius[run.columns.correct], ":"),
    )
    for name, values, style in floors:
        if values is not None:
            canvas.line(name, ends, [measures.median(values)] * 2, color="#555", lw=1.2, ls=style)
    canvas.axes.set(xscale="log", xlim=ends, ylim=(0, None))
    canvas.axes.set_xticks(counts if len(counts) <= TICKS else np.geomspace(counts[0], counts[-1], TICKS).round())
    canvas.axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:,.0f}"), minor_locator=NullLocator())
    caption = (
        "The median of each image's least confirmed distance within so many queries. A point is missing while half of "
        "the images have no example. No attack can get below the certificate."
    )
    return [canvas.plot("distance-by-queries", caption, kind)]
