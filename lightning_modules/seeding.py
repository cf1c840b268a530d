"""Random numbers of their own for each rank, and for a resumed training."""

import random

import numpy as np
import torch

from certgap.execution.noise import derive_seed


def branch_generators(rank: int, step: int) -> None:
    """Seed the global generators of Python, NumPy and every device anew, from their state, the rank and the step.

    Lightning gives every rank the same seed, and a resumed training the seed that it began with. Noise, augmentation
    and shuffling would repeat. The first rank of a new training keeps its generators as they are.
    """
    if rank or step:
        seed = derive_seed(int(torch.randint(1 << 62, (), device="cpu")), rank, step)
        random.seed(seed)
        np.random.seed(seed % (1 << 32))
        torch.manual_seed(seed)
