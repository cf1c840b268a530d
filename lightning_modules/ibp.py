"""Interval bound propagation training (Gowal et al., 2018, https://arxiv.org/abs/1810.12715), in L2 and L∞.

The worst-case logits are the negated lower bounds on `logit[y] − logit[j]`, shaped (images, classes).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification import IntervalBounds
from certgap.certification.bounds.intervals import interval_margins
from certgap.certification.bounds.retracing import Retracer, is_plain
from certgap.errors import InputError, check_choice, check_fraction, check_positive
from certgap.execution.layers import channels_last
from certgap.geometry import as_norm
from certgap.lightning_modules.base import CertifiedModule, ramp


class IBPModule(CertifiedModule):
    """`κ · CE(logits) + (1 − κ) · CE(worst-case logits)`, while ε rises from 0 and κ falls from 1.

    Validation logs `val/accuracy` and `val/verified`, the share of images that are verified at ε.

    Args:
        network: Maps images in [0, 1] to logits, through operations that have a bound rule.
        epsilon: The radius to verify.
        norm: 2 or infinity (`.inf` in YAML).
        kappa: The final weight of the clean loss.
        ramp_start: The share of training at which ε and κ start to move.
        ramp_end: The share of training at which they arrive.
        overshoot: Train at this multiple of ε, which verifies more test images at ε.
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
        **kwargs: Any,
    ) -> None:
        check_positive("epsilon", epsilon)
        check_choice("norm", norm, (2, math.inf))
        check_fraction("kappa", kappa)
        check_positive("overshoot", overshoot)
        if not 0 <= ramp_start <= ramp_end <= 1:
            raise InputError(f"ramp_start and ramp_end must be in order within [0, 1], not {ramp_start} and {ramp_end}")
        super().__init__(network, **kwargs)
        self.epsilon, self.norm, self.kappa, self.overshoot = epsilon, norm, kappa, overshoot
        self.ramp_start, self.ramp_end = ramp_start, ramp_end
        self._graph = Retracer()

    def _scheduled(self, progress: float) -> float:
        return ramp(progress, self.ramp_start, self.ramp_end)

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        # Other code may need the usual layout for a `view`. Any may change its input in place, as `x -= mean` does.
        inputs = images.clone(memory_format=torch.contiguous_format)
        inputs = channels_last(inputs) if is_plain(self.network) else inputs
        share = self._scheduled(progress)
        epsilon, kappa = share * self.overshoot * self.epsilon, 1 - share * (1 - self.kappa)
        # Without weight the clean pass is only for the log, and for batch norm's statistics.
        with torch.set_grad_enabled(torch.is_grad_enabled() and kappa > 0):
            clean = F.cross_entropy(self.network(inputs).float(), labels)
        worst = F.cross_entropy(-self._margins(images, labels, epsilon), labels)
        schedule = {"epsilon": clean.new_full((), epsilon), "kappa": clean.new_full((), kappa)}
        return {"loss": kappa * clean + (1 - kappa) * worst, "clean": clean, "worst_case": worst} | schedule

    def validation_metrics(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        margins = self._margins(images, labels, self.epsilon)
        verified = (margins > 0).sum(1) == margins.shape[1] - 1
        correct = self.network(images.clone()).argmax(1) == labels
        return {"val/accuracy": correct.float().mean(), self.monitor: verified.float().mean()}

    def certifier(self) -> IntervalBounds:
        return IntervalBounds(norm=self.norm)

    def _margins(self, images: Tensor, labels: Tensor, epsilon: float) -> Tensor:
        # Half-widths are small differences of large numbers, which half precision would lose.
        with torch.autocast(self.device.type, enabled=False):
            graph, radii = self._graph(self.network, images), images.new_full((len(images),), epsilon)
            return interval_margins(graph, channels_last(images), radii, as_norm(self.norm), labels)
