"""An L2 attack that can only query the service, and uses whatever that releases."""

import math
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import Attack, Level, Proposals
from certgap.attacks.probes import blur, contrast, relative, smooth_noise
from certgap.attacks.query_search import certified_reach, lead, search_by_queries, sides
from certgap.attacks.service import DRAWS, Answer, Service, Terms
from certgap.certification.victim import NOTHING
from certgap.errors import MAX_STEPS, check_choice, check_count
from certgap.geometry import at_distance, dots, each, norms, unit

# The constants were tuned on MNIST training images, against a stand-in for LeNet-5 at σ = 0.5 and against Wong and
# Kolter's network, for the distance after 250 and 1,000 queries.

#: The search for a start: its queries, the cells along a side of its noise, the weight with which it also fades the
#: image out, and the share of the best distance at which it tries the next direction.
START_QUERIES, START_CELLS, FADE, SHRINK = 50, 9, 0.6, 0.86
#: The probes of a step, and their cells for each query spent: more queries can estimate more values.
PROBES, CELLS_A_QUERY = 8, 0.3
#: A probe's strength at a pixel is 1, plus the perturbation's relative size there, plus this times the contrast.
CONTRAST = 0.7
#: The queries at which the gain, spread and rate have their stated values. They fall as a power of the queries.
USUAL_QUERIES = 500
#: The share by which the distance changes after a step whose probes are all on one side.
GAIN = 0.25
#: A probe's length and the learning rate, as shares of the distance. Every level tried the same pairs, and only exact
#: labels did better on another than these.
SPREAD, SPREAD_FOR_EXACT_LABELS, NOISY_RATE, EXACT_RATE = 1.1, 1.6, 0.06, 0.075
#: A noisy radius is measured from the edge of the abstentions, which is about this share of the mean radius further on.
BAND = 0.5
#: The queries of a line search on exact answers. On noisy ones it takes a twentieth of those so far, within these two.
EXACT_SEARCH, NOISY_SEARCH = 10, (20, 100)
#: The smallest budget, and the fewest queries at which an example is submitted for the curve.
LEAST_QUERIES, FIRST_SUBMISSION = 10, 100


