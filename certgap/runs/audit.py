"""Recording a failed screening audit, which discredits every record that the run has made with screening."""

from collections.abc import Mapping
from typing import Any

from certgap.execution.voting import FAILED_AUDIT
from certgap.runs.folder import DISCREDITED, RunFolder


def record_failure(folder: RunFolder, environment: Mapping[str, Any]) -> None:
    """Mark the folder's records as discredited."""
    with folder.editing_manifest() as manifest:
        manifest[DISCREDITED] = True
        if environment not in manifest["environments"]:
            manifest["environments"].append(environment)
    folder.mark_incomplete()


def failures(stored: Mapping[str, Any] | None, wanted: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The environments of a folder's manifest in which an audit failed for the wanted weights."""
    if not stored or stored["settings"]["weights_sha256"] != wanted["settings"]["weights_sha256"]:
        return []
    return [environment for environment in stored["environments"] if environment.get(FAILED_AUDIT)]
