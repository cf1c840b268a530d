"""One live run a folder."""

from contextlib import ExitStack

from filelock import FileLock, Timeout

from certgap.errors import InputError
from certgap.runs.folder import WORK, RunFolder


def occupy(folder: RunFolder, held: ExitStack) -> None:
    """Make the folder, and keep any other run out of it until `held` is closed or this process dies."""
    folder.check_ours()
    with folder.writing():
        (folder.path / WORK).mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(folder.path / WORK / "run.lock", timeout=0))
        except Timeout as error:
            raise InputError(f"another live run holds the lock on {folder.path}") from error
