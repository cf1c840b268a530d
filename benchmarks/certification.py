"""Certification speed beside the field's plain loop and adversarial-robustness-toolbox, on the same work.

Each contender runs alone in a process of its own, so that its peak memory is its own. Imports are not timed.
certgap is timed through the callback, with all its set-up, files and report.
"""

import argparse
import resource
import time
from collections.abc import Callable

import common
import numpy as np
import torch
from common import alone, seconds_of
from torch import Tensor, nn

from certgap.certification import Smoothing
from certgap.evaluation.selection import Selection
from certgap.execution.hardware import keep_freed_memory
from certgap.execution.modes import frozen_copy
from certgap.execution.profiling import profile
from certgap.lightning_modules import GaussianNoiseModule

SELECTION = 100
#: Certifies one image with so many draws, at a batch size.
Peer = Callable[[Tensor, int, int], object]


def plain_loop(network: nn.Module, sigma: float, classes: int, shape: torch.Size) -> Peer:
    """Repeat the image, add noise, forward, count."""

    @torch.no_grad()
    def certify(image: Tensor, samples: int, batch_size: int) -> None:
        for draws in (SELECTION, samples):
            counts = np.zeros(classes, int)
            for start in range(0, draws, batch_size):
                batch = image.repeat(min(batch_size, draws - start), 1, 1, 1)
                votes = network(batch + sigma * torch.randn_like(batch)).argmax(1)
                counts += np.bincount(votes.cpu().numpy(), minlength=classes)

    return certify


def toolbox(network: nn.Module, sigma: float, classes: int, shape: torch.Size) -> Peer:
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    model = PyTorchRandomizedSmoothing(
        network, nn.CrossEntropyLoss(), shape, classes, sample_size=SELECTION, scale=sigma
    )
    return lambda image, samples, batch_size: model.certify(image[None].cpu().numpy(), samples, batch_size)


PEERS = {"plain loop": plain_loop, "toolbox": toolbox}


def ready_peer(options: argparse.Namespace, name: str) -> tuple[Peer, Tensor]:
    keep_freed_memory()  # as certgap does; else a peer's speed would depend on the batch sizes that it ran before
    network, data = common.load(options)
    selection = Selection.of(data.split("test"), options.images, None)
    images, network = selection.read(selection.indices)[0].to(common.device()), network.to(common.device())
    return PEERS[name](network, options.sigma, network.spec["classes"], images.shape[1:]), images


def best_batch_size(options: argparse.Namespace, name: str) -> int:
    certify, images = ready_peer(options, name)
    seconds = dict.fromkeys(options.batch_sizes, 0.0)
    for trial in range(1 + options.trials):  # the first warms up
        for size in seconds:
            draws = size * -(-options.trial_draws // size)
            seconds[size] += bool(trial) * seconds_of(certify, images[0], draws, size) / (draws + SELECTION)
    return min(seconds, key=seconds.__getitem__)


def peer_rate(options: argparse.Namespace, name: str, batch_size: int) -> tuple[str, float]:
    """Draws a second over the whole job. Images that are left out count as the ones after the first, and its set-up."""
    certify, images = ready_peer(options, name)
    times: list[float] = []
    while len(times) < len(images) and (len(times) < 2 or sum(times) < options.peer_seconds):
        times.append(seconds_of(certify, images[len(times)], options.samples, batch_size))
    seconds = sum(times) + (len(images) - len(times)) * np.mean(times[1:] or times)
    return f"batch {batch_size}, {len(times)} images", len(images) * (options.samples + SELECTION) / seconds


def our_rate(options: argparse.Namespace, precision: str) -> tuple[str, float]:
    network, data = common.load(options)
    module, certifier = GaussianNoiseModule(network, options.sigma), Smoothing(options.samples, precision=precision)
    data.split("test")  # the peers are handed their images too, and their network on the device
    network.to(common.device())
    started = time.perf_counter()
    result = common.through_callback(module, data, images=options.images, certifier=certifier, attacks={})
    rate = options.images * (options.samples + SELECTION) / (time.perf_counter() - started)
    last = result.summary["environments"][-1]
    return "{precision}, {rewrite}, chunk {chunk}".format(**last) + ", failed audit" * ("failed_audit" in last), rate


def with_peak_memory(measure: Callable[..., tuple[str, float]], *arguments: object) -> tuple[str, float, float]:
    return *measure(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def peak_share(options: argparse.Namespace) -> tuple[str, float]:
    """The share of the machine's best rate that one draw a second stands for."""
    network, data = common.load(options)
    work = profile(frozen_copy(network), data.split("test")[0][0].repeat(2, 1, 1, 1)).multiply_adds
    if common.device().type == "cuda":
        matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
        peak = len(matrix) ** 3 / min(seconds_of(torch.mm, matrix, matrix) for _ in range(30))
        return f"fp16 matrix peak: {2 * peak / 1e12:.0f} TFLOP/s.", work / peak
    inputs, weight = (torch.randn(s).to(memory_format=torch.channels_last) for s in ((32, 64, 28, 28), (64, 64, 3, 3)))
    best = min(seconds_of(lambda: torch.conv2d(inputs, weight, padding=1)) for _ in range(30))
    peak = inputs[:, 0].numel() * weight.numel() / best
    note = "Fewer products than a direct convolution can pass 100%."
    return f"Convolution peak: {2 * peak / 1e9:.0f} GFLOP/s. {note}", work / peak


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--precisions", nargs="+", default=["auto"], choices=["auto", "float32", "screened", "bf16"])
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[4, 8, 16, 32, 64, 128, 256, 512])
    parser.add_argument("--usual_batch_size", type=int, default=1000, help="0 to leave it out")
    parser.add_argument("--trials", type=int, default=3, help="of each batch size, in turns")
    parser.add_argument("--trial_draws", type=int, default=1000, help="for each trial of a batch size")
    parser.add_argument("--peer_seconds", type=float, default=float("inf"), help="a peer starts no image after this")
    parser.add_argument("--repeats", type=int, default=1, help="the contenders take turns; the table has their means")
    options = parser.parse_args()

    usual = [options.usual_batch_size] if options.usual_batch_size else []
    contenders = [
        (name, peer_rate, options, name, size)
        for name in options.peers
        for size in (alone(best_batch_size, options, name), *usual)
    ]
    peers = len(contenders)
    contenders += [("certgap", our_rate, options, precision) for precision in options.precisions]
    rounds = [[alone(with_peak_memory, *job) for _, *job in contenders] for _ in range(options.repeats)]
    rates, memory = np.array([[figures for _, *figures in results] for results in rounds]).T
    means = rates.mean(1)
    best = means[:peers].max()
    note, share = alone(peak_share, options)
    columns = {
        "contender": [name for name, *_ in contenders],
        "how": [how for how, *_ in rounds[-1]],
        "draws a second": [round(mean) for mean in means],
        "over the best peer": means / best,
        "in its worst round": (rates / rates[:peers].max(0)).min(1),
        "peak GiB": memory.max(1),
        "% of peak": 100 * means * share,
    }
    common.show(list(columns), list(zip(*columns.values(), strict=True)))
    print(note)
    print(f"The job takes the best peer {options.images * (options.samples + SELECTION) / best:.0f} s.")


if __name__ == "__main__":
    main()
