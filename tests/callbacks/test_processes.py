"""Several processes, signals and kills."""

import copy
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import distributed

from certgap.callbacks.mailbox import Mailbox
from certgap.evaluation.metrics import R50
from certgap.evaluation.run import Result
from tests import killing
from tests.oracles import outcome
from tests.torchrun import torchrun_nodes


def scripted(*script):
    return {"caa": killing.Scripted(script, draws=50, steps=10)}


@pytest.mark.parametrize("images", [70, 1])
def test_two_processes_give_the_records_and_metrics_of_one(images):
    killing.finish(Path("one"), 1, images=images)
    killing.finish(Path("two"), 2, images=images)
    assert outcome("two") == outcome("one") and len(outcome("one")[0]) == images


@pytest.mark.parametrize("strategy", ["ddp_notebook", "ddp_spawn"])
def test_the_result_reaches_the_calling_process_and_the_folder_is_that_of_one_process(strategy):
    killing.finish(Path("run"), 1, images=3)
    before = outcome("run")
    killing.finish(Path("run"), 2, images=3, strategy=strategy)  # which checks `callback.result`
    assert outcome("run") == before


def test_a_copied_mailbox_is_its_own_and_a_failed_test_leaves_no_result():
    def send(mailbox, result):
        worker = multiprocessing.get_context("fork").Process(target=mailbox.put, args=(result, True, True))
        worker.start(), worker.join()

    first, result = Mailbox(), Result(Path("run"), {}, [])
    send(second := copy.deepcopy(first), result)
    assert first.get() is None and second.get() == second.get() == result
    send(second, None)
    assert second.get() is None


def test_two_nodes_with_no_folder_in_common_and_a_rank_that_outlasts_the_collective_timeout():
    for folder in (nodes := [Path("first"), Path("second")]):
        folder.mkdir()
    torchrun_nodes(__file__, nodes)
    killing.finish(Path("one"), 1, images=64, attacks=scripted("attack"))
    assert outcome("first/run-0") == outcome("one")
    assert list(Path("second").iterdir()) == [Path("second/pid-1")]  # which its attack wrote


def test_killed_runs_resume_to_the_same_outcome():
    expected, seconds = killing.unbroken(Path("unbroken"))
    for seed in range(4):
        assert killing.kill_and_resume(Path(str(seed)), seed, seconds)[0] == expected


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_within_seconds(number, processes):
    process = killing.start(Path("run"), processes, attacks=scripted("hang", "hang"))
    for rank in range(processes):
        killing.wait_for(Path(f"pid-{rank}"), process)
    time.sleep(0.1)
    os.kill(int(Path("pid-0").read_text()), number)
    process.join(20)
    assert process.exitcode not in (0, None)
    assert "run the same command again to resume" in Path("run.err").read_text()
    assert not Path("run/summary.json").exists()


@pytest.mark.parametrize(("failure", "message"), [("raise", "the attack has a bug"), ("die", "SIGKILL")])
def test_a_failing_rank_ends_the_job_with_its_error(failure, message):
    (process := killing.start(Path("run"), 2, attacks=scripted("hang", failure))).join(60)
    assert process.exitcode not in (0, None) and message in Path("run.err").read_text()


if __name__ == "__main__":
    from datetime import timedelta

    distributed.init_process_group("gloo")
    metric = R50()
    if distributed.get_rank() == 0:  # the other rank stays empty
        metric.update(torch.tensor([1.0, 2.0]))
    assert metric.compute() == 1.5

    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=10))
    folder, attacks = Path(f"run-{distributed.get_rank()}"), scripted("pause", "dawdle")
    result = killing.evaluate(folder, images=64, attacks=attacks, strategy="ddp", nodes=2)
    distributed.all_gather_object(results := [None, None], result)
    assert results[0] == results[1]
