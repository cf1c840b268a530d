"""What an attack may see. It gets a view of the victim, from which no attribute leads to the weights or the true σ.

This stops an attack from using them by accident or for convenience. It is no sandbox: the code runs in one process.
"""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from certgap.attacks.base import Access, Attack, is_restricted
from certgap.certification.victim import Estimator, Observation, Poll, Victim
from certgap.errors import InputError, check_choice

#: A trial ends after so many looks without a gradient, and tells the attack of a certificate of this radius.
TRIAL_LOOKS, TRIAL_RADIUS = 8, 0.1
#: What each view stands for. It is kept here, for as long as the view lives, and not in an attribute of the view.
_BEHIND: WeakKeyDictionary[object, Any] = WeakKeyDictionary()


def view_for(attack: Attack, name: str, victim: Victim, no_gradient: str | None = None) -> Victim:
    """The victim as this attack may see it. `no_gradient` is the cause, if the network passes no gradient."""
    check_choice(f"the access of attack {name!r}", attack.access, get_args(Access))
    assert not is_restricted(attack), "a restricted attack gets a Service"
    if attack.access == "gradientless":
        return _View(victim, f"attack {name!r} asks for a gradient, and its access is 'gradientless'")
    if no_gradient:  # the attack would fail silently
        return _View(
            victim,
            f"attack {name!r} needs gradients, and the network passes no gradient ({no_gradient}): "
            "attack a differentiable version of it, or set attacks to {} to certify alone",
        )
    return _View(victim)


def try_out(attack: Attack, view: Victim, image: Tensor) -> None:
    """Start an attack on a batch of one image, so that its view's refusal comes before any work."""
    label = view.observe(image, torch.zeros_like(view.draws), 32).prediction
    with suppress(_TrialPassed):
        attack.propose(_View(view, looks=TRIAL_LOOKS), image.clone(), label, image.new_full((1,), TRIAL_RADIUS))


class _TrialPassed(BaseException):
    """Not an Exception, so that an attack's own handlers let it through."""


class _View(Victim):
    """Passes looks on to a victim. With a `refusal`, a look that wants a gradient raises that."""

    def __init__(self, victim: Victim, refusal: str | None = None, looks: float = math.inf) -> None:
        super().__init__(len(victim.draws), victim.classes, victim.draws.device, victim.sigma)
        self.draws, self.norm, self.radii = victim.draws, victim.norm, victim.radii
        self._refusal, self._looks_left, _BEHIND[self] = refusal, looks, victim

    def observe(self, points: Tensor, rows: Tensor, draws: int, estimator: Estimator = "softmax") -> Observation:
        differentiable = points.requires_grad and torch.is_grad_enabled()
        if differentiable and self._refusal:
            raise InputError(self._refusal)
        look = _BEHIND[self].observe(points.detach().requires_grad_(differentiable), rows, draws, estimator)
        if not self._looks_left:
            raise _TrialPassed
        self._looks_left -= 1
        return _ObservationView(look, points)

    def poll(self, points: Tensor, rows: Tensor, draws: int) -> Poll:
        return _PollView(_BEHIND[self].poll(points.detach(), rows, draws))


class _PollView(Poll):
    def __init__(self, poll: Poll) -> None:
        _BEHIND[self] = poll

    @property
    def shares(self) -> Tensor:
        return _BEHIND[self].shares.detach()

    def surplus(self, classes: Tensor, safety: float = 0.0) -> Tensor:
        return _BEHIND[self].surplus(classes, safety).detach()


class _ObservationView(_PollView, Observation):
    def __init__(self, look: Observation, points: Tensor) -> None:
        super().__init__(look)
        self.points, self.prediction = points, look.prediction

    @cached_property
    def scores(self) -> Tensor:
        look = _BEHIND[self]
        return _sealed(self.points, look.points, look.scores)

    @property
    def confident(self) -> Tensor:
        return _BEHIND[self].confident

    @property
    def radius(self) -> Tensor:
        return _BEHIND[self].radius.detach()

    def lead(self, classes: Tensor) -> Tensor:
        look = _BEHIND[self]
        return _sealed(self.scores, look.scores, look.lead(classes))

    def nearest_classes(self, labels: Tensor) -> Tensor:
        return _BEHIND[self].nearest_classes(labels)

    def toward(self, classes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        gradient, to_go = _BEHIND[self].toward(classes, labels)
        return gradient.detach(), to_go.detach()


def _sealed(shown: Tensor, source: Tensor, result: Tensor) -> Tensor:
    """`result`, a function of `source`, as the same function of `shown`. Its own graph would hold the weights."""
    return _Seal.apply(shown, (source, result)) if result.requires_grad else result


class _Key:
    """Stands for a graph in `_BEHIND`."""


class _Seal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shown: Tensor, graph: tuple[Tensor, Tensor]) -> Tensor:
        ctx.key = _Key()
        _BEHIND[ctx.key] = graph
        return graph[1].detach().clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        source, result = _BEHIND[ctx.key]
        return torch.autograd.grad(result, source, weights, retain_graph=True)[0], None
