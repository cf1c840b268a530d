"""Python objects from one rank to others, through a torch.distributed store."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch import distributed

from certgap.errors import InputError, one_line

POLL_SECONDS = 0.05
#: TCPStore drops the connection at a value of more than 8 MiB.
PART_BYTES = 1 << 22


class RankError(InputError):
    """The job has failed elsewhere. The message says where, and why."""


@contextmanager
def reaching_the_store() -> Iterator[None]:
    """Name the likely cause of a broken connection."""
    try:
        yield
    except distributed.DistError as error:
        raise RankError(f"rank 0 died, or its store cannot be reached: {one_line(error, 100)}") from error


@dataclass(frozen=True)
class Messages:
    """The store holds one part of a message at a time, and none once it is read. Use each key for one message.

    Waiting is by polling: the store's own `wait` times out, ignores signals, and locks out the other threads.
    """

    store: "distributed.Store"
    #: Ends all waiting.
    aborted: threading.Event

    def send(self, key: str, value: object) -> None:
        """Returns when all parts but the last have been read."""
        data = pickle.dumps(value)
        with reaching_the_store():
            for number, start in enumerate(range(0, len(data) + 1, PART_BYTES)):  # a short part marks the end
                if number:
                    self._wait(f"{key}/{number - 1}", present=False)
                self.store.set(f"{key}/{number}", data[start : start + PART_BYTES])  # type: ignore[arg-type]

    def has(self, key: str) -> bool:
        """Whether a message is waiting to be read."""
        with reaching_the_store():
            return self.store.check([f"{key}/0"])

    def receive(self, key: str, readers: int = 1) -> Any:
        """Wait for a message that `readers` ranks read, the last of which removes it."""
        parts = []
        with reaching_the_store():
            for number in count():
                self._wait(name := f"{key}/{number}", present=True)
                parts.append(self.store.get(name))
                if self.store.add(f"{name}/read", 1) == readers:
                    self.store.delete_key(f"{name}/read")
                    self.store.delete_key(name)
                if len(parts[-1]) < PART_BYTES:
                    break
        return pickle.loads(b"".join(parts))

    def _wait(self, key: str, present: bool) -> None:
        pause = 0.001
        while self.store.check([key]) != present:
            if self.aborted.wait(pause):
                raise RankError("the job was stopped")
            pause = min(1.5 * pause, POLL_SECONDS)
