"""Several runs as one table, against computations by hand from their files."""

import csv
import json
import shutil
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch
from torch.utils.data import Subset

from certgap.certification import Smoothing
from certgap.evaluation.records import Record
from certgap.evaluation.run import Settings, evaluate
from certgap.evaluation.tested import Tested
from certgap.networks import Network
from certgap.reporting import formats, load_run, study_tables
from certgap.reporting.certification_log import format_log
from certgap.reporting.fragile import fragile_images
from certgap.reporting.study import Study
from tests.oracles import dataset
from tests.reporting import synthetic
from tests.reporting.synthetic import write


@pytest.fixture(autouse=True)
def _without_figures(monkeypatch):
    """Rendering is slow, and the other files test it."""
    monkeypatch.setattr("certgap.reporting.canvas.Figure.savefig", lambda *_, **__: None)


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def made(path, indices=range(20), draw=0, **settings):
    return write(path, synthetic.records(indices, seed=draw), **settings)


def rows(*runs):
    study = Study.of([run if hasattr(run, "records") else load_run(run) for run in runs])
    return {row.name: [len(run.records) for run in row.runs] for row in study.rows}


def test_a_study_of_twelve_runs_equals_a_computation_by_hand(cli):
    cli("report", *synthetic.twelve("runs"), "--export", "out")

    def by_hand(method, sigma, holds):
        files = sorted(Path("runs", f"{method}-{sigma}").glob("seed*/records.jsonl"))
        return [mean(map(holds, map(json.loads, file.read_text().splitlines()))) for file in files]

    table, upper = ({row["run"]: row for row in read_csv(f"out/{k}.csv")} for k in ("study", "study-under-attack"))
    exact = {(row["name"], float(row["radius"])): row for row in read_csv("out/study-values.csv")}
    assert len(table) == 9 and len(upper) == 6
    for method in synthetic.METHODS:
        for at in (0, 0.25, 0.5, 1, 1.5):

            def certified(r, at=at):
                return r["prediction"] == r["label"] and r["radius"] >= at

            def unbroken(r, at=at):
                return r["prediction"] is None or (bool(r["attacks"]) and r["attacks"]["a"]["distance"] > at)

            for sigma in (0.25, 0.5):
                name = f"{method}, σ = {sigma}"
                for cells, column, holds in ((table, "certified", certified), (upper, "under_attack", unbroken)):
                    shares = by_hand(method, sigma, holds)
                    assert cells[name][str(at)] == f"{mean(shares):.1%} ± {100 * stdev(shares):.1f}"
                    found = [float(exact[name, at][key]) for key in (column, f"{column}_std")]
                    assert found == pytest.approx([mean(shares), stdev(shares)])
                acr = mean(by_hand(method, sigma, lambda r: r["radius"] * (r["prediction"] == r["label"])))
                assert 0 <= acr - float(table[name]["ACR"].split()[0]) < 0.001
            best = max(mean(by_hand(method, sigma, certified)) for sigma in (0.25, 0.5))
            assert table[f"{method}: envelope over σ = 0.25, 0.5"][str(at)] == f"{best:.1%}"
    records = read_csv("out/records.csv")
    assert len(records) == len({(row["run"], row["index"]) for row in records}) == 12 * 60
    assert Path("out/study.tex").read_text().isascii() and Path("out/MACER-0.5-seed1/answer.md").exists()


def test_real_runs_merge_and_average():
    data = dataset(8, (1, 28, 28))

    def run(folder, seed, indices):
        torch.manual_seed(seed)
        settings = Settings(None, indices, {}, output_dir=folder, tested=Tested(training_seed=seed))
        return evaluate(Network("lenet5"), data, Smoothing(30, sigma=0.5), settings, progress_bar=False).path

    parts = run("first", 0, [0, 1, 2]), run("rest", 0, [3, 4]), run("other", 1, [0, 1, 2, 3, 4])
    assert list(rows(*parts).values()) == [[5, 5]]


