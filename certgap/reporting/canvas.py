"""What all figures share. They are drawn without pyplot, so that a user's own plots are left alone."""

import colorsys
import io
import textwrap
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from certgap.reporting.formats import digits

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999933")
MARKERS = "osD^vP*X<>h"
#: The characters in a line of the legend, and the points of a curve.
LEGEND_WIDTH, POINTS = 52, 400
#: A radius axis is logarithmic if some certificates would all lie within this share of it.
CRAMPED = 1 / 12
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are text, dollar signs included
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "certgap",
    "pdf.fonttype": 42,
    "font.size": 11,
    "legend.fontsize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
}
#: Decorates each function that draws.
styled = matplotlib.rc_context(STYLE)


@dataclass(frozen=True)
class Plot:
    """A figure as the bytes of a file, and what it shows."""

    key: str
    caption: str
    content: bytes


def look(number: int) -> dict[str, Any]:
    """A colour that no other number has, and a marker. Past the list, hues step by the golden angle."""
    further = colorsys.hls_to_rgb((0.76 + 0.382 * (number - len(COLOURS))) % 1, (0.3, 0.42, 0.6)[number % 3], 0.75)
    return {"color": COLOURS[number] if number < len(COLOURS) else further, "marker": MARKERS[number % len(MARKERS)]}


class Canvas:
    """Axes with the legend below them, where it covers nothing. The figure grows to hold every name in full."""

    def __init__(self, x_label: str, y_label: str) -> None:
        self.figure = Figure(figsize=(5.4, 3.7))
        self.axes: Axes = self.figure.add_axes((0.14, 0.14, 0.83, 0.83), xlabel=x_label, ylabel=y_label)
        self.entries: list[tuple[Any, str]] = []
        self.axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        for axis in (self.axes.xaxis, self.axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: digits(round(value, 14), 6)))

    def line(self, name: str | None, x: Any, y: Any, **style: Any) -> None:
        (artist,) = self.axes.plot(x, y, **style)
        if name:
            self.entries.append((artist, name))

    def as_shares(self) -> None:
        self.axes.set_ylim(0, 1.02)
        self.axes.yaxis.set_major_formatter(PercentFormatter(1.0))

    def radius_axis(self, norm: str, smallest: float, largest: float) -> np.ndarray:
        """Lay out the x axis for curves that end between these two radii. Returns the radii at which to draw."""
        right = 1.06 * largest or 1.0
        if 0 < smallest < CRAMPED * right:
            self.axes.set(xscale="log", xlim=(smallest / 20, right), xlabel=f"{self.axes.get_xlabel()} (logarithmic)")
            self.axes.xaxis.set(major_locator=LogLocator(numticks=5), minor_locator=NullLocator())
            self.axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: digits(value)))
            return np.geomspace(smallest / 20, right, POINTS)
        if norm == "L∞" and 2 <= 255 * right <= 20:
            levels = range(0, int(255 * right) + 1, 1 if 255 * right < 6 else 2 if 255 * right < 12 else 4)
            self.axes.set_xticks([n / 255 for n in levels], [f"{n}/255" if n else "0" for n in levels])
        self.axes.set_xlim(0, right)
        return np.linspace(0, right, POINTS)

    def plot(self, key: str, caption: str, kind: str) -> Plot:
        """As `svg` or `pdf`."""
        names = ["".join(c if c.isprintable() else " " for c in name) for _, name in self.entries]
        # Without the space, matplotlib would drop a name that starts with an underscore.
        labels = [textwrap.indent(textwrap.fill(name, LEGEND_WIDTH), " ") for name in names]
        if labels:
            self.figure.legend(
                [artist for artist, _ in self.entries],
                labels,
                loc="upper center",
                bbox_to_anchor=(0.52, 0),
                ncols=max(1, (LEGEND_WIDTH + 10) // (max(map(len, names)) + 8)),
                frameon=False,
                handletextpad=0.3,
                columnspacing=1.2,
            )
        metadata = {"Date": None, "Creator": None, "Format": None, "Type": None} if kind == "svg" else None
        self.figure.savefig(content := io.BytesIO(), format=kind, dpi=160, metadata=metadata, bbox_inches="tight")
        return Plot(key, caption, content.getvalue())
