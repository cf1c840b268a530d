import math
from collections import Counter

import pytest
import torch
from torch.utils.data import TensorDataset

from certgap.errors import InputError
from certgap.evaluation.selection import Selection
from certgap.reporting import load_run
from tests.evaluation.test_run import run
from tests.oracles import dataset


def chosen(labels, images=100):
    return Selection.of(TensorDataset(torch.zeros(len(labels), 1), labels), images, None).representative()


@pytest.mark.parametrize(("size", "classes"), [(1000, 10), (200, 2), (1000, 4), (2500, 10), (150, 3), (10_000, 1000)])
def test_labels_in_step_with_the_spacing_give_a_fair_sample(size, classes):
    selection = chosen(torch.arange(size) % classes)
    counts = Counter(index % classes for index in selection.indices)
    assert len(set(selection.indices)) == 100 and selection.notes
    assert len(counts) >= min(classes, 100) and max(counts.values()) <= math.ceil(100 / classes)


@pytest.mark.parametrize("images", [5, 20, 100, 500])
def test_ordinary_sets_keep_even_spacing(images):
    shuffled = [torch.randint(classes, (10_000,)) for classes in (10, 100, 1000) for _ in range(3)]
    for labels in (*shuffled, torch.arange(50_000) // 50, torch.arange(1000) // 100, torch.zeros(1000)):
        selection = chosen(labels, images)
        assert selection.indices == [i * len(labels) // images for i in range(images)] and not selection.notes


@pytest.mark.parametrize(("images", "says", "classes"), [(100, "in step", 2), (10, "of one class", 1)])
def test_the_run_and_its_report_say_so(images, says, classes, capsys):
    records = run("run", data=dataset(1000), images=images, attacks={}).records
    assert len({record.label for record in records}) == classes
    assert says in capsys.readouterr().err and says in load_run("run").alerts[0]
    assert not run("named", data=dataset(1000), indices=range(0, 1000, 10), attacks={}).summary["notes"]


@pytest.mark.parametrize(("size", "images"), [(1000, 8), (500, 20)])
def test_a_few_images_of_few_classes_are_remarked_on(size, images):
    assert "only 2 of the classes" in chosen(torch.arange(size) % 10, images).notes[0]


def test_one_hot_labels_are_read_and_soft_ones_refused():
    assert chosen(torch.eye(3).bool(), 3).read([2, 0])[1].tolist() == [2, 0]
    with pytest.raises(InputError, match="one whole number"):
        chosen(torch.full((3, 2), 0.5), 3).read([0])
