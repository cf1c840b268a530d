"""Training for the `Lipschitz` certifier, after GloRo (Leino et al., 2021, https://arxiv.org/abs/2102.08452).

Each rival j has a distance `d_j = (logit[y] − logit[j]) / (L · ‖w_y − w_j‖)`, and the certificate is the least of them.
The loss is the cross-entropy of the logits `(ε − d_j) / T`, with 0 for the label. It ignores the scale of the weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification import Lipschitz
from certgap.certification.bounds.operations import Affine, Weighted
from certgap.certification.bounds.retracing import Retracer, training_pass
from certgap.certification.lipschitz import scaled_rows
from certgap.errors import check_positive
from certgap.lightning_modules.base import CertifiedModule, check_ramp, ramp
from certgap.logits import pick
from certgap.networks.lipschitz_layers import constrained_once

#: The power iterations on a layer at its first step, and at each later one, which goes on from the last vector.
FIRST_ITERATIONS, ITERATIONS = 30, 2


class LipschitzModule(CertifiedModule):
    """Trains any network that bounds can trace, and best one of layers such as `OrthogonalLinear` and `MaxMin`.

    In the loss, power iteration estimates L. Validation logs `val/accuracy` and `val/verified`, the share of images
    that the certifier itself verifies at ε.

    Args:
        network: Maps images in [0, 1] to logits.
        epsilon: The L2 radius to verify.
        temperature: T, as a share of the training's radius. A smaller one cares less for distances far from that.
        overshoot: Train at this multiple of ε.
        ramp_start: The share of training at which the radius starts to rise from 0.
        ramp_end: The share of training at which it arrives.
    """

    monitor = "val/verified"
    soft_labels = False

    def __init__(
        self,
        network: nn.Module,
        epsilon: float = 1.0,
        temperature: float = 0.15,
        overshoot: float = 1.0,
        ramp_start: float = 0.0,
        ramp_end: float = 0.0,
        **kwargs: Any,
    ) -> None:
        for name, value in {"epsilon": epsilon, "temperature": temperature, "overshoot": overshoot}.items():
            check_positive(name, value)
        check_ramp(ramp_start, ramp_end)
        super().__init__(network, **kwargs)
        self.epsilon, self.temperature, self.overshoot = epsilon, temperature, overshoot
        self.ramp_start, self.ramp_end = ramp_start, ramp_end
        self._graph = Retracer(relus=False)
        self._vectors: dict[str, Tensor] = {}

    def _scheduled(self, progress: float) -> float:
        return ramp(progress, self.ramp_start, self.ramp_end)

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        with constrained_once(self.network):
            logits, statistics = training_pass(self.network, images)
            with torch.autocast(self.device.type, enabled=False):
                rows = scaled_rows(self._graph(self.network, images, statistics), images, self._estimate)
                squares = rows.square().sum(1)
                constants = (squares[labels, None] + squares - 2 * rows[labels] @ rows.T).clamp_min(1e-20).sqrt()
        logits, radius = logits.to(rows.dtype), self.overshoot * self.epsilon
        distances = (pick(logits, labels)[:, None] - logits) / constants.scatter(1, labels[:, None], 1.0)
        epsilon = radius * self._scheduled(progress)
        worst = ((epsilon - distances) / (self.temperature * radius)).scatter(1, labels[:, None], 0.0)
        return {"loss": (loss := F.cross_entropy(worst, labels)), "epsilon": loss.new_full((), epsilon)}

    def _estimate(self, position: int, operation: Affine, ones: Tensor) -> Tensor:
        """An operation's norm, from below. It is differentiable in the weights."""
        if not isinstance(operation, Weighted):
            return operation.lipschitz(ones, 2)
        if is_new := (key := f"{position} {list(ones.shape)}") not in self._vectors:
            self._vectors[key] = torch.randn(ones.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        vector = self._vectors[key] = self._vectors[key].to(ones)
        with torch.no_grad():
            for _ in range(FIRST_ITERATIONS if is_new else ITERATIONS):
                pulled = operation.pull(operation.linear(vector), ones.shape[1:])
                vector = (pulled / pulled.norm()).where(pulled.norm() > 0, vector)  # a layer may start at zero
            self._vectors[key].copy_(vector)  # in place, for a CUDA graph
        return operation.linear(vector).norm()

    def validation_metrics(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        found = self.certifier().certify(self.network, images)
        correct = found.prediction == labels.cpu()
        shares = {"val/accuracy": correct, self.monitor: correct & (found.radius >= self.epsilon)}
        return {name: share.float().mean().to(images.device) for name, share in shares.items()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["power_iteration"] = self._vectors

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._vectors = dict(checkpoint.get("power_iteration", {}))

    def certifier(self) -> Lipschitz:
        return Lipschitz()
