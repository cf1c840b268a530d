"""What the work on an image costs, by rule, and so how many images an attack takes at once."""

import math

import torch

from certgap.attacks import Attack

#: The multiply-adds of the forward passes of one piece of an attack, which is what a killed run loses. Chosen so that
#: the slowest default attack on LeNet-5 takes about a minute on one core.
PIECE_WORK = 2.5e11
#: The least multiply-adds of one step of a piece. A smaller step is mostly Python's time, which cutting would multiply.
STEP_WORK = 2e8
#: A CUDA device gets so many times as much of both.
GPU_FACTOR = 1000
#: The steps of an attack that does not tell them. It is about CAAPlus's number.
USUAL_STEPS = 200


def steps_of(attack: Attack) -> int:
    """About the most steps that an attack takes on an image, from its settings."""
    steps = getattr(attack, "steps", None) or getattr(attack, "queries", None)
    factors = (
        steps if isinstance(steps, int) else USUAL_STEPS,
        *(getattr(attack, k, 1) for k in ("searches", "effort")),
    )
    return math.ceil(
        math.prod(factor for factor in factors if isinstance(factor, int | float) and 0 < factor < math.inf)
    )


def piece_size(steps: int, step_work: int, judge_work: int, device: torch.device) -> int:
    """The images in a piece, from the multiply-adds of one image's step and verdict."""
    factor = GPU_FACTOR if device.type == "cuda" else 1
    return max(int(factor * max(PIECE_WORK / (steps * step_work + judge_work), STEP_WORK / step_work)), 1)
