"""Keeping a certifier's set-up between calls on one network, for as long as that network lives and stays the same."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import RLock
from typing import Any, TypeVar

from torch import Tensor, nn

from certgap.execution.snapshot import Snapshot, State

Model = TypeVar("Model")
#: Each set-up holds copies of the weights, so few are kept. Two a network serve `certify` and `predict` in turns.
MOST_KEPT, MOST_KEPT_A_NETWORK = 16, 2
#: A batch that is more than so many times the one for which speed-ups were chosen may repay others.
MOST_GROWTH = 64


@dataclass(frozen=True, eq=False)
class _Kept:
    network: weakref.ref[nn.Module]
    snapshot: Snapshot
    settings: State
    images: int
    model: Any


_kept: deque[_Kept] = deque(maxlen=MOST_KEPT)
_lock = RLock()


@contextmanager
def reused(
    network: nn.Module, images: Tensor, settings: object, bind: Callable[[], Model], adapt: Callable[[Model], None]
) -> Iterator[Model]:
    """What `bind` gave for this network, these settings and such images, after `adapt`; or else what it gives now.

    A model is lent to one caller at a time, and is not kept after an error.
    """
    settings, kept = (settings, images.shape[1:], images.device), None
    # A network that cannot be compared, such as TorchScript, is set up anew. Pickling it may fail in any way.
    with suppress(Exception):
        kept = _take(network, State.of(settings), len(images))
    if kept:
        adapt(model := kept.model)
    else:
        before = None  # taken first, so that weights which another thread loads meanwhile fail the next comparison
        with suppress(Exception):
            before = Snapshot(network, images), State.of(settings)
        model = bind()
        kept = _Kept(weakref.ref(network, _forget), *before, len(images), model) if before else None
    yield model
    if kept:
        with _lock:
            _kept.append(kept)
            for old in _of(network)[:-MOST_KEPT_A_NETWORK]:
                _kept.remove(old)


def _take(network: nn.Module, settings: State, images: int) -> _Kept | None:
    with _lock:
        if kept := next((kept for kept in _of(network) if kept.settings.equals(settings)), None):
            _kept.remove(kept)
    return kept if kept and images <= MOST_GROWTH * kept.images and kept.snapshot.matches(network) else None


def _of(network: nn.Module | None) -> list[_Kept]:
    return [kept for kept in list(_kept) if kept.network() is network]


def _forget(_: object) -> None:
    """Free the copies of networks that are gone."""
    with _lock:
        for kept in _of(None):
            with suppress(ValueError):  # freeing one may free another network, and so come here again
                _kept.remove(kept)
