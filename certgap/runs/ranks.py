"""The ranks of a run: sharing values, calling rank 0, and failing together.

Collectives time out, and NCCL's need the GPU. So after a first one, the ranks talk only through the process group's
store. A store does not tell who is still connected, so each rank also counts up a heartbeat there.
"""

import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import distributed

from certgap.errors import InputError, one_line
from certgap.runs.messages import POLL_SECONDS, Messages, RankError, reaching_the_store

P = ParamSpec("P")
T = TypeVar("T")
#: A rank whose heartbeat stands still for so long has died.
SILENT_SECONDS = 30.0
#: After a failure, how long rank 0, which may host the store, gives the others to read the cause.
GRACE_SECONDS = 2.0
#: How often rank 0 looks for calls, for which a rank waits once a group.
ANSWER_SECONDS = 0.01


class Ranks:
    """All ranks of torch.distributed's default group, or this process alone. Use it while `connected`."""

    def __init__(self, is_distributed: bool) -> None:
        self.rank = distributed.get_rank() if is_distributed else 0
        self.size = distributed.get_world_size() if is_distributed else 1
        #: Why this rank was interrupted, if the cause lies in another rank or in a background thread.
        self.failure: str | None = None
        self._aborted = threading.Event()
        self._interruptible = threading.current_thread() is threading.main_thread()
        self._exchanges, self._answered = count(), 0
        self._served: Any = None
        self._serving = threading.Lock()

    @contextmanager
    def connected(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all. That arrives as SIGTERM, so hold `sigterm_exits`."""
        if self.size == 1:
            yield
            return
        names = [""] * self.size
        distributed.all_gather_object(names, uuid.uuid4().hex)  # each evaluation has keys of its own
        store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
        self._store = distributed.PrefixStore(f"certgap/{names[0]}", store)
        self._messages = Messages(self._store, self._aborted)
        try:
            with self.in_background(self._heartbeat()):
                yield
        finally:
            with suppress(distributed.DistError):
                self._leave()

    def from_rank_zero(self, step: Callable[[], T]) -> T:
        """Run a step on rank 0, and return its result on every rank."""
        key = f"broadcast/{next(self._exchanges)}"
        if self.rank:
            return self._messages.receive(key, readers=self.size - 1)
        result = step()
        if self.size > 1:
            self._messages.send(key, result)
        return result

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. It waits for the slowest, however long."""
        key = f"gather/{next(self._exchanges)}"
        if self.rank:
            self._messages.send(f"{key}/{self.rank}", value)
        others = (self._messages.receive(f"{key}/{rank}") for rank in range(1, self.size))
        return self.from_rank_zero(lambda: [value, *others])

    @contextmanager
    def serving(self, served: object) -> Iterator[None]:
        """Let every rank `call` the methods of rank 0's object, even while rank 0 is busy. Ends when all are done."""
        self._served = served
        with self.in_background(self._answer, ANSWER_SECONDS if self.size > 1 else POLL_SECONDS):
            yield
            self.gather(None)

    def call(self, method: Callable[Concatenate[Any, P], T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Run a method of the served object on rank 0, one call at a time, and wait for its result."""
        if self.rank:
            with reaching_the_store():
                number = self._store.add("calls", 1)
            self._messages.send(f"call/{number}", (method, arguments, keywords))
            return self._messages.receive(f"answer/{number}")
        with self._serving:
            result = method(self._served, *arguments, **keywords)
        if self._aborted.is_set():
            raise RankError(self.failure)
        return result

    @contextmanager
    def in_background(self, step: Callable[[], None], pause: float = POLL_SECONDS) -> Iterator[None]:
        """Repeat a step in a thread, since a group can keep the main one busy for minutes. Its error ends the job."""
        done = threading.Event()

        def repeat() -> None:
            try:
                while not done.wait(pause):
                    step()
            except Exception as error:
                if not self._aborted.is_set():
                    self.failure = self._announce(error)
                    if self._interruptible and not self._aborted.is_set():
                        signal.raise_signal(signal.SIGTERM)
                    self._aborted.set()

        (thread := threading.Thread(target=repeat, daemon=True)).start()
        try:
            try:
                yield
            except BaseException as error:
                self._aborted.set()
                self._announce(error)
                raise
            finally:
                done.set()
                thread.join()
        except (SystemExit, RankError):
            if self.failure:
                raise RankError(self.failure) from None
            raise

    def _answer(self) -> None:
        while self.rank == 0 and self.size > 1 and self._messages.has(f"call/{self._answered + 1}"):
            self._answered += 1
            method, arguments, keywords = self._messages.receive(f"call/{self._answered}")
            self._messages.send(f"answer/{self._answered}", self.call(method, *arguments, **keywords))

    def _heartbeat(self) -> Callable[[], None]:
        """A step that beats, and raises if a rank has failed. Rank 0 listens to all the others, and they to it."""
        peers = [0] if self.rank else range(1, self.size)
        keys = [f"beat/{peer}" for peer in peers]
        for key in keys:
            self._store.add(key, 0)
        # Silence is counted in this rank's own beats, so that a job which is suspended as a whole survives.
        heard: dict[int, tuple[bytes, int]] = {}

        def beat() -> None:
            with reaching_the_store():
                now = self._store.add(f"beat/{self.rank}", 1)
                if self._store.check(["failure"]):
                    raise RankError(self._store.get("failure").decode())
                beats = self._store.multi_get(keys)
            for peer, beats_so_far in zip(peers, beats, strict=True):
                if peer not in heard or heard[peer][0] != beats_so_far:
                    heard[peer] = beats_so_far, now
                elif (now - heard[peer][1]) * POLL_SECONDS > SILENT_SECONDS:
                    raise RankError(f"rank {peer} died: it has been silent for {SILENT_SECONDS:g} seconds")

        return beat

    def _announce(self, error: BaseException) -> str:
        """Tell the other ranks of an error, unless an earlier one is known. Returns the job's first."""
        if isinstance(error, RankError):
            cause = str(error)
        elif isinstance(error, Exception):
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            cause = f"rank {self.rank} failed: {kind}{one_line(error)}"
        else:
            cause = f"rank {self.rank} was stopped"
        if self.size > 1:
            with suppress(distributed.DistError):
                return self._store.compare_set("failure", "", cause.encode(errors="replace").decode()).decode()
        return cause

    def _leave(self) -> None:
        """Rank 0 leaves last, since the store may end with it, and removes the keys."""
        self._store.add("left", 1)
        if self.rank:
            return
        deadline = time.monotonic() + (GRACE_SECONDS if self._aborted.is_set() else SILENT_SECONDS)
        while self._store.add("left", 0) < self.size:
            if time.monotonic() > deadline:
                return
            time.sleep(ANSWER_SECONDS)
        for key in ("left", "calls", "failure", *(f"beat/{rank}" for rank in range(self.size))):
            self._store.delete_key(key)
