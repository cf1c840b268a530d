"""CAAPlus: certgap's own certification-aware attack."""

import math
from dataclasses import dataclass

from torch import Tensor

from certgap import progress
from certgap.attacks.base import AnyNormAttack, Proposals, check_noise
from certgap.attacks.closest import Closest
from certgap.attacks.line_search import search_ray
from certgap.attacks.race import Race, Schedule
from certgap.certification.victim import Victim
from certgap.errors import InputError

#: Under smoothing. Checked on the smoothed MNIST and CIFAR-10 networks of docs/results.md.
NOISY = Schedule(((9, 3, 0.125), (4, 10, 0.25), (2, 16, 0.25)), (20, 120), memory=2.5)
#: Without noise a step costs one pass, and the boundary has many local minima, so the race is longer.
#: The jitter was tuned on training images of five MNIST and CIFAR-10 networks. It gains up to 30% on robust ones.
EXACT = Schedule(((9, 20, 1.0), (4, 20, 1.0), (2, 20, 1.0)), (30, 30), memory=6.0, jitter=2.0)
#: For a ball with corners. Tuned in L∞, on MNIST training images and robustly trained CNNs.
CORNERED = Schedule(
    ((9, 15, 1.0), (5, 25, 1.0), (2, 60, 1.0), (1, 80, 1.0)),
    (120, 120),
    memory=1.0,
    least_rate=0.1,
    strides=(0.5, 0.02),
    jitter=0.7,
)
#: The winner stops once the noise in its direction costs less than this share of its distance.
TOLERANCE = 0.004
#: With radii, a leader is tried at the smallest open radius, on so many draws, once it is within this multiple of it.
TRIAL_DRAWS, PROMISING = 300, 1.1
#: With radii, an image is given up if the better of its last two candidates is this multiple of the largest radius.
HOPELESS = 2.0
#: With radii, a race with jitter is run again, so many times as long, if it ends within this multiple of an open one.
#: Checked on MNIST training images and an adversarially trained CNN, at L∞ 0.3.
RETRY_EFFORT, NEAR_MISS = 3.0, 1.03
#: For the progress reports: about the race's share of the work beside the line search's, with noise and without.
NOISY_RACE_SHARE, EXACT_RACE_SHARE = 0.5, 0.95


@dataclass(kw_only=True)
class CAAPlus(AnyNormAttack):
    """Race several target classes toward the boundary on few draws, then search the winner's ray with many.

    A candidate for the class t keeps a moving average g of the unit gradients of `score(t) − score(label)`, and sits
    at the distance ε from the image. ε is never below the certified radius, and moves by a signed estimate of the
    distance still to go: `−margin / ‖∇margin‖_q`, or under smoothing `−σ · mean(margin) / std(margin)`.

    On a round ball the candidate is `clip(image + λ · steepest(g))`. On one with corners, such as L∞'s, that could only
    be a corner, so it takes projected steps `x ← project(x + stride · ε · steepest(g))`. Its gradients are then taken
    at random points around x, which shows it the ReLUs that are off at x. The stride and that jitter fall on a cosine.

    It builds on Cullen et al., https://arxiv.org/abs/2302.04379.

    Args:
        effort: Scales the steps and the final search. More finds slightly closer examples, in more time.
        draws: Noisy copies of a point at each step. A deterministic model ignores it.
        sigma: The attack's own estimate of σ. The judge keeps the true one.
    """

    effort: float = 1.0
    draws: int = 32
    sigma: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.effort <= 400:
            raise InputError(f"effort must be above 0 and at most 400, not {self.effort}")
        check_noise(self.draws, self.sigma)

    def propose(self, victim: Victim, images: Tensor, labels: Tensor, radii: Tensor) -> Proposals:
        schedule = NOISY if victim.sigma else CORNERED if victim.norm.has_corners else EXACT
        closest = Closest(victim, images, labels)
        retry = bool(victim.radii and schedule.jitter)
        with progress.part(0, 0.5 if retry else 1):
            self._run(closest, closest.undecided_rows(radii), radii, schedule, self.effort)
        if retry:
            near = closest.open_radii(radii) & (closest.distances[:, None] < NEAR_MISS * closest.asked)
            with progress.part(0.5, 1):
                self._run(closest, near.any(1).nonzero()[:, 0], radii, schedule, RETRY_EFFORT * self.effort)
        return closest.proposals()

    def _run(self, closest: Closest, rows: Tensor, radii: Tensor, schedule: Schedule, effort: float) -> None:
        """One race and its line search, for the images in `rows`."""
        if not len(rows):
            return
        victim, images, labels, schedule = closest.victim, closest.images, closest.labels, schedule.scaled(effort)
        targets = victim.observe(images[rows], rows, 2 * self.draws).nearest_classes(labels[rows])
        race = Race(victim, images, labels, radii, schedule, rows, targets[:, : schedule.heats[0][0]])
        racing = NOISY_RACE_SHARE if victim.sigma else EXACT_RACE_SHARE
        for width, steps, share in schedule.heats:
            race.narrow(width)
            for _ in range(steps):
                race.advance(round(share * self.draws))
                progress.report(racing * schedule.share_done(race.step))
            if victim.radii and not _drop_decided(race, closest, give_up=width <= 2):
                return

        race.narrow(1)
        rows, (least, most) = race.field.owner, schedule.final_steps
        headings, distances = images.new_zeros(images.shape), radii.clone()
        for step in range(1, most + 1):
            race.advance(self.draws)
            progress.report(racing * schedule.share_done(race.step))
            if step >= least:
                headings[race.field.owner], distances[race.field.owner] = race.field.heading, race.field.distance
                # Large images and deep networks have noisier gradients, and so go on for longer.
                if not race.keep(race.field.loss_to_noise() > TOLERANCE / effort):
                    break
        with progress.part(racing, 1):
            closest.merge(rows, search_ray(victim, images, labels, headings, distances, rows, effort))


def _drop_decided(race: Race, closest: Closest, give_up: bool) -> bool:
    """Try each leader at its smallest open radius, and take out the images that need no more. Tells if any are left."""
    leaders, victim = race.leaders(), closest.victim
    goals = closest.asked.where(closest.open_radii(race.radii), math.inf).amin(1)[leaders.owner]
    if len(tried := (leaders.distance < PROMISING * goals).nonzero()[:, 0]):
        rows = leaders.owner[tried]
        points = victim.norm.at_distance(closest.images[rows], leaders.heading[tried], goals[tried])
        closest.offer(rows, victim.observe(points, rows, TRIAL_DRAWS))
    wanted = closest.undecided(race.radii)
    if give_up:
        wanted[leaders.owner] &= leaders.distance < HOPELESS * victim.radii[-1]
    return race.keep(wanted[race.field.owner])
