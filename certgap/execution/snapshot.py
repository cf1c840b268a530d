"""Telling whether a network is still what it was when a copy of it was made."""

import io
import operator
import pickle
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import at_least_two


@dataclass(frozen=True)
class State:
    """All that a deep copy takes from an object: its tensors, its classes and functions, and the rest as a pickle."""

    tensors: list[Tensor]
    code: list[object]
    rest: bytes

    @classmethod
    def of(cls, value: object) -> "State":
        """The tensors are the object's own, not copies. The pickle is only compared, and never loaded."""
        tensors: list[Tensor] = []
        code: list[object] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
                if isinstance(part, Tensor):
                    tensors.append(part.detach())
                    return "tensor"
                if isinstance(part, type | FunctionType):
                    code.append(part)
                    return "code"
                return None

        Pickler(rest := io.BytesIO()).dump(value)
        return cls(tensors, code, rest.getvalue())

    def equals(self, other: "State") -> bool:
        """By value, since a write through `.data` or NumPy leaves no other trace."""
        same_code = self.rest == other.rest and all(map(operator.is_, self.code, other.code))
        return same_code and all(map(_equal, self.tensors, other.tensors))


class Snapshot:
    """A network's weights, layers, hooks and attributes, and its logits on two probes.

    The logits show a change outside the network, as in a global variable or a class, which a traced copy would miss.
    One probe leaves [0, 1], as noisy images do.
    """

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        state, self._copy = State.of(network), frozen_copy(network)
        # The copy's tensors serve where they can, which saves the memory of a further set.
        twins = iter(State.of(self._copy).tensors)
        kept = [twin if _equal(twin := next(twins, own.new_empty(0)), own) else own.clone() for own in state.tensors]
        self._state = replace(state, tensors=kept)
        self._probes = at_least_two(images[:1])
        self._probes[1] = torch.randn(images.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
        self._logits = self._probe()

    def matches(self, network: nn.Module) -> bool:
        return self._state.equals(State.of(network)) and torch.equal(self._probe(), self._logits)

    @torch.no_grad()
    def _probe(self) -> Tensor:
        with true_float32(self._probes.device):
            return self._copy(self._probes.clone())


def _equal(first: Tensor, second: Tensor) -> bool:
    return (first.device, first.dtype) == (second.device, second.dtype) and torch.equal(first, second)
