"""One step of IBP training beside auto_LiRPA's, on the same network, batch, loss and optimiser.

Both take batch norm's statistics from a clean pass. The steps alternate, and the losses must agree.
"""

import argparse
import copy
import math
import statistics
from collections.abc import Callable

import common
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.lightning_modules import IBPModule
from certgap.networks import Network

EPSILON = 0.1
#: A name, its settings, and the images in a batch.
CASES = [
    ("ibp_small", {}, 100),
    ("cnn4", {}, 128),
    ("cnn7", {"channels": 1, "width": 16}, 64),
    ("cnn7", {"channels": 1}, 32),
]


def peer_loss(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    import auto_LiRPA

    bounded, eye = auto_LiRPA.BoundedModule(network, images), torch.eye(10, device=images.device)

    def loss() -> Tensor:
        ends = {"x_L": (images - EPSILON).clamp(0, 1), "x_U": (images + EPSILON).clamp(0, 1)}
        bounded.train()(auto_LiRPA.BoundedTensor(images, auto_LiRPA.PerturbationLpNorm(**ends)))
        margins = bounded.compute_bounds(C=eye[labels, None] - eye, IBP=True, method=None, bound_upper=False)[0]
        return F.cross_entropy(-margins, labels)

    return bounded, loss


def stepper(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.item()

    return step


def race(name: str, settings: dict[str, int], count: int, steps: int) -> list[object]:
    network = Network(name, **settings).body.to(common.device())
    images, labels = torch.rand(count, 1, 28, 28).to(common.device()), torch.randint(10, (count,)).to(common.device())
    module = IBPModule(network, EPSILON, math.inf, kappa=0, shi_init=True)
    theirs = stepper(*peer_loss(copy.deepcopy(network), images, labels))
    ours = stepper(module, lambda: module.losses(images, labels)["loss"])
    assert math.isclose(first := ours(), other := theirs(), rel_tol=1e-3), (first, other)
    times = [[1e3 * common.seconds_of(step) for step in (ours, theirs)] for _ in range(steps)]
    own, peer = map(statistics.median, zip(*times, strict=True))
    return [name, settings.get("width"), count, own, peer, peer / own]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7)
    torch.manual_seed(0)
    rows = [race(*case, parser.parse_args().steps) for case in CASES]
    common.show(["network", "width", "batch", "ms", "auto_LiRPA's", "ratio"], rows)


if __name__ == "__main__":
    main()
