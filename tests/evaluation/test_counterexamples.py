"""A certifier's own counterexamples are judged and recorded like those of an attack that ran first."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from certgap.certification import NOTHING, IntervalBounds
from certgap.errors import InputError
from certgap.evaluation.run import Settings, evaluate
from certgap.geometry import each
from certgap.reporting import console_summary, load_run
from tests.evaluation.test_radii import Step
from tests.oracles import dataset, linear, normal, outcome

NAME = "branch_and_bound"


@dataclass(frozen=True)
class Searching(IntervalBounds):
    """Claims the other class at an L∞ distance of 0.105, but nothing for an image of class 0."""

    norm: float = math.inf
    flat: bool = False
    finder = NAME

    def bind(self, network, job):
        model = super().bind(network, job)
        certify, model.group_size = model.certify, 5

        def searching(images, seed):
            found = certify(images, seed)
            points = images.double() - 0.105 * each(found.prediction, images) * normal().sign()
            classes = torch.where(found.prediction == 1, 0, NOTHING)
            return replace(found, counterexamples=(points.flatten(1) if self.flat else points, classes))

        model.certify = searching
        return model


def run(folder="run", certifier=None, **settings):
    """The true distances are 0.05, 0.0625, ... 0.1875. Even images are of class 1, and image 2 is mislabelled."""
    (data := dataset(12)).tensors[1][2] = 0
    settings = Settings(**{"images": None, "attacks": {}, "output_dir": folder} | settings)
    return evaluate(linear(), data, certifier or Searching(), settings, progress_bar=False)


def test_they_are_judged_and_reported_without_any_attack(cli):
    result = run()
    verdicts = [record.attacks[NAME].status[0] if record.attacks else "-" for record in result.records]
    assert "".join(verdicts) == "cf-fcfufufuf"
    found = result.records[4].attacks[NAME]
    example = np.load(result.path / found.example)
    assert example.dtype == np.float32 and found.prediction == 0 and found.distance == pytest.approx(0.105)
    assert np.abs(example.astype(float) - dataset(12)[4][0].double().numpy()).max() == found.distance
    assert result.summary["metrics"]["attacks"][NAME]["success"] == pytest.approx(2 / 11)
    opened = load_run("run")
    assert opened.complete and opened.attacks == [NAME] and NAME in console_summary(opened)
    broken = {record.index for record in result.records if record.closest()}
    assert len(broken) == 2 and broken <= {exhibit.index for exhibit in opened.gallery}
    cli("report", "run")
    assert NAME in Path("report.html").read_text()


def test_an_image_that_they_decide_is_not_attacked():
    records = run(attacks={"step": Step(0.2)}, radii=[0.105]).records
    assert [list(r.attacks) for r in records] == [[NAME], [NAME, "step"], [], [NAME, "step"], [NAME]] + [
        [NAME] * (index % 2 == 0) for index in range(5, 12)
    ]
    assert records[0].closest()[1].distance <= 0.105


@pytest.mark.parametrize("radii", [None, [0.11, 0.16]])
def test_adding_an_attack_and_losing_an_example_end_as_an_unbroken_run(radii, capsys):
    attacks = {"step": Step(0.15)}
    run("whole", attacks=attacks, radii=radii), run(radii=radii)
    before = run(attacks=attacks, radii=radii)
    assert outcome("run") == outcome("whole") and list(before.summary["settings"]["attacks"]) == [NAME, "step"]
    Path("run/examples", NAME, "4.npy").unlink()
    capsys.readouterr()
    after = run(radii=radii).records
    assert "5 of 12" in capsys.readouterr().err and outcome("run") == outcome("whole")
    assert after[:4] == before.records[:4] and list(after[4].attacks) == list(before.records[4].attacks)


@pytest.mark.parametrize("name", [NAME, NAME.upper()])
def test_an_attack_cannot_take_their_name(name):
    with pytest.raises(InputError, match="give the attack another name"):
        run(attacks={name: Step(0.1)})
    assert not Path("run").exists()


def test_points_of_another_shape_are_refused():
    with pytest.raises(InputError, match=f"{NAME} must give one point"):
        run(certifier=Searching(flat=True))
