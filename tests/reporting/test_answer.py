"""What is said of one run."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from certgap.evaluation.gallery import most_fragile
from certgap.evaluation.records import AttackRecord, Record
from certgap.reporting import console_summary, formats, load_run, sections, sentences, tables, uncertainty
from certgap.reporting.fragile import fragile_images
from certgap.reporting.study import Study
from tests.reporting import synthetic
from tests.reporting.synthetic import write


def attacked(index, radius, **distances):
    found = {
        name: AttackRecord("confirmed", d, 1, example=f"examples/{name}/{index}.npy") if d else AttackRecord("failed")
        for name, d in distances.items()
    }
    return Record(index, 0, 0, radius, attacks=found)


def test_each_image_is_safe_broken_or_unknown():
    wrong, abstained, alarm = Record(3, 0, 1, 0.9), Record(4, 0, None, 0.0), attacked(5, 1.0, a=0.4)
    records = [attacked(0, 0.5, a=0.75), attacked(1, 0.2, a=0.5), attacked(2, 0.3, a=None), wrong, abstained, alarm]
    run = load_run(write("run", records, attacks="a"))
    assert [run.outcomes(at) for at in (0, 0.25, 0.5, 0.75)] == [(4, 1, 1), (3, 1, 2), (1, 3, 2), (0, 4, 2)]
    row = next(row for row in tables.answer_table(run).rows if row[0] == "0.5")
    low, high = binomtest(1, 6).proportion_ci()
    assert row[1] == f"16.7%\n[{100 * low:.1f}, {100 * high:.1f}]"
    assert console_summary(run).startswith("Of 6 images at L2 radius 0.5: 16.7% proved safe, 50.0% broken and 33.3%")


@pytest.mark.parametrize("counts", [(1, 1, 1), (1, 15, 0), (3, 1997, 0), (9999, 1, 0), (0, 0, 1), (49_998, 1, 1)])
def test_percentages_add_up_and_hide_no_image(counts):
    shown = [float(text[:-1]) for text in formats.percents_of_whole(counts)]
    assert sum(shown) == pytest.approx(100, abs=1e-9) and [value > 0 for value in shown] == [n > 0 for n in counts]
    assert shown == pytest.approx([100 * count / sum(counts) for count in counts], abs=0.1)


def test_bounds_are_rounded_so_that_they_stay_bounds():
    values = (0.0016999, 1.9999, 0.3, 0.0004, 4.5678e-7, 0.0)
    assert list(map(formats.lower_bound, values)) == ["0.00169", "1.999", "0.300", "0.000400", "0.000000456", "0.000"]
    assert list(map(formats.upper_bound, values)) == ["0.00170", "2.000", "0.300", "0.000400", "0.000000457", "0.000"]
    table = tables.certification_table([load_run(write("run", [Record(0, 0, 0, 0.0016999)], sigma=None))])
    assert [table.rows[0][table.header.index(name)] for name in ("ACR", "median radius")] == ["0.00169"] * 2


def test_radii_are_named_as_one_writes_them():
    names = [formats.radius_name(at) for at in (0.0, 2 / 255, 0.5 / 255, 0.2, 1.0, 0.00002, 1 / 3 + 0.01)]
    assert names == ["0", "2/255", "0.5/255", "0.2", "1", "0.00002", "0.3433"]


def test_misclassified_images_come_first_and_leave_room_for_examples():
    broken = [attacked(n, 0.1 * n, a=3 - 0.2 * n) for n in range(6)]  # the last has the closest example
    missed = [Record(6, 0, None, 0.0), *(Record(n, 0, 1, 0.5) for n in range(7, 13))]
    assert [record.index for record in most_fragile(broken + missed)] == [7, 8, 9, 10, 5, 4, 3, 2]
    assert [record.index for record in most_fragile(broken[:1] + missed)] == [7, 8, 9, 10, 11, 12, 6, 0]
    shown = fragile_images(load_run(synthetic.illustrate(write("run", broken + missed[:2], attacks="a"))))
    assert [(item.index, item.file, len(item.pictures)) for item in shown[:3]] == [
        (7, None, 1),
        (6, None, 1),
        (5, "examples/a/5.npy", 3),
    ]


def test_an_attack_that_breaks_few_images_is_not_the_best():
    records = [attacked(n, 0.1, lucky=0.2 if n < 9 else None, steady=1 + n / 100) for n in range(97)]
    run = load_run(write("run", records, attacks=["lucky", "steady"]))
    verdict, flattered, _ = sentences.attacks(run)
    assert re.match("The best attack is steady.* on 88 images and further on 9. .*more than noise", verdict)
    assert "lucky has a smaller r50 than steady, but over only the 9 images" in flattered
    assert tables.ratio_table(run).rows[0][2].endswith("n = 9")
    lucky, steady = (row[2] for row in tables.interval_table(run).rows)
    assert lucky == "∞\n[∞, ∞]" and re.fullmatch(r"1.480\n\[1.3\d0, 1.5\d0\]", steady)


def test_a_lead_is_tested_as_by_the_sign_test():
    records = [attacked(n, 0.1, a=1.0, b=1.1 if n < 7 else 0.9 if n < 10 else 1.0) for n in range(12)]
    verdict = sentences.attacks(load_run(write("run", records, attacks="ab")))[0]
    assert "a comes first, but its lead may be noise" in verdict and f"p = {binomtest(7, 10).pvalue:.3f}" in verdict


@pytest.mark.parametrize("attacks", [2, 5])
def test_equal_attacks_are_seldom_given_a_lead(attacks):
    draws = np.random.default_rng(0).random((600, attacks, 100))
    leads = [uncertainty.best_attack(dict(zip("abcde", distances, strict=False))) for distances in draws]
    assert np.mean([lead.p < uncertainty.LEVEL for lead in leads]) <= uncertainty.LEVEL


@pytest.mark.parametrize("count", [8, 15])
def test_the_direct_bootstrap_equals_resampling(count):
    values = np.random.default_rng(1).exponential(size=count)
    resampled = np.median(np.random.default_rng(2).choice(values, (400_000, count)), 1)
    direct = uncertainty.bootstrap_medians(values, 400_000)
    assert (direct.mean(), direct.std()) == pytest.approx((resampled.mean(), resampled.std()), rel=0.015)


def test_vote_shares_count_only_the_label_and_only_a_full_vote():
    votes = [(0, 10_000), (0, 9_000), (0, 6_500), (1, 9_999), (None, 5_050)]
    records = [Record(n, 0, found, 0.1, votes=[top, 10_000 - top], draws=top) for n, (found, top) in enumerate(votes)]
    run, asked = load_run(write("run", records)), load_run(write("asked", records, radii=[0.1]))
    assert [run.vote_share_at_least(at) for at in (0.5, 0.7, 0.9, 0.99)] == [0.6, 0.4, 0.4, 0.2]
    assert math.isnan(asked.vote_share_at_least(0.5)) and "votes" not in [s.key for s in sections.details(asked)]
    assert "at most 10,000 draws" in console_summary(asked) and " 8110 " in console_summary(asked)


def test_a_certifiers_own_examples_count_without_any_attack(cli):
    path = write("run", [attacked(0, 0.1, own=0.2), attacked(1, 0.1, own=None)], sigma=None, attacks=["own"])
    (run := load_run(path)).manifest["finder"] = "own"
    assert run.outcomes(0.2) == (0, 1, 1) and "own stands for the examples that the certifier" in console_summary(run)
    assert "seconds" not in tables.attack_table(run).header


def test_every_column_is_defined_on_the_page_and_in_the_manual():
    pages = synthetic.pages("runs")
    runs = [load_run(path) for paths in pages.values() for path in paths]
    study = Study.of(runs)
    found = [sections.overview(study), *(section for part in sections.comparison(study).values() for section in part)]
    found += [section for run in runs[:4] for section in (sections.answer(run), *sections.details(run))]
    shown = [table for section in found for table in section.tables if table.key != "ratios"]
    defined = {name for table in shown for name in table.definitions}
    assert {name for table in shown for name in table.header[1:] if not name[0].isdigit()} <= defined
    manual = "".join(
        (Path(__file__).parents[2] / "docs" / page).read_text("utf-8") for page in ("report.md", "study.md")
    )
    listed = {name for cell in re.findall(r"^\| (.*?) \|", manual, re.MULTILINE) for name in cell.split(", ")}
    assert defined - listed == set()
