"""The bar moves within a group, and tells the time left."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch import distributed

from certgap import progress
from certgap.attacks import CAA, DDN, PGD, Attack, AutoAttack, CarliniWagner, DeepFool
from certgap.certification import IntervalBounds, Job, Smoothing
from certgap.evaluation import bar
from certgap.evaluation.plan import CERTIFY
from certgap.evaluation.run import Settings, evaluate
from tests.evaluation.test_radii import Step
from tests.oracles import at_distances, dataset, linear
from tests.runs.test_ranks import start, succeed, until  # noqa: F401 (a fixture)

COSTS = {CERTIFY: 1, "caa": 3}


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(bar, "time", clock := SimpleNamespace(now=0.0, monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def shown(capsys):
    """Draws a bar of 16 images from some meters, and gives its count and its seconds left."""

    def shown(*meters):
        line = bar.Bar(16, 16, dict.fromkeys(COSTS, 16), COSTS)
        for rank, meter in enumerate(meters):
            line.note(rank, meter.read())
        line.draw()
        line.close(False)
        text = capsys.readouterr().err.split("\r")[-1]
        left = re.search(r"(\d+):(\d+) left", text)
        return float(re.search(r"([\d.]+)/16", text)[1]), left and 60 * int(left[1]) + int(left[2])

    return shown


def test_the_time_left_comes_from_the_first_report_and_then_from_what_each_step_took(clock, shown):
    (meter := bar.Meter(COSTS)).begin(CERTIFY, 8)
    assert shown(meter) == (0, None)
    clock.now = 2
    meter.report(0.25)  # so a certificate takes 1 s, and an attack 3 s by its cost
    assert shown(meter) == (0.5, 62)
    clock.now = 8
    meter.begin("caa", 8)
    clock.now = 36
    meter.report(0.5)  # it takes 7 s
    meter.report(0.1)
    assert shown(meter) == (5, 8 + 12 * 7)


def test_two_ranks_halve_the_time_left(clock, shown):
    for meter in (meters := [bar.Meter(COSTS), bar.Meter(COSTS)]):
        meter.begin(CERTIFY, 8)
    clock.now = 2
    for meter in meters:
        meter.report(0.25)
    assert shown(*meters) == (1, 30)


def test_a_step_that_never_reports_moves_the_bar_but_not_past_its_end(clock, shown):
    (meter := bar.Meter(COSTS)).begin(CERTIFY, 8)
    clock.now = 8
    meter.begin("caa", 8)
    counts = [shown(meter)[0] for clock.now in (8, 14, 20, 32, 50, 5000)]
    assert counts == sorted(set(counts)) and counts[0] == 2 and counts[-1] <= 8


@pytest.mark.parametrize("kind", [CAA, DDN, PGD, AutoAttack, CarliniWagner, DeepFool])
def test_each_attack_reports_its_steps(kind):
    images, labels = at_distances([0.3, -0.6])
    victim, shares = IntervalBounds().bind(linear(), Job(images, 2)).victim(2, 1, 0), []
    with progress.listening(shares.append):
        kind(steps=6).propose(victim, images, labels, images.new_full((2,), 0.1))
    assert shares[0] == 0 and 0 < max(shares) <= 1


@dataclass
class Silent(Attack):
    """Reports nothing. On rank 1 it waits until the bar has shown it at work for two seconds."""

    def propose(self, *arguments):
        Path(f"began-{distributed.get_rank()}").touch()
        until(lambda: len(list(Path().glob("began-*"))) == 2)
        if distributed.get_rank():
            until(lambda: len(set(re.findall(r"\[(\d\d:\d\d), \S+ left, silent \d+%", self._shown()))) > 2)
        return Step(0.9).propose(*arguments)

    def _shown(self):
        return Path("0.err").read_text()


def _silent(rank, store):
    settings = Settings(images=None, attacks={"silent": Silent()}, judge_samples=300, output_dir="run")
    evaluate(linear(), dataset(64), Smoothing(300, sigma=0.5), settings, distributed=True, progress_bar=not rank)


def test_the_bar_lives_while_rank_zero_is_idle_and_another_is_silent(start):  # noqa: F811
    succeed(start(2, _silent))
    counts = [float(count) for count in re.findall(r"([\d.]+)/64", Path("0.err").read_text())]
    assert counts == sorted(counts) and counts[-1] == 64 and "/64" not in Path("1.err").read_text()


def test_no_bar_is_shown_unless_it_is_asked_for(capsys):
    evaluate(linear(), dataset(2), IntervalBounds(), Settings(images=None, attacks={}), progress_bar=False)
    assert not capsys.readouterr().err
