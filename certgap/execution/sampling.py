"""The sampling loop behind certification, the judge and every attack."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from certgap.execution.inference import FastNetwork, Forward
from certgap.execution.profiling import check_finite

T = TypeVar("T")
#: From a block of noisy images and its generator to their classes, and whether all logits were finite.
Voter = Callable[[Tensor, torch.Generator], tuple[Tensor, Tensor]]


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
        if self.device.type != "cpu" or threads == 1 or not self.network.traced:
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

    def run(self, forward: Forward, inputs: Tensor, bf16: bool = False) -> Tensor:
        """`forward` on any number of inputs. A chunk that overflows a GPU's memory is halved from then on.

        In bf16, a CPU's cache holds twice the chunk.
        """
        while True:
            most = self._fits * (2 if bf16 and self.device.type == "cpu" else 1)
            try:
                if len(inputs) <= most:
                    return forward(inputs)
                return torch.cat([*map(forward, inputs.split(even_size(len(inputs), most)))])
            except torch.OutOfMemoryError:
                if self._fits == 1:
                    raise
                self._fits = max(min(self._fits, len(inputs)) // 2, 1)

    def voter(self, forward: Forward, bf16: bool = False) -> Voter:
        """Votes by the argmax of `forward`."""

        def vote(noisy: Tensor, _: torch.Generator) -> tuple[Tensor, Tensor]:
            logits = self.run(forward, noisy, bf16)
            return logits.argmax(1), logits.isfinite().all()

        return vote

    def count_votes(self, points: Tensor, sigma: float, draws: int, seed: int, voter: Voter, block: int) -> Tensor:
        """Each point's votes for each class, from `draws` independent float32 normals, made up to `block` at a time."""
        total = len(points) * draws
        if self.device.type == "cpu":  # threads then finish together; the noise must not depend on their number
            block = even_size(total, block, 4)

        @torch.no_grad()
        def work(start: int, stop: int) -> tuple[Tensor, Tensor]:
            # The CPU's generator reads 32 bits of a seed. An odd stride keeps those distinct for 2³² blocks.
            generator = torch.Generator(self.device).manual_seed((seed + start // block * 0x9E3779B1) % (1 << 64))
            noisy = points.new_empty(stop - start, *points.shape[1:]).normal_(generator=generator)
            owners = torch.arange(start, stop, device=self.device) // draws
            one_owner = start // draws == (stop - 1) // draws
            torch.add(points[start // draws] if one_owner else points[owners], noisy, alpha=sigma, out=noisy)
            classes, finite = voter(noisy, generator)
            return owners * self.classes + classes, finite

        counts = torch.zeros(len(points) * self.classes, dtype=torch.long, device=self.device)
        all_finite, ones = torch.ones((), dtype=torch.bool, device=self.device), counts.new_ones(block)
        for cells, finite in self.map(work, total, block):
            counts.index_add_(0, cells, ones[: len(cells)])
            all_finite &= finite
        check_finite(all_finite)
        return counts.view(len(points), self.classes)
