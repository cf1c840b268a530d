"""Ranks in a bare process group, with no launcher to end the others when one fails."""

import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
from torch import distributed

from certgap.attacks import CAA
from certgap.certification import Smoothing
from certgap.errors import InputError
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.run import Settings, evaluate
from certgap.runs import ranks as ranks_module
from certgap.runs.messages import PART_BYTES
from certgap.runs.ranks import Ranks
from certgap.runs.signals import sigterm_exits
from tests import killing
from tests.oracles import dataset, linear, outcome
from tests.torchrun import LOOPBACK

TIMEOUT = 3


def _main(listener, rank, size, program, arguments):
    sys.stderr = Path(f"{rank}.err").open("w", buffering=1)  # noqa: SIM115 (open until the process ends)
    os.environ.update(LOOPBACK)
    ranks_module.SILENT_SECONDS = TIMEOUT
    address, descriptor = listener.getsockname(), None if rank else listener.detach()
    listener.close()
    store = distributed.TCPStore(*address, size, rank == 0, master_listen_fd=descriptor)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    distributed.barrier()
    store.set_timeout(timedelta(seconds=TIMEOUT))
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))
    program(rank, store, *arguments)


@pytest.fixture
def start():
    processes = []

    def start(size, program, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(size):
                processes.append(killing.forked(_main, listener, rank, size, program, arguments))
        return processes

    yield start
    for process in processes:
        process.kill()


def succeed(processes):
    for rank, process in enumerate(processes):
        process.join(60)
        assert process.exitcode == 0, Path(f"{rank}.err").read_text()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:  # pytest would rewrite an assert, and so change the hash of `Held`
            raise TimeoutError
        time.sleep(0.01)


@dataclass
class Held(CAA):
    """Rank r does `_free[r]` groups, and then waits for the file `go`, or fails on the file `raise-r`."""

    def propose(self, *arguments):
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        self._free[rank] -= 1
        Path(f"began-{rank}").touch()
        until(lambda: len(list(Path().glob("began-*"))) >= len(self._free))  # so that every rank gets a group
        if self._free[rank] < 0:
            Path(f"held-{rank}").touch()
            until(lambda: Path("go").exists() or Path(f"raise-{rank}").exists())
            if not Path("go").exists():
                raise RuntimeError("the attack has a bug")
        return super().propose(*arguments)


def run(folder, free=(9,), seed=0):
    (attack := Held(draws=50, steps=10))._free = list(free)
    settings = Settings(images=None, attacks={"caa": attack}, judge_samples=300, output_dir=folder, seed=seed)
    certifier, is_distributed = Smoothing(300, sigma=0.5), distributed.is_initialized()
    return evaluate(linear(), dataset(killing.IMAGES), certifier, settings, distributed=is_distributed)


def stored(folder="run-0"):
    return RecordFolder(Path(folder)).read_records()


def _held(rank, store, free):
    result = run(f"run-{rank}", free)
    assert result.path == Path("run-0") and result.records == list(stored().values()) and result.summary["metrics"]


def test_a_fast_rank_takes_the_other_groups_stores_them_at_once_and_outlasts_every_timeout(start):
    processes = start(2, _held, (0, 9))
    until(lambda: len(stored()) == killing.IMAGES - 32)
    with pytest.raises(InputError, match="another live run"):
        run("run-0")
    time.sleep(1.5 * TIMEOUT)
    Path("go").touch()
    succeed(processes)
    run("alone")
    assert outcome("run-0") == outcome("alone") and not Path("run-1").exists()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("number", "cause"),
    [(None, "failed: RuntimeError: the attack has a bug"), (signal.SIGTERM, "was stopped"), (signal.SIGKILL, "died")],
)
def test_a_rank_that_ends_stops_the_busy_others_with_the_cause_and_the_run_resumes(start, rank, number, cause):
    processes = start(3, _held, (0, 1, 1))
    until(lambda: len(list(Path().glob("held-*"))) == 3)
    if number:
        os.kill(processes[rank].pid, number)
    else:
        Path(f"raise-{rank}").touch()
    for other, process in enumerate(processes):
        process.join(15)
        assert process.exitcode not in (0, None)
        assert other == rank or f"InputError: rank {rank} {cause}" in Path(f"{other}.err").read_text()
    assert len(kept := stored()) > 32
    resumed = run("run-0").records
    assert all(record in resumed for record in kept.values())
    run("alone")
    assert outcome("run-0") == outcome("alone")


def _several(rank, store):
    ranks_module.GRACE_SECONDS = 0  # so that a failure leaves its keys behind
    with pytest.raises(InputError, match="the test set is empty"):
        evaluate(linear(), dataset(100) if rank else [], Smoothing(300, sigma=0.5), distributed=True)
    with pytest.raises(InputError, match="disagree on seed"):
        run("unequal", (9, 9), seed=rank)
    results = [run(f"seed-{seed}", (9, 9), seed) for seed in (0, 1)]
    assert [result.records for result in results] == [list(stored(f"seed-{seed}").values()) for seed in (0, 1)]


def test_evaluations_in_one_process_group_are_apart_even_after_a_failure(start):
    succeed(start(2, _several))
    run("alone", seed=1)
    assert outcome("seed-1") == outcome("alone") != outcome("seed-0")


def _full_disk(rank, store):
    def add(folder, *results):
        with folder.writing():
            raise OSError("no space left")

    RecordFolder.add = add
    with pytest.raises(InputError, match="rank 0 failed: cannot write to run-0: no space left"):
        run(f"run-{rank}", (0, 9))


def test_a_failure_to_store_the_group_of_another_rank_ends_the_job(start):
    succeed(start(2, _full_disk))


def _large(rank, store):
    before, ranks = store.num_keys(), Ranks(True)
    value = bytes(range(256)) * (30_000_000 // 256)
    with sigterm_exits(), ranks.connected():
        with ranks.serving(b"from 0"):
            assert ranks.call(bytes.__add__, value) == b"from 0" + value
        for size in range(PART_BYTES - 24, PART_BYTES - 4):  # one of which fills a part exactly
            assert ranks.from_rank_zero(lambda size=size: value[:size]) == value[:size]
        assert ranks.gather(rank) == [0, 1, 2]
    assert rank or store.num_keys() == before


def test_values_past_the_limit_of_the_store_arrive_whole_and_leave_no_key(start):
    succeed(start(3, _large))


def _in_a_thread(rank, store):
    with ThreadPoolExecutor(1) as pool, pytest.raises((InputError, RuntimeError), match="has a bug"):
        pool.submit(run, "run-0", (9, 0)).result()


def test_a_failure_reaches_a_rank_that_works_outside_the_main_thread(start):
    Path("raise-1").touch()
    succeed(start(2, _in_a_thread))
