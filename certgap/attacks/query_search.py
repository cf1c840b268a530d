"""The line search of an attack that can only query: the nearest point along a ray that the judge will confirm."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from certgap.attacks.base import Proposals
from certgap.attacks.service import Answer, Service
from certgap.certification.base import ABSTAIN
from certgap.certification.victim import NOTHING
from certgap.logits import against_rival, normal_quantile, pick

#: From a distance for each image to the answers that far along the rays.
Ask = Callable[[Tensor], Answer]
#: The first step of a bisection, as a share of its distance.
FIRST_STEP = 0.1
#: Under noise, a third of the queries bisect, but no more than so many.
MOST_BISECTIONS = 10
#: The standard errors by which a vote must lead to be certified. This is α = 0.005, and others are near enough.
EDGE = 2.8
#: The chance of an answer that the model of a flat boundary does not explain.
LAPSE = 0.01
#: A noisy search ends past the boundary by so many standard errors of the judge's vote, and so many of its own
#: estimate. Tuned on MNIST training images, on a stand-in for LeNet-5 at σ = 0.5.
JUDGES_ERRORS, OWN_ERRORS = 5.0, 2.0
#: Where a class needs a majority, third classes widen the band on its inner side. This share of h makes up for them.
MAJORITY = 0.4


def sides(answer: Answer, labels: Tensor) -> Tensor:
    """1 where the service names another class, −1 where it names the label, and 0 where it abstains."""
    return (answer.prediction != ABSTAIN) * torch.where(answer.prediction == labels, -1.0, 1.0)


def certified_reach(service: Service, answer: Answer) -> Tensor:
    """How far each answer is known to hold: its radius if that is released, or else 0."""
    return answer.radius if service.access == "radius" else torch.zeros_like(answer.prediction, dtype=torch.float32)


def lead(service: Service, answer: Answer, classes: Tensor) -> Tensor:
    """From released votes, each class's lead over its rival: in scores, or under noise in units of σ."""
    if not service.noisy:
        return against_rival(answer.votes, classes)
    quantiles = normal_quantile((answer.votes * service.draws + 0.5) / (service.draws + 1))
    return pick(quantiles, classes) if service.needs_majority else against_rival(quantiles, classes) / 2


def search_by_queries(
    service: Service, images: Tensor, labels: Tensor, directions: Tensor, start: Tensor, queries: int
) -> Proposals:
    """Search `clip(image + λ · direction)` from the distances `start`, with so many queries for each image."""
    rows, limit = torch.arange(len(images), device=images.device), service.norm.diameter(images[0].numel())

    def ask(distances: Tensor) -> Answer:
        return service.query(service.norm.at_distance(images, directions, distances), rows)

    bisections = min(-(-queries // 3), MOST_BISECTIONS) if service.noisy else queries
    distances, classes = _bisect(service, ask, labels, start.clamp(1e-4 * limit, limit), bisections, limit)
    if service.noisy:
        distances, classes = _fit_band(service, ask, labels, distances, classes, queries - bisections)
    return Proposals(service.norm.at_distance(images, directions, distances), classes)


def _bisect(
    service: Service, ask: Ask, labels: Tensor, start: Tensor, queries: int, limit: float
) -> tuple[Tensor, Tensor]:
    """Widen the step until another class is named, and then halve the bracket. Gives distances and classes.

    A released certificate takes its whole ball out of the bracket, on either side of the boundary.
    """
    low, high = torch.zeros_like(start), torch.full_like(start, math.inf)
    trial, found, classes = start, start, torch.full_like(labels, NOTHING)
    for step in range(queries):
        answer = ask(trial)
        beyond, reach = sides(answer, labels) > 0, certified_reach(service, answer)
        # Only a point that was queried is kept: the rim of a tight certificate is the boundary itself.
        closer = beyond & ((trial < found) | (classes == NOTHING))
        found, classes = trial.where(closer, found), answer.prediction.where(closer, classes)
        low, high = low.where(beyond, trial + reach), (trial - reach).clamp_min(0).where(beyond, high)
        factor = 1 + FIRST_STEP * 2 ** min(step, 8)
        trial = torch.where(high.isinf(), low * factor, torch.where(low > 0, (low + high) / 2, high / factor))
        trial = trial.clamp_max(limit)
    return found, classes


def _fit_band(
    service: Service, ask: Ask, labels: Tensor, outer: Tensor, classes: Tensor, queries: int
) -> tuple[Tensor, Tensor]:
    """Locate the band in which the service abstains, from a distance near its `outer` edge, and end past its middle.

    At the distance t, the other class leads by `EDGE · (t − m) / h` standard errors, plus a standard normal, where m is
    the boundary and h half the band's width. So the band shows how noisy votes are, and σ is not needed. This keeps a
    posterior over a grid of m and h, and queries each edge in turn, where answers tell most.
    """
    half = torch.logspace(-2.7, -0.15, 20).to(outer)[:, None]
    edge = torch.linspace(-1, 1, 81).to(outer)
    edge = 1 + edge * (0.04 + 1.2 * half).clamp_max(0.5)
    middle, half = (outer[:, None] * grid.flatten() for grid in (edge * (1 - half), edge * half))
    evidence = torch.zeros_like(middle)

    def expected(values: Tensor) -> Tensor:
        return (evidence.softmax(1) * values).sum(1)

    named = 0.1 * F.one_hot(classes + 1, service.classes + 1).to(outer)  # column 0 stands for nothing
    for step in range(queries):
        trial = expected(middle + half * (1 if step % 2 else -1)).clamp_min(0)
        answer, errors = ask(trial), EDGE * (trial[:, None] - middle) / half
        side = sides(answer, labels)[:, None]
        named += F.one_hot(answer.prediction + 1, service.classes + 1) * (side > 0)
        if service.access == "votes":  # the standard error of Φ⁻¹ of a share near 1/2 is √(π / 2n)
            seen = lead(service, answer, (named.argmax(1) - 1).clamp_min(0)) * math.sqrt(2 * service.draws / math.pi)
            chance = (-(seen[:, None] - errors).square() / 2).exp()
        else:
            beyond, within = ((1 + torch.erf((way * errors - EDGE) / math.sqrt(2))) / 2 for way in (1, -1))
            chance = torch.where(side > 0, beyond, torch.where(side < 0, within, 1 - beyond - within))
        evidence += (chance + LAPSE).log()
    needed = middle + half * JUDGES_ERRORS / EDGE * math.sqrt(service.draws / service.judge_draws)
    if service.needs_majority and service.access != "votes":
        needed = needed + MAJORITY * half
    mean = expected(needed)
    return mean + OWN_ERRORS * expected((needed - mean[:, None]).square()).sqrt(), named.argmax(1) - 1
