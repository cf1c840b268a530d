"""`torch.compile`, for the networks and jobs on which it repays its time."""

from typing import Any

import torch
from torch import Tensor

from certgap.errors import one_line
from certgap.execution.layers import Forward
from certgap.execution.profiling import Profile

#: Draws × the largest activation's bytes. On an H100, compiling took 18 to 36 s, and then saved 15% of a ViT's time and
#: 48% of an EfficientNet's, which broke even at 4e12 and 7e12.
LEAST_TRAFFIC = 1e13


def worth_compiling(profile: Profile, draws: int) -> bool:
    """Only a light network has passes over memory that cuDNN's fused calls leave, and the compiler saves."""
    return profile.light and draws * profile.activation_bytes >= LEAST_TRAFFIC


@torch.no_grad()
def compiled(forward: Forward, chunk: Tensor, record: dict[str, Any]) -> Forward:
    """`forward`, compiled for inputs like `chunk` and as it was for any other. `record` is told whether that worked."""
    fast, count = torch.compile(forward, dynamic=False), len(chunk)
    try:
        fast(chunk)
    except Exception as error:  # as without Triton or a C compiler
        record["compiled"] = f"no: {one_line(error, 120)}"
        return forward
    record["compiled"] = "yes"
    return lambda images: (fast if len(images) == count and not torch.is_grad_enabled() else forward)(images)
