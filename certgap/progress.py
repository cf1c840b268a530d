"""How far the current step of a run has come. Long loops report it, and whoever shows a bar listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[float], None]] = ContextVar("listener", default=lambda share: None)


def report(share: float) -> None:
    """Say that this share of the current step, from 0 to 1, is done. It is cheap enough to call at every pass."""
    _listener.get()(share)


def report_step(step: int, steps: int, going: float = 1.0) -> None:
    """Report the start of a step of a loop, which this share of its images has not left yet."""
    report(1 - going * (1 - step / steps))


@contextmanager
def listening(listener: Callable[[float], None]) -> Iterator[None]:
    """Send this thread's reports to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def part(start: float, end: float) -> Iterator[None]:
    """Count the reports of an inner step as this range of the current one."""
    outer = _listener.get()
    with listening(lambda share: outer(start + share * (end - start))):
        yield
