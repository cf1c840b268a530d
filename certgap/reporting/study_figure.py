"""The figure of a study in one norm."""

from collections import Counter
from typing import Any

import numpy as np

from certgap.reporting.canvas import POINTS, Canvas, Plot, look, styled
from certgap.reporting.study import Row, Study
from certgap.reporting.study_tables import spread

#: With more rows, their accuracy under attack would hide the certified one.
ATTACKED_ROWS = 4
#: The height of the axes between the marks of two equal ceilings.
LANE = 0.035


def _marks(number: int, asked: bool) -> dict[str, Any]:
    """A mark at each asked radius; or a line with five, which are staggered from row to row."""
    step = POINTS // 5
    return {"ls": "", "ms": 6} if asked else {"ms": 4.5, "markevery": (13 * number % step, step)}


def _until_zero(shares: np.ndarray) -> np.ndarray:
    """A falling curve, without the tail that would run along the axis."""
    return np.where(np.arange(len(shares)) <= np.count_nonzero(shares), shares, np.nan)


@styled
def study_plots(study: Study, kind: str) -> list[Plot]:
    """Each row's certified accuracy against the radius, with its spread and its ceiling, and the envelopes."""
    norm, rows = study.runs[0].norm, study.rows
    attacked = len(rows) <= ATTACKED_ROWS and any(run.attacks for run in study.runs)
    canvas = Canvas(f"{norm} radius", "accuracy" if attacked else "certified accuracy")
    reaches = [max(run.scale.asked or run.columns.reaches[: 1 + attacked]) for run in study.runs]
    ceilings = [run.ceiling for run in study.runs if run.ceiling and run.noisy and not run.scale.asked]
    smallest = min((max(run.scale.asked or run.columns.reaches[:1]) for run in study.runs), key=lambda r: r or np.inf)
    grid = canvas.radius_axis(norm, smallest, max(reaches + ceilings))

    def radii_of(members: list[Row]) -> tuple[np.ndarray, bool]:
        """And whether only those are known, so that no line may join them."""
        asked = sorted({at for row in members for at in row.first.scale.asked})
        return (np.array(asked), True) if asked else (grid, False)

    lanes: Counter[float] = Counter()
    for number, row in enumerate(rows):
        (radii, asked), own = radii_of([row]), look(number)
        shares = [row.certified(at) for at in radii]
        mean, deviation = np.mean(shares, 1), np.array(list(map(spread, shares)))
        marks = _marks(number, asked)
        canvas.line(row.name, radii, mean if asked else _until_zero(mean), lw=1.5, **own, **marks)
        if len(row.runs) > 1:
            fill = canvas.axes.vlines if asked else canvas.axes.fill_between
            fill(radii, mean - deviation, mean + deviation, color=own["color"], alpha=0.13, lw=5 * asked)
        if attacked and row.first.attacks:
            upper = [row.under_attack(at).mean() for at in radii]
            style = marks | {"mfc": "none"} if asked else {"ls": "--", "marker": ""}
            canvas.line(None, radii, upper, lw=1.2, **own | style)
        if (ceiling := row.first.ceiling) and ceiling < grid[-1] and not asked:
            top = 1.04 + LANE * lanes[place := round(ceiling / grid[-1], 2)]
            lanes[place] += 1
            canvas.line(None, [ceiling] * 2, [0, top], **own, lw=0.9, ls=":", ms=4.5, markevery=[1], clip_on=False)
    for number, envelope in enumerate(study.envelopes, len(rows)):
        radii, asked = radii_of(envelope.rows)
        best = np.array([envelope.certified(at) for at in radii])
        style = _marks(number, asked) | {
            "color": "#bbb",
            "lw": 4.5,
            "zorder": 1.5,
            "marker": look(number)["marker"],
            "mec": "black",
            "ms": 10,
        }
        canvas.line(envelope.name, radii, best if asked else _until_zero(best), **style)
    canvas.as_shares()
    some_asked = any(run.scale.asked for run in study.runs)
    caption = [
        ("Certified accuracy is a lower bound on the robust accuracy.", True),
        (f"Accuracy under attack (dashed{' or hollow' * some_asked}) is an upper bound.", attacked),
        ("Marks without a line are the radii that a run was asked about.", some_asked),
        ("Shading shows one standard deviation over the seeds.", any(len(row.runs) > 1 for row in rows)),
        ("A dotted line, under its row's mark, is the largest radius that the row could certify.", bool(lanes)),
        ("A grey stroke with large marks is an envelope.", bool(study.envelopes)),
    ]
    return [canvas.plot("gap", " ".join(text for text, shown in caption if shown), kind)]