@dataclass(kw_only=True)
class QueryAttack(Attack):
    """Walk along the decision boundary, on gradients that are estimated from the answers to random probes.

    It starts from the nearest of some smooth noises. A step queries a few points x + δ + uᵢ, with smooth uᵢ at right
    angles to δ, and sets `δ ← δ + rate · Σ (yᵢ − ȳ) · uᵢ / std(y)`. The signal y is the answer's side of the boundary,
    the radius signed by that side, or another class's lead in votes. ‖δ‖ then moves so that half of the probes are
    adversarial. The probes are as long as δ, so no step depends on a single random answer.

    With `radius`, its searches also jump across certified balls, as in Cullen et al., https://arxiv.org/abs/2302.04379.
    The estimate is HopSkipJump's, https://arxiv.org/abs/1904.02144, without its bisection at each step.

    Args:
        access: What the service releases: the `label`, its `radius` too, or its `votes` too.
        queries: The budget for each image. Examples are also submitted at a half of it, a quarter, and so on.
        draws: Noisy copies behind each answer. A deterministic model ignores it.
    """

    access: Level = "label"
    queries: int = 2500
    draws: int = DRAWS

    def __post_init__(self) -> None:
        check_choice("access", self.access, get_args(Level))
        check_count("queries", self.queries, MAX_STEPS, least=LEAST_QUERIES)
        Terms.of(self)

    def propose(self, victim: Service, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:  # type: ignore[override]
        walk = _Walk(victim, images, labels, radii, min(START_QUERIES, self.queries // 2))
        best, least = Proposals(images, torch.full_like(labels, NOTHING)), torch.full_like(radii, math.inf)
        for halvings in range(max((self.queries // FIRST_SUBMISSION).bit_length() - 1, 0), -1, -1):
            stop = self.queries >> halvings
            search = min(max(stop // 20, NOISY_SEARCH[0]), NOISY_SEARCH[1]) if victim.noisy else EXACT_SEARCH
            while (spent := self.queries - victim.left) + PROBES + search <= stop:
                walk.step(spent)
                progress.report(spent / self.queries)
            found = search_by_queries(victim, images, labels, unit(walk.offsets), norms(walk.change()), stop - spent)
            distances = norms(found.points - images).where(found.classes != NOTHING, math.inf)
            closer, least = distances < least, distances.minimum(least)
            best = Proposals(*(new.where(each(closer, new), old) for new, old in zip(found, best, strict=True)))
            if halvings:
                victim.submit(best)
        return best


class _Walk:
    """The centre of each image's probes is `clip(image + offsets)`.

    An offset may reach past the box. A value that belongs at 0 or 1 then stays there in most probes, and adds no noise.
    """

    def __init__(self, service: Service, images: Tensor, labels: Tensor, radii: Tensor, start_queries: int) -> None:
        self.service, self.images, self.labels, self.radii = service, images, labels, radii
        self.weights = 1 + CONTRAST * contrast(images)
        self.offsets = self._start(start_queries)
        self.variance: Tensor | None = None

    def change(self, offsets: Tensor | None = None) -> Tensor:
        """What the box leaves of the offsets."""
        return (self.images + (self.offsets if offsets is None else offsets)).clamp(0, 1) - self.images

    def _start(self, queries: int) -> Tensor:
        """Try random directions a little inside the best distance, and follow each inward while it is adversarial."""
        images, rows = self.images, torch.arange(len(self.images), device=self.images.device)
        fade = FADE * unit(images - each(images.flatten(1).mean(1), images))
        best, hit, reach = torch.zeros_like(images), rows < 0, torch.zeros_like(self.radii)
        distances = torch.full_like(self.radii, self.service.norm.diameter(images[0].numel()) / 2)
        for turn in range(queries):
            fresh = unit(unit(smooth_noise(images, START_CELLS) * self.weights) - fade)
            directions = best.where(each(hit, best), fresh)
            trial = torch.minimum(SHRINK * distances, distances - reach).maximum(self.radii)
            answer = self.service.query(at_distance(images, directions, trial), rows)
            hit = sides(answer, self.labels) > 0
            reach, distances = certified_reach(self.service, answer) * hit, trial.where(hit, distances)
            best = directions.where(each(hit, best), best) if turn else directions
        stretch = ((at_distance(images, best, distances) - images) / best).nan_to_num(0, 0, 0).flatten(1).amax(1)
        return best * each(stretch, best)

    def step(self, spent: int) -> None:
        """Query one batch of probes, and move."""
        images, service, count = self.images, self.service, len(self.images)
        rows = torch.arange(count, device=images.device).repeat_interleave(PROBES)
        spread = SPREAD_FOR_EXACT_LABELS if service.access == "label" and not service.noisy else SPREAD
        rate = NOISY_RATE if service.noisy else EXACT_RATE
        age, change = (spent + START_QUERIES) / USUAL_QUERIES, self.change()
        distances, ray = norms(change).clamp_min(1e-12), unit(change)[rows]
        spread, rate, gain = spread * age**-0.1, rate * age**-0.5, GAIN * age**-0.5

        cells = round(math.sqrt(CELLS_A_QUERY * USUAL_QUERIES * age))
        probes = smooth_noise(ray, cells) * (self.weights + relative(blur(change.abs())))[rows]
        probes = unit(probes - each(dots(probes, ray), ray) * ray) * each(spread * distances[rows], ray)
        points = ((images + self.offsets)[rows] + probes).clamp(0, 1)
        answer = service.query(points, rows)

        side = sides(answer, self.labels[rows]).view(count, PROBES)
        signal = self._signal(answer, side, self.labels[rows])
        signal = signal - signal.mean(1, keepdim=True)
        variance = signal.square().mean(1, keepdim=True)
        self.variance = variance if self.variance is None else self.variance.lerp(variance, 0.3)
        signal = (signal / self.variance.sqrt()).nan_to_num(0, 0, 0)
        gradient = (signal[:, None] @ points.reshape(count, PROBES, -1)).view(images.shape) / spread

        moved = self.offsets + rate * gradient
        moved = moved.lerp(self.change(moved), rate)  # or a value that went past the box by chance would stay there
        wanted = (distances * (-gain * side.mean(1)).exp()).maximum(self.radii)
        self.offsets = (moved * each(wanted / norms(self.change(moved)).clamp_min(1e-12), moved)).clamp(-3, 3)

    def _signal(self, answer: Answer, side: Tensor, labels: Tensor) -> Tensor:
        """How adversarial each probe is, on any scale. Shaped like `side`: (images, probes)."""
        if self.service.access == "votes":
            return -lead(self.service, answer, labels).view_as(side)
        if self.service.access == "radius":
            radius = answer.radius.view_as(side)
            return side * (radius + self.service.noisy * BAND * radius.mean(1, keepdim=True))
        return side
