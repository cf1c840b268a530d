"""Libraries that only some networks need."""

from collections.abc import Iterator
from contextlib import contextmanager

from certgap.errors import InputError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"this network needs {error.name}: pip install 'certgap[{extra}]'") from error
