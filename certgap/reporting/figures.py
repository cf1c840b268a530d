"""The figures, drawn without pyplot so that a user's own plots are left alone."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from certgap.evaluation import measures
from certgap.reporting.runs import Run

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999933")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are text, dollar signs included
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "certgap",
    "pdf.fonttype": 42,
    "font.size": 11,
    "legend.fontsize": 9.5,
    "legend.framealpha": 0.85,
    "legend.edgecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "savefig.bbox": None,
}


@dataclass(frozen=True)
class Plot:
    """A figure as the bytes of a file, and what it shows."""

    key: str
    caption: str
    content: bytes


class _Canvas:
    """Axes with a legend of our own making: matplotlib's would drop a name that starts with an underscore."""

    def __init__(self, x_label: str, y_label: str) -> None:
        self.figure = Figure(figsize=(5.4, 3.9))
        self.axes: Axes = self.figure.add_axes((0.135, 0.135, 0.84, 0.84), xlabel=x_label, ylabel=y_label)
        self.entries: list[tuple[Any, str]] = []

    def line(self, name: str | None, x: Any, y: Any, **style: Any) -> None:
        (artist,) = self.axes.plot(x, y, **style)
        if name:
            self.entries.append((artist, name))

    def as_shares(self, right: float) -> None:
        self.axes.set(xlim=(0, right), ylim=(0, 1.02))
        self.axes.yaxis.set_major_formatter(PercentFormatter(1.0))

    def plot(self, key: str, caption: str, legend_at: str, kind: str) -> Plot:
        names = ["".join(c if c.isprintable() else " " for c in name) for _, name in self.entries]
        labels = [" " + (name if len(name) <= 36 else name[:35] + "…") for name in names]
        self.axes.legend([artist for artist, _ in self.entries], labels, loc=legend_at)  # type: ignore[call-overload]
        metadata = {"Date": None, "Creator": None, "Format": None, "Type": None} if kind == "svg" else None
        self.figure.savefig(content := io.BytesIO(), format=kind, dpi=160, metadata=metadata)
        return Plot(key, caption, content.getvalue())


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _reach(runs: Sequence[Run]) -> float:
    """The right end of a radius axis."""
    parts = [run.scale.asked or np.concatenate([run.columns.radius, run.columns.least]) for run in runs]
    values = np.concatenate(parts)
    return 1.06 * float(values[np.isfinite(values)].max()) or 1.0


def gap_plot(runs: Sequence[Run], kind: str) -> Plot:
    """Both bounds on the robust accuracy, against the radius."""
    with matplotlib.rc_context(STYLE):
        canvas = _Canvas(f"{' or '.join(sorted({run.norm for run in runs}))} radius", "accuracy")
        right, alone = _reach(runs), len(runs) == 1
        for number, run in enumerate(runs):
            columns, colour, asked = run.columns, _colour(number), run.scale.asked
            radii = np.array(asked) if asked else np.linspace(0, right, 400)
            # Nothing is known between the asked radii, so no line joins them.
            styles = [{"ls": "", "marker": m, "clip_on": False} for m in "^v"] if asked else [{}, {"ls": "--"}]
            lower = [measures.certified_accuracy(columns.radius, columns.correct, at) for at in radii]
            canvas.line("certified" if alone else run.name, radii, lower, color=colour, lw=2, **styles[0])
            if run.attacks:
                upper = [measures.accuracy_under_attack(columns.least, columns.wrong, at) for at in radii]
                name, shade = ("under attack", _colour(1)) if alone else (None, colour)
                canvas.line(name, radii, upper, color=shade, lw=2, **styles[1])
                fill: Any = canvas.axes.vlines if asked else canvas.axes.fill_between
                band = fill(radii, lower, upper, color=colour, alpha=0.14, lw=7 if asked else 0)
                canvas.entries += [(band, "the gap")] * alone
            if run.manifest.get("ceiling", np.inf) < right:
                ceiling = [run.manifest["ceiling"]] * 2
                canvas.line(
                    "ceiling" if alone else None, ceiling, [0, 1.02], color="#555" if alone else colour, lw=1, ls=":"
                )
        canvas.as_shares(right)
        kinds = sorted({bool(run.scale.asked) for run in runs})
        below, above = (" or ".join(marks[k] for k in kinds) for marks in (("solid", "▲"), ("dashed", "▼")))
        caption = f"Certified accuracy ({below}) is a lower bound on the true robust accuracy."
        if any(run.attacks for run in runs):
            caption += f" Accuracy under attack ({above}) is an upper bound, so the truth lies in the band."
        if any(run.manifest.get("ceiling", np.inf) < right for run in runs):
            caption += " A dotted line marks the largest radius that can be certified."
        return canvas.plot("gap", caption, "lower left", kind)


