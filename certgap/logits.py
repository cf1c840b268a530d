"""Margins and mean probabilities, from logits shaped (images, classes) unless a function says otherwise."""

import math

import torch
from torch import Tensor


def pick(values: Tensor, classes: Tensor) -> Tensor:
    """`values[i, classes[i]]`."""
    return values.gather(1, classes[:, None])[:, 0]


def best_other(values: Tensor, classes: Tensor) -> torch.return_types.max:
    """The largest value in each row, and its column, leaving out `classes`."""
    return values.scatter(1, classes[:, None], -math.inf).max(1)


def against_rival(values: Tensor, classes: Tensor) -> Tensor:
    """Each class's value less the largest other one."""
    return pick(values, classes) - best_other(values, classes).values


def log_mean_softmax(logits: Tensor, classes: int = 2, draws: int = 0) -> Tensor:
    """The logarithm of the mean softmax, without underflow. The two arguments name dimensions."""
    return logits.log_softmax(classes).logsumexp(draws) - math.log(logits.shape[draws])


def log_odds(scores: Tensor, classes: Tensor) -> Tensor:
    """The log odds of each class against all others. It falls as the cross-entropy rises, and never saturates."""
    return pick(scores, classes) - scores.scatter(1, classes[:, None], -math.inf).logsumexp(1)


def normal_quantile(shares: Tensor) -> Tensor:
    """Φ⁻¹, through erfinv, since MPS has no kernel for `ndtri`. In float32 it is within 0.01 down to 1e-6."""
    return math.sqrt(2) * torch.erfinv(2 * shares - 1)
