"""Running a test file as a script on two ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def _start(script, options, folder=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options, script]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.Popen(command, env=environment, cwd=folder)


def _finish(*launchers):
    try:
        assert [launcher.wait(200) for launcher in launchers] == [0] * len(launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()


def torchrun(script):
    _finish(_start(script, ["--standalone", "--nproc-per-node=2"]))


def torchrun_nodes(script, folders):
    """One node of one rank in each working folder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = [f"--nnodes={len(folders)}", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    _finish(*(_start(script, [*options, f"--node-rank={node}"], folder) for node, folder in enumerate(folders)))
