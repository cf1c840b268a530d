"""Reading the manifest or summary of an earlier format as one of today's. No file is changed.

Records need no step: a field that their format lacked is None.
"""

from collections.abc import Callable, Mapping
from typing import Any

FORMAT = 2
Content = dict[str, Any]


def upgraded(content: Content, summary: Mapping[str, Any]) -> Content:
    """A manifest or summary in today's format. `summary` is the folder's own as it is stored, or empty."""
    for version in range(int(content["format_version"]), FORMAT):
        content = _STEPS[version](content, summary) | {"format_version": version + 1}
    return content


def _from_1(content: Content, summary: Mapping[str, Any]) -> Content:
    """Format 1 had no radii, and told neither the guarantee nor what was tested."""
    certifier = content["settings"]["certifier"]
    # A norm that was a class attribute shows only in the summary, whose radii in L∞ began at 1/255.
    linf = certifier.get("norm") == "inf" or "0.003922" in summary.get("metrics", {}).get("certified_accuracy", ())
    smoothed = certifier.keys() >= {"alpha", "sigma", "samples"}
    proved = certifier["class"] in ("IntervalBounds", "Crown")
    guarantee = {
        "norm": "L∞" if linf else "L2",
        "error": certifier["alpha"] if smoothed else 0.0 if proved else None,
        "subject": "the smoothed classifier" if smoothed else "the network",
        "noisy": smoothed,
    }
    tested = ["dataset", "split", "split_sha256", "network", "method", "hyperparameters", "epsilon"]
    tested += ["training_seed", "checkpoint", "command"]
    settings = content["settings"] | {"radii": None}
    return content | {"settings": settings, "guarantee": guarantee, "tested": dict.fromkeys(tested)}


#: From each format to the next.
_STEPS: dict[int, Callable[[Content, Mapping[str, Any]], Content]] = {1: _from_1}
