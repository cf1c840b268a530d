"""A run as one rank holds it: its checked parts, its manifest, and the summary."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certgap.certification import Certifier, Job, Smoothing
from certgap.errors import InputError
from certgap.evaluation.gallery import write_gallery
from certgap.evaluation.pipeline import Pipeline
from certgap.evaluation.plan import CERTIFY
from certgap.evaluation.radii import Scale
from certgap.evaluation.record_folder import RecordFolder
from certgap.evaluation.selection import Selection
from certgap.evaluation.settings import Settings
from certgap.evaluation.summary import summarise
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import at_least_two, logits_of, measured
from certgap.networks import Network
from certgap.runs import probes
from certgap.runs.folder import SUMMARY
from certgap.runs.identity import hash_code, hash_weights
from certgap.runs.libraries import versions
from certgap.runs.manifest import describe
from certgap.runs.migrations import FORMAT

#: The most values of the images in one pass without noise.
PLAIN_VALUES = 1 << 21


def network_name(network: nn.Module) -> str:
    """A `Network`'s architecture; or the class of any other, with the architectures of the `Network`s that it holds."""
    if isinstance(network, Network):
        return network.spec["name"]
    parts = ", ".join(part.spec["name"] for part in network.modules() if isinstance(part, Network))
    return type(network).__name__ + (f"({parts})" if parts else "")


class Setup:
    """Making one checks the network, the images and the attacks, and writes nothing."""

    def __init__(
        self, network: nn.Module, selection: Selection, certifier: Certifier, settings: Settings, device: torch.device
    ) -> None:
        self.selection, self.attacks = selection, settings.attacks_for(certifier)
        sample, guarantee, radii = selection.sample().to(device), certifier.guarantee, settings.asked
        model = certifier.bind(network, Job(sample, len(selection.indices), settings.seed, radii))
        certifier.check_radii(model, radii)
        self._network, finder = frozen_copy(network), certifier.finder
        with true_float32(device):
            logits = probes.logits(self._network, sample)
            no_gradient = probes.why_no_gradient(self._network, sample) if self.attacks else None
            work = measured(self._network, at_least_two(sample[:1]))[0].multiply_adds if self.attacks else 1
        judging = int(settings.judge_samples), int(settings.seed), no_gradient, guarantee.norm, radii
        self.pipeline = Pipeline(model, *judging, finder=finder, multiply_adds=work)
        #: The relative cost of each kind of step, from which the time left is told until that kind has been timed.
        self.costs = {name: self.pipeline.passes(attack) for name, attack in self.attacks.items()}
        # Without a number of draws, certifying is taken to be half of the work.
        samples = certifier.samples if isinstance(certifier, Smoothing) else None
        self.costs[CERTIFY] = samples or max(sum(self.costs.values()), 1)
        found = {finder: {"class": type(certifier).__name__}} if finder else {}
        evident = selection.origin() | {"network": network_name(network)}
        self._device, self._versions = device, versions()
        #: What this call asks for. The folder's manifest may hold more attacks.
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT,
            "settings": {
                "certifier": describe(certifier),
                "attacks": found | {name: describe(attack) for name, attack in self.attacks.items()},
                "judge_samples": self.pipeline.judge_samples,
                "seed": self.pipeline.seed,
                "images": len(selection.indices),
                "images_sha256": selection.fingerprint(model.classes, sample.shape[1:]),
                "weights_sha256": hash_weights(network),
                "radii": list(radii) or None,
            },
            "guarantee": vars(guarantee) | {"norm": guarantee.norm.name},
            "finder": finder,
            "tested": {
                key: evident.get(key) if told is None else told for key, told in asdict(settings.tested).items()
            },
            "code": {
                "network": hash_code(network),
                "certifier": hash_code(certifier, Pipeline),
                "attacks": {name: hash_code(attack) for name, attack in self.attacks.items()},
            },
            **logits,
            "classes": model.classes,
            "class_names": selection.class_names(),
            "ceiling": model.ceiling,
            "group_size": model.group_size,
            "environments": [self.environment()],
            "notes": list(selection.notes),
        }
        self.pipeline.check_attacks(self.attacks, sample[0])

    def environment(self) -> dict[str, Any]:
        return {"device": self._device.type, **self.pipeline.model.execution, "versions": self._versions}

    @torch.no_grad()
    def plain_predictions(self, images: Tensor) -> list[int | None]:
        """The network's own classes, without noise. None where its logits name no class, as with a NaN."""
        with true_float32(self._device):
            parts = images.split(max(PLAIN_VALUES // images[0].numel(), 1))
            top, classes = torch.cat([logits_of(self._network, part) for part in parts]).max(1)
        return [None if found < 0 else found for found in classes.where(top.isfinite(), -1).tolist()]

    def finish(self, folder: RecordFolder, on_complete: Callable[[Path], object] | None) -> dict[str, Any]:
        """Sort the records, and write the summary, which marks the run as complete."""
        manifest, records = folder.read_manifest() or self.manifest, list(folder.read_records().values())
        names = list(manifest["settings"]["attacks"])
        whole = not any(record.lacks(name, self.pipeline.radii) for record in records for name in names)
        if not whole or [record.index for record in records] != self.selection.indices:
            raise InputError(f"records went missing from {folder.path} during the run; run the same command again")
        folder.write_records(records)
        write_gallery(folder, records, lambda indices: self.selection.read(indices)[0].numpy())
        summary = manifest | {"metrics": summarise(records, names, Scale.of(manifest))}
        folder.write_json(SUMMARY, summary)
        if on_complete:
            with folder.writing():
                on_complete(folder.path)
        return summary
