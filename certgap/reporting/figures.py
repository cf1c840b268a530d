"""The figures of one run."""

from collections import defaultdict

import numpy as np

from certgap.evaluation import measures
from certgap.reporting.canvas import POINTS, Canvas, Plot, look, styled
from certgap.reporting.runs import Run
from certgap.reporting.tables import shown_radii

#: From the bottom of the figure to its top.
OUTCOMES = {"proved safe": "#3d8fc4", "unknown": "#dcdfe3", "broken": "#e58a4a"}
#: The most asked radii that are each named on the axis.
NAMED_BARS = 6


@styled
def answer_plots(run: Run, kind: str) -> list[Plot]:
    """The images that are proved safe, unknown and broken, against the radius."""
    canvas, asked = Canvas(f"{run.norm} radius", "images"), shown_radii(run) if run.scale.asked else {}
    certified, attacked = run.columns.reaches
    radii = list(asked.values()) or canvas.radius_axis(run.norm, certified, max(certified, attacked))
    safe, broken, unknown = np.array([run.outcomes(at) for at in radii]).T / len(run.records)
    for (name, colour), low, share in zip(
        OUTCOMES.items(), (0, safe, 1 - broken), (safe, unknown, broken), strict=True
    ):
        if asked:  # nothing is known between the asked radii, so no curve joins them
            canvas.entries.append((canvas.axes.bar(range(len(asked)), share, 0.7, low, color=colour), name))
        else:
            canvas.entries.append((canvas.axes.fill_between(radii, low, low + share, color=colour, lw=0), name))
    caption = "The true robust accuracy lies in the grey part"
    caption += ", which is the gap between certificates and attacks." if run.attacks else "."
    if asked:
        step = -(-len(asked) // NAMED_BARS)
        canvas.axes.set_xticks(range(0, len(asked), step), list(asked)[::step])
        canvas.axes.set_xlim(-0.8, len(asked) - 0.2)
    elif run.ceiling is not None and run.ceiling < radii[-1]:
        canvas.line("ceiling", [run.ceiling] * 2, [0, 1], color="#222", lw=1.2, ls=":")
        caption += " The dotted line marks the largest radius that can be certified."
    canvas.axes.grid(False)
    canvas.as_shares()
    return [canvas.plot("gap", caption, kind)]


@styled
def vote_share_plots(curves: dict[str, tuple[int, list[Run]]], kind: str) -> list[Plot]:
    """For each name, the number of its look and the runs to average."""
    canvas, levels = Canvas("the label's share of the votes", "images with at least that"), np.linspace(0.5, 1, POINTS)
    for name, (number, runs) in curves.items():
        shares = np.mean([[run.vote_share_at_least(at) for at in levels] for run in runs], 0)
        canvas.line(name if len(curves) > 1 else None, levels, shares, **look(number), ms=4, markevery=[POINTS - 1])
    canvas.as_shares()
    caption = "The distribution of the label's vote share. An image that is not certified with its label counts as 0."
    return [canvas.plot("vote-share", caption, kind)]


@styled
def attack_plots(run: Run, kind: str) -> list[Plot]:
    """The paper's figures, if the smallest distances were looked for and any example is confirmed."""
    if run.scale.asked or not np.isfinite(run.columns.least).any():
        return []
    against_radius = [_scatter(run, kind), _gap_by_radius(run, kind)] if run.columns.reaches[0] else []
    return [_success(run, kind), *against_radius, *_sweep(run, kind)]


def _scatter(run: Run, kind: str) -> Plot:
    canvas, many = Canvas("certified radius", "attack distance"), len(run.records) > 500
    for number, (name, distance) in enumerate(run.columns.distances.items()):
        found = np.isfinite(distance)
        style = {"ls": "", "ms": 2 if many else 4.5, "mew": 0, "alpha": 0.7, "rasterized": many}
        canvas.line(name, run.columns.radius[found], distance[found], **look(number), **style)
    edge = canvas.radius_axis(run.norm, 0, run.columns.reaches[0])[-1]
    canvas.line("no gap", [0, edge], [0, edge], color="#555", lw=1)
    canvas.axes.set_ylim(bottom=0)
    caption = "Each confirmed example against its image's certificate. The height above the line is the gap."
    return canvas.plot("distance-by-radius", caption, kind)


def _gap_by_radius(run: Run, kind: str) -> Plot:
    canvas, radius = Canvas("certified radius", "%-C"), run.columns.radius
    bins = np.digitize(radius, np.linspace(0, run.columns.reaches[0], 9)[1:-1])
    for number, (name, distance) in enumerate(run.columns.distances.items()):
        parts = [rows for k in range(8) if (rows := (bins == k) & np.isfinite(distance)).any()]
        medians = [measures.percent_c(distance[rows], radius[rows]) for rows in parts]
        canvas.line(name, [np.median(radius[rows]) for rows in parts], medians, **look(number), ms=4)
    canvas.radius_axis(run.norm, 0, run.columns.reaches[0])
    canvas.axes.set_ylim(bottom=min(canvas.axes.get_ylim()[0], 0))
    caption = "The median percentage by which examples lie beyond their certificates, in eight bins of the radius."
    return canvas.plot("percent-c-by-radius", caption, kind)


def _success(run: Run, kind: str) -> Plot:
    canvas = Canvas("attack distance", "success")
    attempts = {name: distance[run.columns.correct] for name, distance in run.columns.distances.items()}
    limits = canvas.radius_axis(run.norm, 0, max(d[np.isfinite(d)].max(initial=0) for d in attempts.values()))
    for number, (name, distance) in enumerate(attempts.items()):
        shares = np.searchsorted(np.sort(distance), limits, "right") / len(distance)
        canvas.line(name, limits, shares, color=look(number)["color"])
    canvas.as_shares()
    caption = "The share of attacked images with a confirmed example within each distance."
    return canvas.plot("success-by-distance", caption, kind)


def _sweep(run: Run, kind: str) -> list[Plot]:
    """For each class of attack that ran with several estimates of σ."""
    series = defaultdict(list)
    for name, settings in run.settings["attacks"].items():
        if true := run.sigma:
            series[settings["class"]].append(((settings.get("sigma") or true) / true, run.metrics["attacks"][name]))
    swept = {name: sorted(points, key=lambda p: p[0]) for name, points in series.items() if len(dict(points)) > 1}
    plots = []
    for key, label, caption in (
        ("r50", "r50", "The median distance when the attack misjudges σ. The judge keeps the true one."),
        ("success", "success", "The share of confirmed examples when the attack misjudges σ."),
    )[: 2 * bool(swept)]:
        canvas = Canvas("the attack's estimate of σ, over the true σ", label)
        for number, (name, points) in enumerate(swept.items()):
            values = np.array([metrics[key] for _, metrics in points], float)
            canvas.line(name, [factor for factor, _ in points], values, **look(number), ms=4)
        if key == "success":
            canvas.as_shares()
        plots.append(canvas.plot(f"misjudged-sigma-{key}", caption, kind))
    return plots