def attack_plots(run: Run, kind: str) -> list[Plot]:
    """The paper's figures, if the smallest distances were looked for and any example is confirmed."""
    if run.scale.asked or not np.isfinite(run.columns.least).any():
        return []
    with matplotlib.rc_context(STYLE):
        return [_scatter(run, kind), _gap_by_radius(run, kind), _success(run, kind), *_sweep(run, kind)]


def _scatter(run: Run, kind: str) -> Plot:
    canvas, many = _Canvas("certified radius", "attack distance"), len(run.records) > 500
    for number, (name, distance) in enumerate(run.columns.distances.items()):
        found = np.isfinite(distance)
        style = {"ls": "", "marker": "o", "ms": 2 if many else 4.5, "mew": 0, "alpha": 0.7, "rasterized": many}
        canvas.line(name, run.columns.radius[found], distance[found], color=_colour(number), **style)
    edge = 1.05 * run.columns.radius.max()
    canvas.line("no gap", [0, edge], [0, edge], color="#555", lw=1)
    canvas.axes.set(xlim=(0, edge), ylim=(0, None))
    caption = "Each confirmed example against its image's certificate. The height above the line is the gap."
    return canvas.plot("distance-by-radius", caption, "upper left", kind)


def _gap_by_radius(run: Run, kind: str) -> Plot:
    canvas, radius = _Canvas("certified radius", "%-C"), run.columns.radius
    edges = np.linspace(0, radius[run.columns.correct].max(), 9)
    bins = np.digitize(radius, edges[1:-1])
    for number, (name, distance) in enumerate(run.columns.distances.items()):
        parts = [rows for k in range(8) if (rows := (bins == k) & np.isfinite(distance)).any()]
        medians = [measures.percent_c(distance[rows], radius[rows]) for rows in parts]
        canvas.line(name, [np.median(radius[rows]) for rows in parts], medians, color=_colour(number), marker="o", ms=4)
    canvas.axes.set_xlim(left=0)
    canvas.axes.set_ylim(bottom=min(canvas.axes.get_ylim()[0], 0))
    caption = "The median percentage by which examples lie beyond their certificates, in eight bins of the radius."
    return canvas.plot("percent-c-by-radius", caption, "upper right", kind)


def _success(run: Run, kind: str) -> Plot:
    canvas = _Canvas("attack distance", "success")
    attempts = {name: distance[run.columns.correct] for name, distance in run.columns.distances.items()}
    limits = np.linspace(0, 1.06 * max(d[np.isfinite(d)].max(initial=1e-9) for d in attempts.values()), 400)
    for number, (name, distance) in enumerate(attempts.items()):
        canvas.line(
            name, limits, np.searchsorted(np.sort(distance), limits, "right") / len(distance), color=_colour(number)
        )
    canvas.as_shares(limits[-1])
    caption = "The share of attacked images with a confirmed example within each distance."
    return canvas.plot("success-by-distance", caption, "upper left", kind)


def _sweep(run: Run, kind: str) -> list[Plot]:
    """For each class of attack that ran with several estimates of σ."""
    series = defaultdict(list)
    for name, settings in run.settings["attacks"].items():
        if run.stated["noisy"] and (true := run.certifier.get("sigma")):
            series[settings["class"]].append(((settings.get("sigma") or true) / true, run.metrics["attacks"][name]))
    swept = {name: sorted(points, key=lambda p: p[0]) for name, points in series.items() if len(dict(points)) > 1}
    plots = []
    for key, label, caption in (
        ("r50", "r50", "The median distance when the attack misjudges σ. The judge keeps the true one."),
        ("success", "success", "The share of confirmed examples when the attack misjudges σ."),
    )[: 2 * bool(swept)]:
        canvas = _Canvas("the attack's estimate of σ, over the true σ", label)
        for number, (name, points) in enumerate(swept.items()):
            values = np.array([metrics[key] for _, metrics in points], float)
            canvas.line(name, [factor for factor, _ in points], values, color=_colour(number), marker="o", ms=4)
        if key == "success":
            canvas.as_shares(canvas.axes.get_xlim()[1])
        plots.append(canvas.plot(f"misjudged-sigma-{key}", caption, "best", kind))
    return plots
