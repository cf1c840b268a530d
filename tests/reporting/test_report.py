import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from certgap.attacks import CAA, CAAPlus
from certgap.certification import IntervalBounds, Smoothing
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import AttackRecord, Record
from certgap.evaluation.run import Settings, evaluate
from certgap.reporting import load_run
from tests.oracles import dataset, linear

HOSTILE = "=1+1 <script>x</script> $\\input{a}_%"


def make(folder, attacks, count=12, certifier=None):
    data = dataset(count)
    data.classes = ["<img src=x>", "cat & dog"]
    settings = Settings(None, None, attacks, 500, folder)
    return evaluate(linear(), data, certifier or Smoothing(300, sigma=0.5), settings, progress_bar=False).path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    attacks = {"plus": CAAPlus(effort=0.2), HOSTILE: CAAPlus(effort=0.2, sigma=1.0)}
    return make(tmp_path_factory.mktemp("runs") / "@<b>run", attacks)


def test_the_page_keeps_names_as_text_and_shows_the_summary(run, cli, browser):
    cli("report", run, "--output", "page.html")
    page, problems, address = browser.new_page(), [], Path("page.html").resolve().as_uri()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url == address or problems.append(request.url))
    page.goto(address)
    assert problems == []
    assert page.locator("figure.misjudged-sigma-r50").count() == 1 and page.locator(".gallery figure").count() == 8
    assert page.locator("script, h1 b, img[src=x]").count() == 0
    assert page.locator("h1").inner_text() == "@<b>run" and "<img src=x>" in page.locator(".gallery").inner_text()
    metrics = json.loads((run / "summary.json").read_text())["metrics"]
    assert 0 <= metrics["acr"] - float(page.locator("td[data-column=ACR]").inner_text()) < 0.001
    assert page.locator("table.attacks tbody th").all_inner_texts()[:2] == list(metrics["attacks"])
    for column, key, form in [("success", "success", ".1%"), ("r50", "r50", ".3f"), ("%-C", "percent_c", ".1f")]:
        cells = page.locator(f"table.attacks td[data-column='{column}']").all_inner_texts()
        assert cells[:2] == [format(values[key], form) for values in metrics["attacks"].values()]


def test_exports_keep_names_as_text(run, cli):
    cli("report", run, "--export", "out")
    folder = Path("out", run.name)
    assert list(csv.reader((folder / "attacks.csv").read_text("utf-8-sig").splitlines()))[2][0] == "'" + HOSTILE
    assert '"\'@<b>run"' in Path("out/certification.csv").read_text("utf-8-sig")
    assert (
        r"\textless{}/script\textgreater{} \$\textbackslash{}input\{a\}\_\% &" in (folder / "attacks.tex").read_text()
    )
    assert f'"\'{HOSTILE}.distance"' in Path("out/records.csv").read_text("utf-8-sig")
    assert r"\<script\>" in (folder / "attacks.md").read_text()
    assert Path("out/gap.pdf").read_bytes().startswith(b"%PDF") and len(list(folder.glob("*.pdf"))) == 7
    assert load_run(folder / "certification.tsv").metrics["acr"] == load_run(run).metrics["acr"]


def test_runs_that_differ_get_notices(run, cli):
    cli("report", run, make("linf", {}, 5, IntervalBounds(float("inf"))))
    assert all(f"different {what}" in Path("report.html").read_text() for what in ("images", "norms", "bounds"))


@pytest.mark.parametrize(
    ("attacks", "count", "says"),
    [
        ({}, 12, "No attack was run"),
        ({"caa": CAA(steps=1)}, 12, "No example was confirmed"),
        ({"plus": CAAPlus()}, 1, "most fragile"),
    ],
)
def test_sparse_runs_give_a_sensible_page(attacks, count, says, cli):
    cli("report", make("sparse", attacks, count))
    page = Path("report.html").read_text()
    assert says in page and "nan<" not in page and ">None<" not in page


def test_alarms_and_an_incomplete_run_stand_at_the_top(run, cli, refused):
    folder = RecordFolder(shutil.copytree(run, Path("copy")))
    inside = AttackRecord("confirmed", 0.1, 1, 0.01)
    folder.write_records([Record(0, 0, 0, 0.5, attacks={"plus": inside, HOSTILE: inside})])
    cli("report", "copy")
    top = Path("report.html").read_text().partition("<figure")[0]
    assert "Incomplete run: 1 of 12" in top and "Alarm: 1 of 1" in top
    assert "incomplete" in refused("report", "copy", "--export", "out")


def test_a_large_run_gives_a_small_page(run, cli):
    folder, chance = RecordFolder(shutil.copytree(run, Path("large"))), np.random.default_rng(0)
    manifest = folder.read_json("run.json")
    manifest["settings"] |= {"images": 10_000, "attacks": {name: {"class": "CAA"} for name in "abcdef"}}
    folder.write_json("run.json", manifest)
    folder.write_records(
        Record(
            index, 0, 0, radius, attacks={n: AttackRecord("confirmed", radius + chance.random(), 1) for n in "abcdef"}
        )
        for index, radius in enumerate(chance.random(10_000).tolist())
    )
    cli("report", "large")
    assert "Of 10,000 images" in Path("report.html").read_text() and Path("report.html").stat().st_size < 5e6