def test_two_subsets_do_not_merge_and_two_recipes_are_not_averaged():
    data = dataset(8, (1, 28, 28))

    def run(folder, seed, part, indices, **settings):
        torch.manual_seed(seed)
        tested = Tested(training_seed=seed, hyperparameters=settings)
        chosen = Settings(None, indices, {}, output_dir=folder, tested=tested)
        return evaluate(
            Network("lenet5"), Subset(data, part), Smoothing(30, sigma=0.5), chosen, progress_bar=False
        ).path

    assert len(rows(run("a", 0, range(4), [0, 1]), run("b", 0, range(4, 8), [2, 3]))) == 2
    names = rows(*(run(f"seed{seed}", seed, range(4), [0], weight=weight) for seed, weight in enumerate((5, 10))))
    assert [name.split()[-1] for name in names] == ["5", "10"]


def test_disjoint_runs_merge_into_the_whole():
    records = synthetic.records(range(30), attacks={"a": (1, 0.3)})
    parts = [synthetic.illustrate(write(f"part{n}", records[n::2], attacks="a")) for n in (0, 1)]
    study, whole = Study.of(list(map(load_run, parts))), load_run(write("whole", records, attacks="a"))
    (run,) = study.runs
    assert run.records == whole.records and run.metrics == whole.metrics and "are merged" in study.notices[0]
    shown = fragile_images(run)
    assert all(item.pictures for item in shown) and Path(shown[-1].file).exists()


@pytest.mark.parametrize(
    "other",
    [
        {"weights": "other"},
        {"sigma": 0.25},
        {"certifier": {"samples": 1000}},
        {"certifier": {"precision": "bf16"}},
        {"seed": 1},
        {"radii": [0.5]},
        {"split": "val"},
        {"dataset": "Other"},
        {"split_sha256": "other"},
        {"indices": range(19, 39)},
    ],
    ids=str,
)
def test_nothing_else_is_merged(other):
    assert list(rows(made("a"), made("b", **{"indices": range(20, 40)} | other)).values()) == [[20], [20]]


@pytest.mark.parametrize("change", [{"code": {"network": "other"}}, {"class_names": ["x"] * 10}, None])
def test_other_code_or_classes_or_an_unfinished_run_is_not_merged(change):
    first, second = load_run(made("a")), load_run(made("b", range(20, 40)))
    if change:
        second.manifest.update(change)
    else:
        Path("b/summary.json").unlink()
    assert list(rows(first, second if change else "b").values()) == [[20], [20]]


def test_a_run_that_is_given_twice_is_not_counted_twice():
    run, rest = made("a", training_seed=0), made("b", range(20, 30), training_seed=0)
    assert list(rows(run, run, shutil.copytree(run, "copy"), rest).values()) == [[30], [20], [20]]
    assert "shares 20 images with a" in Study.of([load_run(run), load_run("copy")]).notices[0]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ({"a": ("1", 0, 0), "b": ("2", 1, 0)}, {"GaussianNoise": [20, 20]}),
        ({"a": ("1", 0, 0), "b": ("1", 0, 1)}, {"GaussianNoise": [20, 20]}),
        ({"seed0": ("1", None, 0), "seed1": ("2", None, 0)}, {"GaussianNoise": [20, 20]}),
        ({"a": ("1", None, 0), "b": ("2", None, 1)}, {"a": [20], "b": [20]}),
        ({"a": ("1", 0, 0), "b": ("2", 0, 0)}, {"a": [20], "b": [20]}),
        ({"a": ("1", 0, 0), "b": ("1", 0, 1), "c": ("2", 1, 0)}, {"a": [20], "b": [20], "c": [20]}),
        ({"x/seed0": ("1", 0, 0), "y/seed1": ("2", 1, 0)}, {"seed0": [20], "seed1": [20]}),
        (
            {"x/seed0": ("1", 0, 0), "x/seed1": ("2", 1, 0), "y/seed0": ("3", 0, 0), "y/seed1": ("4", 1, 0)},
            {"x/seed*": [20, 20], "y/seed*": [20, 20]},
        ),
    ],
)
def test_only_seeds_are_averaged(runs, expected):
    assert rows(*(made(path, weights=w, training_seed=t, seed=s) for path, (w, t, s) in runs.items())) == expected


