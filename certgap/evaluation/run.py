"""A whole evaluation, from a network and a data set to a complete run folder. It needs no Trainer."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from certgap.certification import Certifier
from certgap.errors import InputError
from certgap.evaluation.randomness import borrowed_generators
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.records import Record
from certgap.evaluation.selection import Selection
from certgap.evaluation.settings import Settings, with_norm
from certgap.evaluation.setup import Setup
from certgap.evaluation.worker import Worker
from certgap.runs.folder import local_path
from certgap.runs.lock import occupy
from certgap.runs.manifest import folder_name
from certgap.runs.ranks import Ranks
from certgap.runs.signals import sigterm_exits

__all__ = ["Result", "Settings", "evaluate"]


@dataclass(frozen=True)
class Result:
    """A complete run: its folder on rank 0, the content of `summary.json`, and the records by rising index."""

    path: Path
    summary: dict[str, Any]
    records: list[Record]


def evaluate(
    network: nn.Module,
    dataset: Dataset[Any],
    certifier: Certifier,
    settings: Settings | None = None,
    *,
    root: str | Path = "runs",
    collate: Callable[[Any], Any] | None = None,
    distributed: bool = False,
    progress_bar: bool = True,
    on_complete: Callable[[Path], object] | None = None,
) -> Result:
    """Certify, attack and judge, on the network's device. Only what the run folder lacks is done.

    The network and the global random state are left as they were.

    Args:
        network: Maps images in [0, 1] to logits.
        dataset: Items that start with an image and its label.
        certifier: For smoothing, with its `sigma` set.
        settings: The images, attacks and folder.
        root: Where the folder is made, if the settings name none.
        collate: Turns a list of items into a batch.
        distributed: Share the work among torch.distributed's ranks, which must all make this call. Only rank 0
            needs the folder.
        progress_bar: Show the progress and the time left.
        on_complete: Called with the folder on rank 0, while the run still holds it.
    """
    settings, ranks = settings or Settings(), Ranks(distributed)
    place = local_path("output_dir", settings.output_dir) if settings.output_dir else local_path("root", root)
    device = next(chain(network.parameters(), network.buffers()), torch.empty(0)).device
    # Lightning runs test hooks in inference mode, in which attacks would get no gradients.
    with (
        sigterm_exits(),
        torch.inference_mode(False),
        torch.enable_grad(),
        borrowed_generators(device, int(settings.seed)),
        ranks.connected(),
        ExitStack() as held,
    ):
        try:
            selection = Selection.of(dataset, settings.images, settings.indices, collate)
            selection = selection.representative() if settings.indices is None else selection
            setup = Setup(network, selection, with_norm(certifier), settings, device)
            described = ranks.gather(setup.manifest["settings"] | {"code": setup.manifest["code"]})
        except (KeyboardInterrupt, SystemExit):
            if not ranks.failure:
                print("Stopped before any work; run the same command again to resume.", file=sys.stderr)
            raise
        if unequal := [key for key, value in described[0].items() if any(other[key] != value for other in described)]:
            raise InputError(f"the processes disagree on {', '.join(unequal)}: all must load the same model and data")
        path = ranks.from_rank_zero(lambda: place if settings.output_dir else place / folder_name(described[0]))
        folder = RecordFolder(path)
        ranks.from_rank_zero(lambda: occupy(folder, held))
        Worker(setup, ranks).work(folder, progress_bar)
        summary = ranks.from_rank_zero(lambda: setup.finish(folder, on_complete))
        lines = ranks.from_rank_zero(lambda: [record.to_json() for record in folder.read_records().values()])
    return Result(path, summary, list(map(Record.from_json, lines)))
