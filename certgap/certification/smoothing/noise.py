"""Differentiable logits of noisy copies of a point, for attacks. Certificates and verdicts never use this noise."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgap import progress
from certgap.execution.hardware import is_accelerator
from certgap.execution.noise import Normals, Rows, derive_seed
from certgap.execution.sampling import input_gradient
from certgap.execution.voting import Voter
from certgap.geometry import each

#: From the numbers of some draws to fresh tensors of their noise, or of the noisy points.
Take = Callable[[Rows], Tensor]
#: Backward skips the draws that together carry this share of a point's gradient weight.
NEGLIGIBLE = 0.002
#: Up to so many draws a point, a GPU replays them all, which costs less than waiting to learn which ones matter.
FEW_DRAWS = 64
#: The normals in the table, and the largest image that it serves. Windows of a larger one would overlap so much that
#: no number of draws made their mean right.
TABLE_VALUES, LARGEST_WINDOW = 1 << 18, 1 << 12
#: Stands in for a logit of −∞, so that margins and their squares stay finite.
MASKED = -1e15


class NoisyNetwork:
    """Runs a network on noise that can be replayed by its number.

    Unless they are `independent`, draws come in pairs of opposite sign, which cancels the linear part of their effect,
    and so most of the variance. Those of a small image are then windows into one table, so that a draw costs a copy.
    """

    def __init__(
        self, voter: Voter, sigma: float, seed: int, independent: bool, note: Callable[[Tensor], None]
    ) -> None:
        self.sampler, self.sigma, self.seed, self.independent, self.note = voter.sampler, sigma, seed, independent, note
        self.gradient_sampler, self.rough = voter.gradient_sampler, voter.for_attacks
        self.forward = self.rough or voter.sampler.network.forward
        self.generator = torch.Generator(voter.device).manual_seed(seed)
        self._table: Tensor | None = None
        self._looks = 0

    def noisy(self, points: Tensor, draws: int) -> Take:
        """Fresh noisy copies of the points, numbered point by point."""
        small = points[0].numel() <= LARGEST_WINDOW and not self.independent
        noise = self._from_table(points, draws) if small else self._from_blocks(points, draws)
        return lambda rows: noise(rows).add_(points.index_select(0, rows.on_device // draws))

    def _from_table(self, points: Tensor, draws: int) -> Take:
        values = points[0].numel()
        if self._table is None:
            half = points.new_empty(TABLE_VALUES + 4 * values).normal_(std=self.sigma, generator=self.generator)
            self._table = torch.cat([half, -half])
        windows, half_way = self._table.unfold(0, values, 1), len(self._table) // 2
        shape = (len(points), (draws + 1) // 2, 1)
        first = torch.randint(len(windows) - half_way, shape, generator=self.generator, device=points.device)
        starts = torch.cat([first, first + half_way], 2).flatten(1)[:, :draws].flatten()
        return lambda rows: windows.index_select(0, starts[rows.on_device]).view(-1, *points.shape[1:])

    def _from_blocks(self, points: Tensor, draws: int) -> Take:
        self._looks += 1
        copies = 1 if self.independent else 2
        distinct = -(-draws // copies)
        block = max((1 << 24 if is_accelerator(points.device) else 1 << 14) // points[0].numel(), 1)
        normals = Normals(points, len(points) * distinct, block, derive_seed(self.seed, self._looks))

        def take(rows: Rows) -> Tensor:
            noise = normals.take(Rows(*(numbers // draws * distinct + numbers % draws // copies for numbers in rows)))
            return noise.mul_(each(self.sigma * (1 - 2 * (rows.on_device % draws % copies)), noise))

        return take

    def chunks(
        self, noisy: Take, total: int, reduce: Callable[[Tensor], Tensor] = lambda logits: logits
    ) -> Iterator[Tensor]:
        """The logits of all draws chunk by chunk, or what `reduce` keeps of them."""

        @torch.no_grad()
        def work(start: int, stop: int) -> Tensor:
            logits = self.sampler.run(self.forward, noisy(Rows.between(start, stop, self.sampler.device)))
            if self.rough:  # its overflow is no fault of the network's, and the judge does not rely on it
                return reduce(logits.nan_to_num(MASKED, -MASKED, MASKED))
            self.note(logits)
            return reduce(logits.clamp_min(MASKED))

        return self.sampler.map(work, total, self.sampler.piece(total))

    def votes(self, points: Tensor, draws: int) -> Tensor:
        """Classes shaped (points, draws), in memory that does not depend on the number of classes."""
        total, done, votes = len(points) * draws, 0, []
        for chunk in self.chunks(self.noisy(points, draws), total, partial(torch.argmax, dim=1)):
            votes.append(chunk)
            progress.report((done := done + len(chunk)) / total)
        return torch.cat(votes).view(-1, draws)


class NoisyLogits(torch.autograd.Function):
    """From points to logits shaped (points, draws, classes), without keeping any activations.

    A loss may be any function of all the draws. Backward replays the same noise chunk by chunk, and only for the
    draws that the loss depends on, which for a sharp estimator are the few near the boundary.
    """

    @staticmethod
    def forward(ctx: Any, points: Tensor, network: NoisyNetwork, draws: int, replayed: Any) -> Tensor:
        points = points.detach().clone()
        noisy = network.noisy(points, draws)
        ctx.replay = (points, network, noisy, replayed)
        return torch.cat(list(network.chunks(noisy, len(points) * draws))).view(len(points), draws, -1)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        points, network, noisy, replayed = ctx.replay
        sampler, draws = network.gradient_sampler, weights.shape[1]
        # Scaled to 1, and with the tiny values flushed, weights breed no denormals, which are very slow.
        scale = weights.abs().amax((1, 2), keepdim=True).clamp_min(1e-37)
        weights = torch.nn.functional.hardshrink(weights / scale, 1e-7)
        if is_accelerator(points.device) and draws <= FEW_DRAWS:
            rows = Rows.between(0, len(points) * draws, points.device)
        else:
            sizes, order = weights.abs().sum(2).sort(dim=1, stable=True)
            matters = sizes.cumsum(1) > NEGLIGIBLE * sizes.sum(1, keepdim=True)
            rows = Rows.where(matters.scatter(1, order, matters).flatten())
        replayed(rows.on_device // draws)

        def work(start: int, stop: int) -> tuple[Tensor, Tensor]:
            part = rows.part(start, stop)
            inputs = noisy(part), weights.flatten(0, 1)[part.on_device]
            return part.on_device // draws, sampler.run(partial(input_gradient, network.forward), *inputs)

        total, count = torch.zeros_like(points), len(rows.on_host)
        for owners, gradients in sampler.map(work, count, sampler.piece(count)):
            total.index_add_(0, owners, gradients)
        return total * each(scale, total), None, None, None
