"""Recording a failed screening audit, which discredits every record that the run has made with screening."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from certgap.errors import InputError
from certgap.runs.folder import DISCREDITED, RunFolder
from certgap.runs.ranks import POLL_SECONDS

#: The key that a certified model sets in its `execution`, and which so reaches the manifest's `environments`.
FAILED = "failed_audit"


@contextmanager
def watching(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` several times a second, and at the end: a group can take minutes, and be killed before its end."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(POLL_SECONDS):
            with suppress(InputError):  # a full disk, which the last call reports
                check()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        check()


def record_failure(folder: RunFolder, environment: Mapping[str, Any]) -> None:
    """Mark the folder's records as discredited. Any rank may call this."""
    with folder.editing_manifest() as manifest:
        manifest[DISCREDITED] = True
        if environment not in manifest["environments"]:
            manifest["environments"].append(environment)
    folder.mark_incomplete()


def failures(stored: Mapping[str, Any] | None, wanted: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The environments of a folder's manifest in which an audit failed for the wanted weights."""
    if not stored or stored["settings"]["weights_sha256"] != wanted["settings"]["weights_sha256"]:
        return []
    return [environment for environment in stored["environments"] if environment.get(FAILED)]
