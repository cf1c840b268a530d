"""Running a test file as a script on two ranks."""

import os
import subprocess
import sys
from pathlib import Path


def torchrun(script):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, script], check=True, timeout=200, env=environment
    )
