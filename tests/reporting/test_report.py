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
from certgap.reporting import Run, load_run, tables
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


def test_the_page_in_a_browser(run, cli):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    cli("report", run, "--output", "page.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 700})
        problems, address = [], Path("page.html").resolve().as_uri()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.goto(address)
        assert problems == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("figure").first.get_attribute("class") == "gap"
        assert page.locator("figure.misjudged-sigma-r50").count() == 1 and page.locator(".gallery figure").count() == 8
        assert page.locator("script, h2 b, img[src=x]").count() == 0
        assert page.locator("h2").inner_text() == "@<b>run" and "<img src=x>" in page.locator(".gallery").inner_text()
        rows = [row.locator("th, td").all_inner_texts() for row in page.locator("table.attacks tbody tr").all()]
        acr = page.locator("table.certification td").nth(3).inner_text()
    metrics = json.loads((run / "summary.json").read_text())["metrics"]
    assert acr == f"{metrics['acr']:.3f}"
    for row, (name, m) in zip(rows[:2], metrics["attacks"].items(), strict=True):
        expected = [f"{m[k]:.1%}" for k in ("success", "proposed", "best")] + [
            f"{m[k]:.3f}" for k in ("r50", "r50_of_all")
        ]
        assert row[:7] == [name, *expected, f"{m['percent_c']:.1f}"]


def test_exports_keep_names_as_text(run, cli):
    cli("report", run, "--export", "out")
    folder = Path("out", run.name)
    assert list(csv.reader((folder / "attacks.csv").read_text("utf-8-sig").splitlines()))[2][0] == "'" + HOSTILE
    assert '"\'@<b>run"' in Path("out/certification.csv").read_text("utf-8-sig")
    assert (
        r"\textless{}/script\textgreater{} \$\textbackslash{}input\{a\}\_\% &" in (folder / "attacks.tex").read_text()
    )
    assert r"\<script\>" in (folder / "attacks.md").read_text()
    assert Path("out/gap.pdf").read_bytes().startswith(b"%PDF") and len(list(folder.glob("*.pdf"))) == 5
    assert load_run(folder / "certification.tsv").metrics["acr"] == load_run(run).metrics["acr"]


def test_runs_that_differ_get_notices(run, cli):
    cli("report", run, make("linf", {}, 5, IntervalBounds(float("inf"))))
    assert all(f"different {what}" in Path("report.html").read_text() for what in ("images", "norms", "bounds"))


@pytest.mark.parametrize(
    ("attacks", "count", "says"),
    [
        ({}, 12, "No attack was run"),
        ({"caa": CAA(steps=1)}, 12, "No example was confirmed"),
        ({"plus": CAAPlus()}, 1, "smallest gaps"),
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
    assert "10,000 images" in Path("report.html").read_text() and Path("report.html").stat().st_size < 5e6


@pytest.mark.parametrize("count", [8, 15])
def test_the_direct_bootstrap_equals_resampling(count, monkeypatch):
    monkeypatch.setattr(tables, "RESAMPLES", 400_000)
    values = np.random.default_rng(1).exponential(size=count)
    resampled = np.median(np.random.default_rng(2).choice(values, (400_000, count)), 1)
    direct = tables._bootstrap_median(values)
    assert (direct.mean(), direct.std()) == pytest.approx((resampled.mean(), resampled.std()), rel=0.015)


def test_small_lengths_keep_three_digits():
    records = [Record(n, 0, 0, 0.0004, attacks={"a": AttackRecord("confirmed", 2 / 255)}) for n in range(3)]
    settings = {"radii": None, "attacks": {"a": {}}}
    manifest = {"settings": settings, "guarantee": {"norm": "L∞"}, "tested": {"epsilon": None}}
    run = Run("run", Path(), records, manifest)
    assert tables.certification_table([run]).rows[0][4:6] == ["0.000400"] * 2
    assert tables.attack_table(run).rows[0][4:6] == ["0.00784"] * 2
    assert tables.interval_table(run).rows[0][2] == "0.00784 [0.00784, 0.00784]"
