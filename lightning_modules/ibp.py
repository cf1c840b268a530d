"""Interval bound propagation training (Gowal et al., 2018, https://arxiv.org/abs/1810.12715), in L2 and L∞.

The worst-case logits are the negated lower bounds on `logit[y] − logit[j]`, shaped (images, classes).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification import IntervalBounds
from certgap.certification.bounds.crown import Relaxation
from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.operations import Relu
from certgap.certification.bounds.retracing import Retracer, training_pass
from certgap.errors import check_choice, check_fraction, check_positive
from certgap.execution.layers import channels_last
from certgap.geometry import as_norm, box
from certgap.lightning_modules import warm_up
from certgap.lightning_modules.base import CertifiedModule, check_ramp, ramp


class IBPModule(CertifiedModule):
    """`κ · CE(logits) + (1 − κ) · CE(worst-case logits)`, while ε rises from 0 and κ falls from 1.

    The bounds pass a batch norm with the statistics of the clean batch. Validation logs `val/accuracy` and
    `val/verified`, the share of images that intervals verify at ε.

    Args:
        network: Maps images in [0, 1] to logits, through operations that have a bound rule.
        epsilon: The radius to verify.
        norm: 2 or infinity (`.inf` in YAML).
        kappa: The final weight of the clean loss.
        ramp_start: The share of training at which ε and κ start to move.
        ramp_end: The share of training at which they arrive.
        overshoot: Train at this multiple of ε, which verifies more test images at ε.
        kappa_start: The first weight of the clean loss.
        shi_init: Draw the weights anew, here and now, as Shi et al. do. A `Network` keeps those that it has loaded.
        shi_penalty: The first weight of their penalties, which falls to 0 along the ramp. They use 0.5.
        beta_start: For CROWN-IBP (https://arxiv.org/abs/1906.06316), the first share of its bound in the margins.
        beta: That share from the end of the ramp on.
        l1: The weight of the L1 norm of all convolutions and linear layers.
    """

    monitor = "val/verified"
    soft_labels = False

    def __init__(
        self,
        network: nn.Module,
        epsilon: float = 0.3,
        norm: float = 2.0,
        kappa: float = 0.5,
        ramp_start: float = 0.03,
        ramp_end: float = 0.4,
        overshoot: float = 1.0,
        kappa_start: float = 1.0,
        shi_init: bool = False,
        shi_penalty: float = 0.0,
        beta_start: float = 0.0,
        beta: float = 0.0,
        l1: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_positive("epsilon", epsilon)
        check_choice("norm", norm, (2, math.inf))
        for name, share in {"kappa": kappa, "kappa_start": kappa_start, "beta": beta, "beta_start": beta_start}.items():
            check_fraction(name, share)
        check_positive("overshoot", overshoot)
        check_positive("shi_penalty", shi_penalty, or_zero=True)
        check_positive("l1", l1, or_zero=True)
        check_ramp(ramp_start, ramp_end)
        super().__init__(network, **kwargs)
        self.epsilon, self.norm, self.overshoot = epsilon, norm, overshoot
        self.kappa_start, self.kappa, self.beta_start, self.beta = kappa_start, kappa, beta_start, beta
        self.ramp_start, self.ramp_end, self.shi_penalty, self.l1 = ramp_start, ramp_end, shi_penalty, l1
        self._graph = Retracer()
        if shi_init:
            warm_up.initialise(network)

    def _scheduled(self, progress: float) -> float:
        return ramp(progress, self.ramp_start, self.ramp_end)

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        share = self._scheduled(progress)
        epsilon, kappa = share * self.overshoot * self.epsilon, self.kappa_start * (1 - share) + self.kappa * share
        logits, statistics = training_pass(self.network, images)
        # Without weight the clean loss is only for the log.
        terms = {"clean": F.cross_entropy(logits.float() if kappa else logits.detach().float(), labels)}
        # Half-widths are small differences of large numbers, which half precision would lose.
        with torch.autocast(self.device.type, enabled=False):
            graph = self._graph(self.network, images, statistics)
            robust, parts = self.robust_loss(graph, channels_last(images), labels, epsilon, share)
            loss = kappa * terms["clean"] + (1 - kappa) * robust
            if "penalty" in parts:
                loss = loss + self.shi_penalty * (1 - share) * parts["penalty"]
            if self.l1:
                loss = loss + self.l1 * sum(weight.abs().sum() for weight in warm_up.weights(self.network))
        schedule = {"epsilon": loss.new_full((), epsilon), "kappa": loss.new_full((), kappa)}
        return {"loss": loss} | terms | parts | schedule

    def robust_loss(
        self, graph: Graph, images: Tensor, labels: Tensor, epsilon: float, share: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss at this radius, when a share of the ramp is done, and its terms. A variant of IBP replaces it."""
        radii, norm = images.new_full((len(images),), epsilon), as_norm(self.norm)
        beta = self.beta_start * (1 - share) + self.beta * share if epsilon else 0.0
        relaxation, penalties = Relaxation(graph, images, radii, norm), []
        width = 2 * box(images, radii)[1].mean() if self.shi_penalty and epsilon and share < 1 else None

        def watch(position: int, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
            if width is not None and isinstance(graph.nodes[position].operation, Relu):
                penalties.append(warm_up.penalty(width, lower, upper))
            return relaxation.relax(position, lower, upper) if beta else (lower, upper)

        margins = interval_margins(graph, images, radii, norm, labels, watch)
        if beta:
            margins = margins.lerp(relaxation.backward(labels), beta)
        worst = F.cross_entropy(-margins, labels)
        return worst, {"worst_case": worst} | ({"penalty": torch.stack(penalties).mean()} if penalties else {})

    def validation_metrics(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            graph, radii = self._graph(self.network, images), images.new_full((len(images),), self.epsilon)
            margins = interval_margins(graph, channels_last(images), radii, as_norm(self.norm), labels)
        verified = (margins > 0).sum(1) == margins.shape[1] - 1
        correct = self.network(images.clone()).argmax(1) == labels
        return {"val/accuracy": correct.float().mean(), IBPModule.monitor: verified.float().mean()}

    def certifier(self) -> IntervalBounds:
        return IntervalBounds(norm=self.norm)
