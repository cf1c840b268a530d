"""The line search: the nearest point along a ray that the judge will confirm."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from certgap import progress
from certgap.attacks.base import Proposals
from certgap.certification.victim import NOTHING, SAFETY, Victim
from certgap.logits import best_other, pick

#: From the positions of some images, and a distance for each, to points that far from them.
Ray = Callable[[Tensor, Tensor], Tensor]
#: Bisection ends when its bracket is this share of the distance, or after so many passes.
TOLERANCE, MOST_PASSES = 1e-3, 32
#: The draws of the last look under noise. It and the constants below are checked on LeNet-5 at σ = 0.5 and 1.
FINE_DRAWS = 2700
#: In units of σ. A shorter ray takes more draws in proportion, rounded to these multiples so that rays share looks.
USUAL_DISTANCE, MULTIPLES = 2.7, (1.0, 1.3, 1.7, 2.3, 3.0)
#: Each further look of a stage that still falls short makes the stride so many times as long.
OUTWARD = 1.4
#: A ray is given up if its best class has less than this share of the votes after a stage's last look.
LEAST_SHARE = 0.1


def search_ray(
    victim: Victim, images: Tensor, labels: Tensor, directions: Tensor, start: Tensor, rows: Tensor, effort: float = 1.0
) -> Proposals:
    """The nearest point `clip(image + λ · direction)` that the judge will confirm, for the images in `rows`.

    `directions` is shaped like `images`. The search begins at the distances `start`, in the victim's norm, which are
    shaped (images,). `effort` scales its draws.
    """

    def ray(rows: Tensor, distances: Tensor) -> Tensor:
        return victim.norm.at_distance(images[rows], directions[rows], distances)

    points, classes = images.clone(), torch.full_like(labels, NOTHING)
    limit, parts = victim.norm.diameter(images[0].numel()), _by_draws(victim, rows, start)
    done, total = 0.0, sum(multiple * len(part) for multiple, part in parts)
    for multiple, part in parts:
        search = victim, ray, part, start[part], labels[part]
        with progress.part(done / total, (done := done + multiple * len(part)) / total):
            distances, classes[part] = _newton(*search, multiple * effort) if victim.sigma else _bisect(*search, limit)
        points[part] = ray(part, distances)
    return Proposals(points, classes)


def _by_draws(victim: Victim, rows: Tensor, start: Tensor) -> list[tuple[float, Tensor]]:
    """The rows by their multiple of the draws. Noise blurs a distance by a share of σ, which matters more if short."""
    wanted = USUAL_DISTANCE * victim.sigma / start[rows].cpu().clamp_min(1e-12)
    nearest = (wanted.clamp(max=MULTIPLES[-1])[:, None] - wanted.new_tensor(MULTIPLES)).abs().argmin(1)
    return [(MULTIPLES[n], rows[(nearest == n).nonzero()[:, 0].to(rows.device)]) for n in nearest.unique().tolist()]


def _bisect(
    victim: Victim, ray: Ray, rows: Tensor, start: Tensor, labels: Tensor, limit: float
) -> tuple[Tensor, Tensor]:
    """Widen the step until the boundary is bracketed, and then halve the bracket. Gives distances and classes."""
    low, high = torch.zeros_like(start), torch.full_like(start, math.inf)
    classes, trial = torch.full_like(labels, NOTHING), start.clamp_min(1e-6)
    for step in range(MOST_PASSES):
        live = ((high - low > TOLERANCE * low) & (low < limit)).nonzero()[:, 0]
        if not len(live):
            break
        look = victim.observe(ray(rows[live], trial[live]), rows[live], 1)
        found = look.confident & (look.prediction != labels[live])
        high[live], low[live] = trial[live].where(found, high[live]), low[live].where(found, trial[live])
        classes[live] = look.prediction.where(found, classes[live])
        factor = 1 + 0.01 * 2**step
        trial = torch.where(high.isinf(), low * factor, torch.where(low > 0, (low + high) / 2, high / factor))
    return torch.where(high.isinf(), start, high), classes


def _newton(
    victim: Victim, ray: Ray, rows: Tensor, start: Tensor, labels: Tensor, effort: float
) -> tuple[Tensor, Tensor]:
    """Newton's method on the surplus s under noise, `d ← d − stride · σ · s`, on few draws and at the end on many.

    A certified radius changes no faster than the distance, so a stride of 1 would never cross s = 0. The early
    stages have so few draws that their safety margins lie past the last one's, which then mostly steps inward, and so
    ends where s ≥ 0 and the judge confirms.
    """
    distances, classes = start.clone(), labels.clone()
    live = torch.arange(len(rows), device=rows.device)
    fine = max(round(FINE_DRAWS * effort), 200)
    # (draws, safety, the surplus in units of σ that is close enough, the most looks)
    stages = (fine // 12, 1.2, 0.2, 10), (fine // 5, 1.8, 0.2, 4), (fine, SAFETY, 0.13, 4)
    drawn, usual = 0, sum(stage[0] for stage in stages)
    for draws, safety, close, looks in stages:
        settled, drawn = [], drawn + draws
        for attempt in range(looks):
            if not len(live):
                break
            with progress.part((drawn - draws * (not attempt)) / usual, drawn / usual):
                poll = victim.poll(ray(rows[live], distances[live]), rows[live], draws)
            classes[live] = best_other(poll.shares, labels[live]).indices
            surplus = poll.surplus(classes[live], safety)
            stride = torch.where(surplus > 0, 1.0, OUTWARD**attempt)
            distances[live] = (distances[live] - victim.sigma * stride * surplus).clamp_min(0)
            done = (surplus.abs() < close) | ((surplus > 0) & (attempt == looks - 1))
            settled.append(live[done])
            live = live[~done]
        hopeless = pick(poll.shares[~done], classes[live]) < LEAST_SHARE if len(live) else live < 0
        classes[live[hopeless]] = NOTHING
        live = torch.cat([*settled, live[~hopeless]]).sort().values
    return distances, classes
