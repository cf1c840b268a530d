"""A failed screening audit discredits the whole run."""

import json
import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from torch import distributed

from certgap.attacks import CAA
from certgap.certification import Smoothing
from certgap.certification.smoothing.certifier import SmoothedModel
from certgap.errors import InputError
from certgap.reporting import load_run
from tests import killing
from tests.evaluation.test_run import run
from tests.oracles import outcome


class WrongUntilDistrusted(SmoothedModel):
    """Its radii are too large while it screens. The file `script` names the rank and the group of its failure."""

    screening, groups = True, 0

    def distrust_screening(self):
        self.screening = False

    def certify(self, images, seed):
        found, self.groups = super().certify(images, seed), self.groups + 1
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        script = Path("script").read_text().split()
        while self.screening and script[0] == "1" and rank == 0 and not Path("failed").exists():
            time.sleep(0.01)  # so that rank 1 gets a group
        if self.screening and script[:2] == [str(rank), str(self.groups)]:
            self.execution["failed_audit"], self.screening = True, False
            Path("failed").touch()
            if "die" in script:
                while "discredited" not in Path("run/run.json").read_text():
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
        return replace(found, radius=found.radius + 0.01 * self.screening)


@dataclass(frozen=True)
class Stub(Smoothing):
    def bind(self, network, job):
        return WrongUntilDistrusted(self, self.sigma, network, job)


def failed_audits(folder):
    return [e.get("failed_audit") for e in json.loads(Path(folder, "summary.json").read_text())["environments"]]


@pytest.mark.parametrize(("processes", "script"), [(1, "0 5"), (2, "1 1")])
def test_every_record_is_done_again(processes, script):
    killing.finish(Path("float32"), 1)
    Path("script").write_text(script)
    killing.finish(Path("run"), processes, certifier=Stub(300))
    assert outcome("run") == outcome("float32") and True in failed_audits("run")


@pytest.mark.parametrize(("processes", "script"), [(1, "0 3 die"), (2, "1 1 die")])
def test_a_kill_in_the_group_that_failed_does_not_lose_the_failure(processes, script):
    killing.finish(Path("float32"), 1)
    Path("script").write_text(script)
    (process := killing.start(Path("run"), processes, certifier=Stub(300))).join(60)
    process.kill()
    with pytest.raises(InputError, match="audit failed"):
        load_run("run")
    Path("script").write_text("never")
    killing.finish(Path("run"), 2, certifier=Stub(300))
    assert outcome("run") == outcome("float32") and True in failed_audits("run")


def test_later_work_in_the_folder_is_unscreened_and_redoes_nothing():
    Path("script").write_text("0 2")
    before = run("run", certifier=Stub(300, sigma=0.5), attacks={}).records
    Path("run/records.jsonl").write_text("".join(f"{record.to_json()}\n" for record in before[:32]))
    Path("script").write_text("never")
    after = run("run", certifier=Stub(300, sigma=0.5), attacks={"caa": CAA(draws=20, steps=2)}).records
    assert [r.radius for r in after] == [r.radius for r in before] and after[0].seconds == before[0].seconds
