"""Certification speed beside the field's plain loop and adversarial-robustness-toolbox, on the same work.

Each contender runs alone in a process of its own, so that its peak memory is its own. Imports are not timed.
certgap is timed through the callback, with all its set-up, files and report. It compiles nothing, so has no cache.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import common
import numpy as np
import torch
from torch import Tensor, nn

from certgap.certification import Smoothing
from certgap.evaluation.selection import Selection
from certgap.lightning_modules import GaussianNoiseModule
from certgap.networks.modes import frozen_copy
from certgap.networks.profiling import profile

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


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def peer_rate(options: argparse.Namespace, name: str, batch_size: int | None) -> tuple[str, float]:
    """Draws a second at a batch size, or at the best one."""
    network, data = common.load(options)
    selection = Selection.of(data.split("test"), options.images, None)
    images, network = selection.read(selection.indices)[0].to(common.device()), network.to(common.device())
    certify = PEERS[name](network, options.sigma, network.spec["classes"], images.shape[1:])
    if batch_size is None:
        rates: dict[int, float] = {}
        for size in options.batch_sizes:
            draws = size * -(-options.trial_draws // size)
            rates[size] = (draws + SELECTION) / min(seconds_of(certify, images[0], draws, size) for _ in range(2))
        batch_size = max(rates, key=rates.__getitem__)
    seconds = done = 0
    while done < len(images) and seconds < options.peer_seconds:
        seconds, done = seconds + seconds_of(certify, images[done], options.samples, batch_size), done + 1
    return f"batch {batch_size}, {done} images", done * (options.samples + SELECTION) / seconds


def our_rate(options: argparse.Namespace, precision: str) -> tuple[str, float]:
    network, data = common.load(options)
    module, certifier = GaussianNoiseModule(network, options.sigma), Smoothing(options.samples, precision=precision)
    data.split("test")  # the peers are handed their images too
    started = time.perf_counter()
    result = common.through_callback(module, data, images=options.images, certifier=certifier, attacks={})
    rate = options.images * (options.samples + SELECTION) / (time.perf_counter() - started)
    return "{precision}, {rewrite}, chunk {chunk}".format(**result.summary["environments"][0]), rate


def with_peak_memory(measure: Callable[..., tuple[str, float]], *arguments: object) -> tuple[str, float, float]:
    return *measure(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def alone(*job: object) -> tuple[str, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(with_peak_memory, *job).result()


def peak_share(options: argparse.Namespace) -> tuple[str, float]:
    """The share of the machine's best convolution rate that one draw a second stands for."""
    network, data = common.load(options)
    work = profile(frozen_copy(network), data.split("test")[0][0].repeat(2, 1, 1, 1)).multiply_adds
    inputs, weight = (
        torch.randn(shape, device=common.device()).to(memory_format=torch.channels_last)
        for shape in ((1024 if common.device().type == "cuda" else 32, 64, 28, 28), (64, 64, 3, 3))
    )
    best = min(seconds_of(lambda: torch.conv2d(inputs, weight, padding=1)[0, 0, 0, 0].item()) for _ in range(30))
    peak = inputs[:, 0].numel() * weight.numel() / best
    return (
        f"Convolution peak: {2 * peak / 1e9:.0f} GFLOP/s. Fewer products than a direct convolution can pass 100%.",
        work / peak,
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--precisions", nargs="+", default=["auto"], choices=["auto", "float32", "screened", "bf16"])
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[16, 32, 64, 128, 256, 512])
    parser.add_argument("--usual_batch_size", type=int, default=1000, help="0 to leave it out")
    parser.add_argument("--trial_draws", type=int, default=1000, help="for each trial of a batch size")
    parser.add_argument("--peer_seconds", type=float, default=float("inf"), help="a peer starts no image after this")
    options = parser.parse_args()

    sizes = [None, options.usual_batch_size] if options.usual_batch_size else [None]
    rows = [(name, *alone(peer_rate, options, name, size)) for name in options.peers for size in sizes]
    best = max(row[2] for row in rows)
    rows += [("certgap", *alone(our_rate, options, precision)) for precision in options.precisions]
    note, share, _ = alone(peak_share, options)
    common.show(
        ["contender", "how", "draws a second", "over the best peer", "peak GiB", "% of peak"],
        [[name, how, round(rate), rate / best, memory, 100 * rate * share] for name, how, rate, memory in rows],
    )
    print(f"{note}\nThe job takes the best peer {options.images * (options.samples + SELECTION) / best:.0f} s.")


if __name__ == "__main__":
    main()
