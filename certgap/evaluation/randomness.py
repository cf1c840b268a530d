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
    gpus = [device] if device.type in ("cuda", "mps") else []
    try:
        with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % (1 << 32))
                torch.default_generator.manual_seed(seed)
                for gpu in gpus:  # `torch.manual_seed` would also seed the other GPUs, which are not restored
                    torch.get_device_module(gpu).set_rng_state(torch.Generator(gpu).manual_seed(seed).get_state(), gpu)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
