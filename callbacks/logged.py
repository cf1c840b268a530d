"""A run's metrics as torchmetrics objects, logged through the module."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning import LightningModule

from certgap.evaluation.metrics import metric_of
from certgap.evaluation.radii import Scale
from certgap.evaluation.run import Result
from certgap.evaluation.summary import Term, terms


def log_metrics(module: LightningModule, result: Result) -> None:
    """Log each number of the summary under `test/`. Every rank has all records, and so logs the same."""
    tree = terms(result.records, list(result.summary["settings"]["attacks"]), Scale.of(result.summary))
    for key, term in _present(tree, "test"):
        # Naming an attribute spares the user's module a real one, which would change its identity and checkpoints.
        module.log(key, metric_of(term), metric_attribute=key)


def _present(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Term]]:
    for name, item in tree.items():
        if isinstance(item, Mapping):
            yield from _present(item, f"{prefix}/{name}")
        elif item and item.value() is not None:
            yield f"{prefix}/{name}", item
