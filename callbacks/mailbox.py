"""Carrying a result to the process that called `Trainer.test`, in which ddp_spawn and ddp_notebook run no hook."""

import json
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from certgap.evaluation.records import Record
from certgap.evaluation.run import Result
from certgap.runs.folder import write_whole


class Mailbox:
    """The last result. It is made before the workers start, so they know the name of its temporary file."""

    def __init__(self) -> None:
        self._result: Result | None = None
        self._owner, self._in_worker = os.getpid(), False
        self._path = Path(tempfile.gettempdir(), f"certgap-{uuid.uuid4().hex}.json")
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker shares the file. A copy within one process gets its own."""
        if state["_owner"] == os.getpid():
            Mailbox.__init__(self)
            state = {"_result": state["_result"]}
        vars(self).update(state)

    def put(self, result: Result | None, in_worker: bool, sends: bool) -> None:
        """Keep a result. The one worker that `sends` also leaves it for its parent."""
        self._result, self._in_worker = result, in_worker
        if not in_worker:
            self._path.unlink(missing_ok=True)
        elif sends:
            letter = result and [str(result.path), result.summary, [record.to_json() for record in result.records]]
            write_whole(self._path, json.dumps(letter).encode())

    def get(self) -> Result | None:
        """The result that this process, or a worker of it, put last."""
        if not self._in_worker and self._path.exists():
            letter = json.loads(self._path.read_bytes())
            self._result = letter and Result(Path(letter[0]), letter[1], list(map(Record.from_json, letter[2])))
            self._path.unlink()
        return self._result
