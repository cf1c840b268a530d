"""The sampling loop behind certification, the judge and every attack."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from certgap import progress
from certgap.execution.hardware import is_accelerator, is_out_of_memory
from certgap.execution.inference import FastNetwork
from certgap.execution.layers import Forward
from certgap.execution.noise import Draws
from certgap.execution.profiling import check_finite

T = TypeVar("T")
#: From a block of noisy images and its generator to their classes, and whether all logits were usable.
Vote = Callable[[Tensor, torch.Generator], tuple[Tensor, Tensor]]


def even_size(total: int, most: int, multiple: int = 1) -> int:
    """The size, up to `most`, of about equal pieces of `total`, as many as a multiple of `multiple`.

    It goes in steps of 8, since each new size costs a kernel.
    """
    pieces = multiple * max(math.ceil(total / (most * multiple)), 1)
    return min(max(8 * math.ceil(total / (8 * pieces)), 16), most)


class Sampler:
    """Runs a network over any number of draws, in chunks whose size and memory do not depend on that number.

    On a CPU each thread runs whole chunks by itself. That keeps a chunk in one core's cache, and spreads over the
    cores what PyTorch would run on one, above all the noise.
    """

    def __init__(self, network: FastNetwork, classes: int, chunk: int, device: torch.device) -> None:
        self.network, self.classes, self.chunk, self.device = network, classes, chunk, device
        self._fits = chunk
        self._pool: ThreadPoolExecutor | None = None
        self._workers = 1

    @contextmanager
    def threads(self) -> Iterator[None]:
        """Turn PyTorch's threads into workers of one thread each, for as long as the context lasts."""
        threads = torch.get_num_threads()
        if is_accelerator(self.device) or threads == 1 or not self.network.traced:
            yield
            return
        torch.set_num_threads(1)  # new threads start with this count too
        self._pool, self._workers = (
            ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)),
            threads,
        )
        try:
            yield
        finally:
            self._pool.shutdown(cancel_futures=True)
            self._pool, self._workers = None, 1
            torch.set_num_threads(threads)

    def map(self, work: Callable[[int, int], T], total: int, size: int) -> Iterator[T]:
        """`work(start, stop)` for each piece of `range(total)`, in order."""
        pieces = ((start, min(start + size, total)) for start in range(0, total, size))
        if self._pool is None or total <= size:
            yield from (work(*piece) for piece in pieces)
            return
        pending: deque[Future[T]] = deque()
        for piece in pieces:
            pending.append(self._pool.submit(work, *piece))
            if len(pending) > 4 * self._workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def piece(self, total: int) -> int:
        """The draws a piece, if `total` are to be shared out. A CPU's threads get at least two pieces."""
        return self.chunk if is_accelerator(self.device) else even_size(total, self.chunk, 2)

    def run(self, forward: Callable[..., Tensor], *inputs: Tensor, half: bool = False) -> Tensor:
        """`forward` on any number of rows, which it must not change. A chunk that overflows the memory is halved.

        In half precision, a CPU's cache holds twice the chunk.
        """
        count, accelerator = len(inputs[0]), is_accelerator(self.device)
        while True:
            most = self._fits * (2 if half and not accelerator else 1)
            try:
                if count <= most:
                    return self._padded(forward, inputs, most)
                pieces = zip(
                    *(rows.split(most if accelerator else even_size(count, most)) for rows in inputs), strict=True
                )
                return torch.cat([self._padded(forward, piece, most) for piece in pieces])
            except RuntimeError as error:
                if not is_out_of_memory(error) or min(self._fits, count) <= 2:
                    raise
                self._fits = max(1 << (min(self._fits, count) - 1).bit_length() - 1, 2)

    def _padded(self, forward: Callable[..., Tensor], inputs: tuple[Tensor, ...], most: int) -> Tensor:
        """A bare `squeeze()` fails on one image. And cuDNN plans each new size anew, so a GPU gets two an octave."""
        count = len(inputs[0])
        step = 1 << max(count.bit_length() - 2, 4) if is_accelerator(self.device) else 1
        if missing := max(min(-(-count // step) * step, most), 2) - count:
            return forward(*(torch.cat([rows, rows[:1].expand(missing, *rows.shape[1:])]) for rows in inputs))[:count]
        return forward(*inputs)

    def vote_by(self, forward: Forward, half: bool = False) -> Vote:
        """Votes by the argmax of `forward`."""

        def vote(noisy: Tensor, _: torch.Generator) -> tuple[Tensor, Tensor]:
            top, classes = self.run(forward, noisy, half=half).max(1)
            return classes, top.isfinite().all()

        return vote

    def draws(self, points: Tensor, sigma: float, each: int, seed: int, block: int) -> Draws:
        """Noisy copies of the points, which a CPU makes up to `block` at a time, and a GPU by the chunk."""
        if is_accelerator(self.device):
            return Draws(points, sigma, each, self.chunk, seed)
        # Threads then finish together. The noise must not depend on their number.
        return Draws(points, sigma, each, even_size(len(points) * each, block, 4), seed)

    def count_votes(self, draws: Draws, vote: Vote) -> Tensor:
        """Each point's votes for each class. It waits for the device once, at the end."""

        @torch.no_grad()
        def work(start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
            return draws.owners(start, stop), *vote(*draws.make(start))

        counts = torch.zeros(len(draws.points) * self.classes, dtype=torch.long, device=self.device)
        all_finite = torch.ones((), dtype=torch.bool, device=self.device)
        done = 0
        for owners, classes, finite in self.map(work, draws.total, draws.block):
            progress.report((done := done + len(owners)) / draws.total)
            self.tally(counts, owners, classes)
            all_finite &= finite
        check_finite(all_finite)
        return counts.view(-1, self.classes)

    def tally(self, counts: Tensor, owners: Tensor, classes: Tensor) -> None:
        """Add votes to the flattened table of points by classes."""
        counts.index_add_(0, owners * self.classes + classes, torch.ones_like(classes))


@torch.enable_grad()
def input_gradient(forward: Forward, images: Tensor, weights: Tensor) -> Tensor:
    """The gradient of each image's `weights · logits` with respect to that image."""
    logits = forward(images := images.detach().requires_grad_())
    if not logits.requires_grad:  # a network that ignores its input
        return torch.zeros_like(images)
    return torch.autograd.grad(logits, images, weights, materialize_grads=True)[0]
