"""Seeded Gaussian noise, in blocks of which any can be made again without the others."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


def derive_seed(*parts: object) -> int:
    """A 64-bit seed that depends on all of `parts`, and is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class Rows(NamedTuple):
    """Rising numbers of draws. With a copy on the host, their blocks are known without waiting for the device."""

    on_device: Tensor
    on_host: Tensor

    @classmethod
    def between(cls, start: int, stop: int, device: torch.device) -> "Rows":
        return cls(torch.arange(start, stop, device=device), torch.arange(start, stop))

    @classmethod
    def where(cls, wanted: Tensor, first: int = 0) -> "Rows":
        """Waits for the device."""
        numbers = first + wanted.nonzero()[:, 0]
        return cls(numbers, numbers.cpu())

    def part(self, start: int, stop: int) -> "Rows":
        return Rows(self.on_device[start:stop], self.on_host[start:stop])


@dataclass(frozen=True)
class Normals:
    """`total` independent draws of float32 standard normals, each shaped as an image of `like`, and on its device."""

    like: Tensor
    total: int
    block: int
    seed: int

    def generator(self, start: int) -> torch.Generator:
        """The fresh generator of the block that starts at this draw."""
        # The CPU's generator reads 32 bits of a seed. An odd stride keeps those distinct for 2³² blocks.
        return torch.Generator(self.like.device).manual_seed((self.seed + start // self.block * 0x9E3779B1) % (1 << 64))

    def make(self, start: int, generator: torch.Generator) -> Tensor:
        """The block that starts at this draw, from its generator."""
        count = min(self.block, self.total - start)
        return self.like.new_empty(count, *self.like.shape[1:]).normal_(generator=generator)

    def take(self, rows: Rows) -> Tensor:
        """Some draws, as `make` gives them."""
        blocks, counts = (rows.on_host // self.block).unique_consecutive(return_counts=True)
        parts = zip((blocks * self.block).tolist(), (rows.on_device % self.block).split(counts.tolist()), strict=True)
        return torch.cat([self.make(start, self.generator(start)).index_select(0, part) for start, part in parts])


@dataclass(frozen=True)
class Draws:
    """`each` noisy copies of every point, numbered point by point."""

    points: Tensor
    sigma: float
    each: int
    block: int
    seed: int

    @property
    def total(self) -> int:
        return len(self.points) * self.each

    @property
    def normals(self) -> Normals:
        return Normals(self.points, self.total, self.block, self.seed)

    def owners(self, start: int, stop: int) -> Tensor:
        """The point of each of these draws."""
        return torch.arange(start, stop, device=self.points.device) // self.each

    def make(self, start: int) -> tuple[Tensor, torch.Generator]:
        """The block that starts at this draw, and its generator, for any further random choice about it."""
        noise = self.normals.make(start, generator := self.normals.generator(start))
        stop = start + len(noise)
        one_owner = start // self.each == (stop - 1) // self.each
        centres = (
            self.points[start // self.each] if one_owner else self.points.index_select(0, self.owners(start, stop))
        )
        return torch.add(centres, noise, alpha=self.sigma, out=noise), generator

    def take(self, rows: Rows) -> Tensor:
        """Some draws, as `make` gives them."""
        return torch.add(
            self.points.index_select(0, rows.on_device // self.each), self.normals.take(rows), alpha=self.sigma
        )
