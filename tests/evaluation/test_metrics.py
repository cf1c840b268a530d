import math

import pytest
import torch

from certgap.certification import IntervalBounds, Job
from certgap.evaluation import metrics
from certgap.evaluation.judge import judge
from certgap.evaluation.records import AttackRecord, Record
from certgap.evaluation.summary import alerts, summarise
from tests.oracles import at_distances, linear

INF, T = math.inf, torch.tensor
DISTANCE, RADIUS = T([1.0, 2.0, INF, 4.0, 3.0]), T([0.5, 1.0, 1.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("metric", "columns", "expected"),
    [
        (metrics.SuccessRate(), [DISTANCE], 0.8),
        (metrics.R50(), [DISTANCE], 2.5),
        (metrics.R50(of_all=True), [DISTANCE], 3.0),
        (metrics.R50(of_all=True), [T([1.0, math.nan])], INF),
        (metrics.R50(), [T([INF, INF])], math.nan),
        (metrics.PercentC(), [DISTANCE, RADIUS], 100.0),
        (metrics.PercentC(), [T([1.5, 2.0]), T([1.0, 1.0])], 75.0),
        (metrics.PercentC(), [T([INF, INF]), T([1.0, 1.0])], math.nan),
        (metrics.BestShare(2), [T([[1.0, 1.0], [1.0, 2.0], [INF, INF], [INF, 3.0], [1.0, INF]])], [0.5, 0.3]),
        (metrics.PairedRatio(), [DISTANCE, T([2.0, 2.0, 1.0, INF, INF])], 0.75),
        (metrics.BestShare(2, of=1), [T([[1.0, 1.0], [1.0, 2.0]])], 0.25),
        (metrics.Mean(), [T([1.0, 2.0, 6.0])], 3.0),
        (metrics.Count(), [T([True, False, True])], 2),
        (metrics.Median(), [T([1.0, 2.0])], 1.5),
        (metrics.Share(), [T([True, False, False, False])], 0.25),
        (metrics.AverageCertifiedRadius(), [RADIUS, T([1, 1, 0, 0, 1])], 0.7),
        (metrics.CertifiedAccuracy(1.0), [RADIUS, T([1, 1, 0, 0, 1])], 0.4),
        (metrics.AccuracyUnderAttack(2.0), [DISTANCE, T([0, 0, 0, 1, 0])], 0.4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_metrics_equal_hand_computed_values_over_several_batches(metric, columns, expected):
    metric.update(*(column[:1] for column in columns))
    metric.update(*(column[1:] for column in columns))
    assert metric.compute().tolist() == pytest.approx(expected, nan_ok=True)


def test_summary_by_hand():
    def confirmed(distance):
        return AttackRecord("confirmed", distance, 1, 0.1, seconds=distance, draws=10)

    records = [
        Record(0, 0, 0, 1.0, True, attacks={"a": confirmed(2.0), "b": confirmed(2.0), "c": AttackRecord("failed")}),
        Record(
            1,
            0,
            0,
            0.5,
            attacks={"a": confirmed(0.4), "b": AttackRecord("unconfirmed", 0.1), "c": AttackRecord("failed")},
        ),
        Record(2, 0, 1, 0.9),
        Record(3, 0, None, 0.0),
    ]
    found = summarise(records, ["a", "b", "c"])
    a, b, c = found["attacks"].values()
    assert [found[key] for key in ("accuracy", "abstention", "at_ceiling", "acr")] == [0.5, 0.25, 0.25, 0.375]
    assert [found["certified_accuracy"][at] for at in ("0", "0.5", "0.75", "1.25")] == [0.5, 0.5, 0.25, 0]
    assert [found["accuracy_under_attack"][at] for at in ("0.25", "0.5", "2")] == [0.75, 0.5, 0.25]
    assert [a[key] for key in ("r50", "percent_c", "percent_c_below_ceiling", "best", "alarms")] == pytest.approx(
        [1.2, 40, -20, 0.75, 1]
    )
    assert [b[key] for key in ("success", "proposed", "r50", "r50_of_all", "best")] == [0.5, 1, 2, None, 0.25]
    assert [c[key] for key in ("success", "r50", "percent_c", "best")] == [0, None, None, 0]
    assert a["ratio_to"] == {"b": 1, "c": None} and found["all_attacks"]["r50"] == 1.2
    assert "proves a bug" in alerts(found, 2, 0.0)[0] and "proves" not in alerts(found, 2, None)[0]


def test_accuracy_near_chance_is_reported():
    records = [Record(index, index % 10, 0, 1.0) for index in range(20)]
    assert "near chance" in alerts(summarise(records, []), 10, 0.005)[0]


@pytest.mark.parametrize(
    ("smoothed", "plain", "says"),
    [(2, 2, "preprocessing"), (2, 18, "Denoised"), (10, 18, "Denoised"), (16, 19, None), (18, 2, None)],
)
def test_plain_accuracy_tells_noise_from_preprocessing(smoothed, plain, says):
    records = [Record(n, 1, int(n < smoothed), 1.0, plain_prediction=int(n < plain)) for n in range(20)]
    found = summarise(records, [])
    assert found["plain_accuracy"] == plain / 20
    assert [says in alert for alert in alerts(found, 10, 0.005)] == [True] * bool(says)
    assert "plain_accuracy" not in summarise([*records, Record(20, 0, 0, 1.0)], [])


def test_the_judge_rejects_and_never_repairs():
    images, labels = at_distances([0.3] * 7)
    points, _ = at_distances([-0.1] * 6 + [0.1])
    points[1, 0, 0, 0], points[2, 0, 0, 0] = 1.001, math.nan
    model = IntervalBounds().bind(linear(), Job(images, 7))
    verdicts = judge(model, images, labels, points, T([0, 0, 0, 1, 5, -1, 0]), 1, 0)
    assert [verdict.status for verdict in verdicts] == ["confirmed", *["unconfirmed"] * 4, "failed", "unconfirmed"]
    assert (verdicts[0].distance, verdicts[0].radius) == pytest.approx((0.4, 0), rel=1e-3)
    assert verdicts[2].distance is None and verdicts[5].distance is None
