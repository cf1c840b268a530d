"""The processes of a run: one run a folder, the sharing of groups, and ending together.

Collectives time out, so they serve only the short start and end. In between, the processes talk through files in
the run folder. Each holds a lock for as long as it lives, which is how the others notice that it was killed.
"""

import _thread
import shutil
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from torch import distributed

from certgap.errors import InputError, one_line
from certgap.runs.folder import WORK, RunFolder, write_whole

T = TypeVar("T")
POLL_SECONDS = 0.1


class Team:
    """All processes of torch.distributed's default group, or this one alone."""

    def __init__(self, is_distributed: bool) -> None:
        self.rank = distributed.get_rank() if is_distributed else 0
        self.size = distributed.get_world_size() if is_distributed else 1
        self._session = Path()
        self._failure: str | None = None
        #: Counts the calls of `working`, each of which has its own claims and reports.
        self._round = 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def together(self, step: Callable[[], T]) -> T:
        """Run a short step on every rank. If it fails on one, it fails on all."""
        try:
            result = step()
        except Exception as error:
            self.gather(self._message(error))
            raise
        if failure := next(filter(None, self.gather("")), None):
            raise InputError(failure)
        return result

    def by_leader(self, step: Callable[[], T]) -> T:
        """Run a short step on rank 0, and return its result on every rank."""
        return self.gather(self.together(lambda: step() if self.rank == 0 else None))[0]  # type: ignore[return-value]

    @contextmanager
    def occupying(self, folder: RunFolder) -> Iterator[None]:
        """Keep any other run out of the folder, and check that every rank sees it."""
        work = folder.path / WORK
        with ExitStack() as held:

            def enter() -> str:
                folder.check_ours()
                with folder.writing():
                    work.mkdir(parents=True, exist_ok=True)
                    try:
                        held.enter_context(FileLock(work / "run.lock", timeout=0))
                        for lock in work.glob("*/*.lock"):  # ranks whose leader was killed need a moment to notice
                            with FileLock(lock, timeout=20):
                                pass
                    except Timeout as error:
                        raise InputError(f"another live run holds the lock on {folder.path}") from error
                    for stale in filter(Path.is_dir, work.iterdir()):
                        shutil.rmtree(stale)
                    (work / (name := uuid.uuid4().hex)).mkdir()
                return name

            def join() -> None:
                if not self._session.is_dir():
                    raise InputError(f"rank {self.rank} cannot see {folder.path}: all machines need one shared folder")
                with folder.writing():
                    held.enter_context(FileLock(self._session / f"{self.rank}.lock"))

            self._session = work / self.by_leader(enter)
            self.together(join)
            yield
            if self.rank == 0:
                shutil.rmtree(self._session, ignore_errors=True)

    def claim(self, group: int) -> bool:
        """Whether this rank is the first to ask for a group. A faster rank so takes more of them."""
        try:
            if self.size > 1:
                self._note(f"group-{group}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def report(self, images: int) -> None:
        """Tell the others how many images this rank has finished."""
        if self.size > 1:
            write_whole(self._note(f"{self.rank}.progress"), str(images).encode())

    def finished_by_others(self) -> int:
        """The images that the other ranks have reported."""
        reports = (self._note(f"{rank}.progress") for rank in range(self.size) if rank != self.rank)
        return sum(int(path.read_bytes()) for path in reports if path.exists())

    @contextmanager
    def working(self, while_waiting: Callable[[], None]) -> Iterator[None]:
        """The long part of a run. It ends when every rank is done, or within moments when any one fails.

        A failure elsewhere arrives as SIGTERM, so hold `sigterm_exits` around this.
        """
        self._round += 1
        over = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(over,), daemon=True)
        try:
            try:
                watcher.start()
                yield
                if self.size > 1:
                    self._note(f"{self.rank}.done").touch()
                    while not all(self._note(f"{rank}.done").exists() for rank in range(self.size)):
                        if self._failure:
                            raise InputError(self._failure)
                        while_waiting()
                        time.sleep(POLL_SECONDS)
            finally:
                over.set()
                watcher.join()
        except BaseException as error:
            if self._failure:
                raise InputError(self._failure) from None
            with suppress(OSError):  # on a full disk, the others see this rank's lock come free instead
                write_whole(self._session / f"{self.rank}.failed", self._message(error).encode())
            raise

    def _note(self, name: str) -> Path:
        return self._session / f"{self._round}-{name}"

    def _watch(self, over: threading.Event) -> None:
        while self.size > 1 and not over.wait(POLL_SECONDS):
            for rank in set(range(self.size)) - {self.rank}:
                try:
                    with FileLock(self._session / f"{rank}.lock", timeout=0):
                        gone = True
                except Timeout:
                    gone = False
                if (note := self._session / f"{rank}.failed").exists() or gone:
                    self._failure = note.read_text("utf-8") if note.exists() else f"rank {rank} died"
                    _thread.interrupt_main(signal.SIGTERM)
                    return

    def _message(self, error: BaseException) -> str:
        if not isinstance(error, Exception):
            return f"rank {self.rank} was stopped"
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return f"rank {self.rank} failed: {kind}{one_line(error)}"
