"""Adam for the few dozen steps that optimise a bound, with a rate of its own for each value."""

import torch
from torch import Tensor

#: Both memories are short, since a bound's gradient jumps whenever a coefficient changes sign.
MOMENTUM, SQUARES = 0.5, 0.95


class Ascent:
    """Changes `values` in place. The rates broadcast to them."""

    def __init__(self, values: Tensor, rates: Tensor) -> None:
        self.values, self._rates, self._steps = values, rates, 0
        self._mean, self._square = torch.zeros_like(values), torch.full_like(values, 1e-20)

    def step(self, gradient: Tensor, share: float) -> Tensor:
        """Climb at this share of the rates, and give the values."""
        self._steps += 1
        self._mean.lerp_(gradient, 1 - MOMENTUM)
        self._square.mul_(SQUARES).addcmul_(gradient, gradient)
        unbiased = ((1 - SQUARES**self._steps) / (1 - SQUARES)) ** 0.5 / (1 - MOMENTUM**self._steps)
        return self.values.addcmul_(self._square.rsqrt().mul_(self._mean), self._rates, value=share * unbiased)
