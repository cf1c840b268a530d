"""Borrowing the global random generators of Python, NumPy and PyTorch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def borrowed_generators(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Seed the generators if a seed is given, and afterwards put them back as they were."""
    states = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % (1 << 32))
                for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)):
                    generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
