"""One step of IBP training beside auto_LiRPA's, on the same network, batch, loss and optimiser.

Both take batch norm's statistics from a clean pass. Each has a process of its own, and their losses must agree.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from typing import Any

import common
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.lightning_modules import IBPModule
from certgap.lightning_modules.warm_up import initialise
from certgap.networks import Network

EPSILON = 0.1
#: A name, its settings, the images in a batch, and the steps to time.
CASES = [
    ("ibp_small", {}, 100, 50),
    ("cnn4", {}, 128, 20),
    ("cnn7", {"channels": 1, "width": 16}, 128, 7),
    ("cnn7", {"channels": 1}, 128, 3),
]


def peer_loss(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    import auto_LiRPA

    bounded, eye = auto_LiRPA.BoundedModule(network, images), torch.eye(10, device=images.device)

    bounded.train()

    def loss() -> Tensor:
        ends = {"x_L": (images - EPSILON).clamp(0, 1), "x_U": (images + EPSILON).clamp(0, 1)}
        bounded(auto_LiRPA.BoundedTensor(images, auto_LiRPA.PerturbationLpNorm(**ends)))
        margins = bounded.compute_bounds(C=eye[labels, None] - eye, IBP=True, method=None, bound_upper=False)[0]
        return F.cross_entropy(-margins, labels)

    return bounded, loss


def own_loss(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    module = IBPModule(network, EPSILON, math.inf, kappa=0)
    return module, lambda: module.losses(images, labels)["loss"]


def timed(side: Callable[..., Any], name: str, settings: dict[str, int], count: int, steps: int) -> tuple[float, float]:
    """The first loss, and the median milliseconds of the later steps."""
    torch.manual_seed(0)
    initialise(network := Network(name, **settings).body)
    parts = network, torch.rand(count, 1, 28, 28), torch.randint(10, (count,))
    model, loss = side(*(part.to(common.device()) for part in parts))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.item()

    return step(), 1e3 * statistics.median(common.seconds_of(step) for _ in range(steps))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for case in CASES:
        (first, own), (other, peer) = (common.alone(timed, side, *case) for side in (own_loss, peer_loss))
        assert math.isclose(first, other, rel_tol=1e-3), (first, other)
        rows.append([case[0], case[1].get("width"), case[2], own, peer, peer / own])
    common.show(["network", "width", "batch", "ms", "auto_LiRPA's", "ratio"], rows)


if __name__ == "__main__":
    main()