def test_seeds_on_other_images_or_settings_keep_their_rows_and_are_named_by_what_differs():
    others = {"b": {"indices": range(30)}, "c": {"certifier": {"bound": "li"}}, "d": {"network": "lenet"}}
    runs = [made(name, weights=name, training_seed=ord(name), **more) for name, more in ({"a": {}} | others).items()]
    assert list(rows(*runs)) == [
        "lenet5, bound = cohen, images = 20",
        "lenet5, bound = cohen, images = 30",
        "lenet5, bound = li",
        "lenet",
    ]
    assert Study.of(list(map(load_run, runs))).envelopes == []


def test_logs_keep_their_names_and_give_an_envelope_only_by_their_paths():
    paths = ["resnet/sigma_0.25", "resnet/sigma_0.50", "resnet/other.tsv", "resnet/another.tsv"]
    Path("resnet").mkdir()
    for number, path in enumerate(paths):
        Path(path).write_text(format_log(synthetic.records(range(20), seed=number)))
    study = Study.of(list(map(load_run, paths)))
    assert [row.name for row in study.rows] == ["sigma_0.25", "sigma_0.50", "other", "another"]
    assert [[row.name for row in one.rows] for one in study.envelopes] == [["sigma_0.25", "sigma_0.50"]]
    assert len(rows(*(load_run(path, "one name") for path in paths))) == 4


def test_names_from_the_user(cli, refused):
    for number, name in enumerate("abc"):
        made(name, weights=name, draw=number)
    cli("report", "--name", "../=mine", "a", "b", "--name", "..", "c", "--export", "deep/out")
    assert [(row["run"], row["seeds"]) for row in read_csv("deep/out/study.csv")] == [("../=mine", "2"), ("..", "1")]
    assert [path.name for path in Path("deep").iterdir()] == ["out"]
    assert "followed by its runs" in refused("report", "a", "--name", "b") and "at least one" in refused("report")


def test_a_run_with_radii_has_cells_only_where_it_was_asked():
    study = Study.of(
        [
            load_run(write("a", synthetic.records(range(20), sigma=0.25), sigma=0.25, radii=[0.25])),
            load_run(made("b", weights="other")),
        ]
    )
    table = study_tables.certified_table(study)
    asked, searched, envelope = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert asked["ACR"] == asked["0.5"] == envelope["0.5"] == "–" != asked["0.25"]
    assert asked["1"] == "0.0%" and envelope["1"] == searched["1"] != "0.0%"  # past the first one's ceiling


def test_two_norms_share_no_table_and_an_exported_log_keeps_its_own(cli):
    cli("report", made("l2"), write("linf", [Record(0, 0, 0, 0.01)], sigma=None), "--export", "out")
    assert [len(read_csv(f"out/study-{norm}.csv")) for norm in ("L2", "Linf")] == [1, 1]
    assert "2/255" in read_csv("out/study-Linf.csv")[0] and load_run("out/linf/certification.tsv").norm == "L∞"


def test_the_flat_records_hold_only_confirmed_distances(cli):
    records = synthetic.records(range(20), attacks={"a": (0.5, 0.3)})
    lost = next(record for record in records if record.closest())
    object.__setattr__(lost.attacks["a"], "status", "unconfirmed")
    cli("report", write("run", records, attacks="a"), "--export", "out")
    for row, record in zip(read_csv("out/records.csv"), records, strict=True):
        distance = str(found[1].distance) if (found := record.closest()) else ""
        assert (float(row["radius"]), row["a.distance"], row["distance"]) == (record.radius, distance, distance)


def test_a_share_near_an_end_does_not_read_as_that_end():
    shares = (0, 0.00037, 0.5, 0.9996, 1)
    assert list(map(formats.percent, shares)) == ["0.0%", "0.04%", "50.0%", "99.96%", "100.0%"]


def test_an_export_carries_the_notices_of_its_page(cli):
    paths = [write(f"on{count}", synthetic.records(range(count), attacks={}), attacks="") for count in (5, 6)]
    cli("report", *paths, "--export", "out")
    assert "different images" in Path("out/warnings.txt").read_text()
