"""Stopping on SIGTERM as promptly as on Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

#: The status of a process that SIGTERM ended.
TERMINATED = 128 + signal.SIGTERM


@contextmanager
def sigterm_exits() -> Iterator[None]:
    """Raise SystemExit on SIGTERM. Lightning's own handler only sets a flag, which nothing reads inside a hook."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not cut the clean-up short
        raise SystemExit(TERMINATED)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
