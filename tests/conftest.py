import os

# Tests run two at a time. More threads than cores would spend their time spinning.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from certgap.cli import main
from tests import fake_data


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def mnist_root(tmp_path_factory):
    return fake_data.mnist(tmp_path_factory.mktemp("mnist"))


@pytest.fixture
def cli(capsys):
    """Runs the real entry point in this process, and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refused(capsys):
    """Runs a command that must end in one line and status 2, and returns that line."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        lines = capsys.readouterr().err.strip().splitlines()
        assert stop.value.code == 2
        assert len(lines) == 1, lines
        return lines[0]

    return run
