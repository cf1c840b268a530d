"""The report: one HTML file that needs no network and no script."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from certgap.errors import InputError
from certgap.reporting.figures import attack_plots, gap_plot
from certgap.reporting.runs import Run, comparison_notices, distinctly_named
from certgap.reporting.tables import certification_table, run_tables, show_length
from certgap.runs.folder import local_path, write_whole


def write_report(runs: Sequence[Run], output: str | Path) -> Path:
    """Write one page about the runs, side by side. Returns its path."""
    output, runs = local_path("the report's file", output), distinctly_named(list(runs))
    if output.suffix.lower() not in (".html", ".htm"):  # which also keeps a slip from overwriting a log or records
        raise InputError(f"the report is an HTML file, so its name must end in .html, unlike {output}")
    templates = Environment(loader=PackageLoader("certgap.reporting", "."), autoescape=True, undefined=StrictUndefined)
    templates.filters["data_uri"] = lambda content, kind: (
        f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    )
    templates.filters["show_length"] = show_length
    page = templates.get_template("report.html.jinja").render(
        notices=comparison_notices(runs),
        gap=gap_plot(runs, "svg"),
        certificates=certification_table(runs),
        sections=[
            {
                "run": run,
                "tables": run_tables(run),
                "plots": attack_plots(run, "svg"),
                "confirmed": np.isfinite(run.columns.least).any(),
                "gallery": _gallery(run),
                "settings": _flatten(
                    {key: run.manifest.get(key, {}) for key in ("tested", "settings", "environments")}
                ),
            }
            for run in runs
        ],
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, page.encode(errors="replace"))
    return output


def _gallery(run: Run) -> list[dict[str, Any]]:
    records = {record.index: record for record in run.records}
    return [
        {"record": record, "attack": closest[0], "example": closest[1], "panels": list(map(_png, exhibit.panels()))}
        for exhibit in run.gallery
        if (closest := (record := records[exhibit.index]).closest())
    ]


def _png(panel: np.ndarray) -> bytes:
    pixels = (255 * panel.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((160, 160))
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()


def _flatten(manifest: dict[str, Any]) -> list[tuple[str, str]]:
    """One line for each thing that is known of the test, and each setting, attack and environment."""

    def text(value: Any) -> str:
        return ", ".join(f"{k}: {text(v)}" for k, v in value.items()) if isinstance(value, dict) else str(value)

    known = manifest["tested"] | manifest["settings"]
    settings = {name: value for name, value in known.items() if value is not None}
    attacks = [(f"attack {name}", values) for name, values in settings.pop("attacks", {}).items()]
    environments = [("ran with", environment) for environment in manifest["environments"]]
    return [(name, text(value)) for name, value in (*settings.items(), *attacks, *environments)]
