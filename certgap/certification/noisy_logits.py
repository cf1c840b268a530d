"""Differentiable logits of noisy copies of a point, for attacks. Certificates and verdicts never use this noise."""

from typing import Any

import torch
from torch import Tensor

from certgap.execution.profiling import check_finite
from certgap.execution.sampling import Sampler, even_size
from certgap.geometry import each

#: Backward skips the draws that together carry this share of a point's gradient weight.
NEGLIGIBLE = 0.002


class NoiseTable:
    """Noise as windows into one seeded run of normals, so that a draw costs a copy and can be replayed by its number.

    Draws come in pairs of opposite sign. That cancels the linear part of their effect, and so most of the variance.
    """

    def __init__(self, values: int, sigma: float, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(seed)
        table = torch.empty((1 << 18) + 4 * values, device=device).normal_(std=sigma, generator=self.generator)
        self.half = len(table)
        self.windows = torch.cat([table, -table]).unfold(0, values, 1)

    def draw(self, points: int, draws: int) -> Tensor:
        """The numbers of fresh windows, shaped (points, draws)."""
        shape, device = (points, (draws + 1) // 2, 1), self.windows.device
        first = torch.randint(len(self.windows) - self.half, shape, generator=self.generator, device=device)
        return torch.cat([first, first + self.half], 2).flatten(1)[:, :draws]


class NoisyLogits(torch.autograd.Function):
    """From points to logits shaped (points, draws, classes), without keeping any activations.

    A loss may be any function of all the draws. Backward replays the same noise chunk by chunk, and only for the
    draws that the loss depends on, which for a sharp estimator are the few near the boundary.
    """

    @staticmethod
    def forward(ctx: Any, points: Tensor, sampler: Sampler, table: NoiseTable, draws: int, replayed: Any) -> Tensor:
        windows = table.draw(len(points), draws).flatten()
        points = points.detach().clone()

        def noisy(numbers: Tensor) -> Tensor:
            noise = table.windows.index_select(0, windows[numbers]).view(-1, *points.shape[1:])
            return noise.add_(points.index_select(0, numbers // draws))

        @torch.no_grad()
        def work(start: int, stop: int) -> None:
            numbers = torch.arange(start, stop, device=points.device)
            logits[start:stop] = sampler.run(sampler.network.forward, noisy(numbers))

        logits = points.new_empty(len(windows), sampler.classes)
        for _ in sampler.map(work, len(windows), even_size(len(windows), sampler.chunk, 2)):
            pass
        check_finite(logits.isfinite().all())
        ctx.replay = (points, sampler, noisy, replayed)
        return logits.view(len(points), draws, -1)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        points, sampler, noisy, replayed = ctx.replay
        draws = weights.shape[1]
        # Scaled to 1, and with the tiny values flushed, weights breed no denormals, which are very slow.
        scale = weights.abs().amax((1, 2), keepdim=True).clamp_min(1e-37)
        weights = torch.nn.functional.hardshrink(weights / scale, 1e-7)
        sizes, order = weights.abs().sum(2).sort(dim=1, stable=True)
        matters = sizes.cumsum(1) > NEGLIGIBLE * sizes.sum(1, keepdim=True)
        numbers = matters.scatter(1, order, matters).flatten().nonzero()[:, 0]
        replayed(numbers // draws)

        def work(start: int, stop: int) -> tuple[Tensor, Tensor]:
            part = numbers[start:stop]

            @torch.enable_grad()
            def gradient(part: Tensor) -> Tensor:
                inputs = noisy(part).requires_grad_()
                logits = sampler.network.forward(inputs.clone())
                if not logits.requires_grad:  # a network that ignores its input
                    return torch.zeros_like(inputs)
                return torch.autograd.grad(logits, inputs, weights.flatten(0, 1)[part], materialize_grads=True)[0]

            return part // draws, sampler.run(gradient, part)

        total = torch.zeros_like(points)
        for owners, gradients in sampler.map(work, len(numbers), even_size(len(numbers), sampler.chunk, 2)):
            total.index_add_(0, owners, gradients)
        return total * each(scale, total), None, None, None, None
