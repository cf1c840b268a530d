"""Training on noisy images (Cohen et al., 2019, https://arxiv.org/abs/1902.02918): `CE(f(x + δ), y)`, δ ~ N(0, σ²I).

The other smoothing methods build on it. All shape their logits (copies, images, classes).
"""

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.certification import Smoothing
from certgap.certification.smoothing.confidence import signed_radius
from certgap.errors import check_positive
from certgap.execution.layers import Forward
from certgap.execution.modes import eval_mode
from certgap.execution.training import for_training
from certgap.lightning_modules.base import CertifiedModule

VALIDATION_DRAWS, VALIDATION_ALPHA = 16, 0.05
#: Each speed-up takes many steps' time to make, so images of further shapes go through the plain network.
MOST_FAST_SHAPES = 8
#: Stands for a logit of −∞, whose class would add 0 × ∞ to a loss.
MASKED_LOGIT = -1e30


class GaussianNoiseModule(CertifiedModule):
    """Cross-entropy on one noisy copy of each image.

    Validation logs `val/accuracy` under noise and `val/acr`, the mean certified radius from 16 draws at α = 0.05.

    Args:
        network: Maps images in [0, 1] to logits.
        sigma: The standard deviation of the noise, for training and certification.
        optimizer: Builds the optimiser from the parameters. By default AdamW at a rate of 0.002.
        lr_scheduler: Builds a scheduler, stepped after each epoch. By default a warm-up, then a linear decay.
    """

    monitor = "val/acr"

    def __init__(
        self,
        network: nn.Module,
        sigma: float,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        check_positive("sigma", sigma)
        super().__init__(network, optimizer, lr_scheduler)
        self.sigma = sigma
        #: A faster form of the network for each shape of training image, good while the layers are `_layers`.
        self._fast: dict[torch.Size, Forward] = {}
        self._layers: list[object] = []

    def losses(self, images: Tensor, labels: Tensor, progress: float = 1.0) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.logits(images + self.noise(images, 1))[0], labels)}

    def certifier(self) -> Smoothing:
        return Smoothing(sigma=self.sigma)

    def noise(self, images: Tensor, copies: int) -> Tensor:
        """Noise shaped (copies, images, ...)."""
        return images.new_empty(copies, *images.shape).normal_(std=self.sigma)

    def logits(self, noisy: Tensor) -> Tensor:
        """Float32 logits shaped (copies, images, classes), for inputs shaped as `noise` gives them."""
        forward = self._fast.get(noisy.shape[2:], self.network)
        return forward(noisy.flatten(0, 1)).float().reshape(*noisy.shape[:2], -1).clamp(min=MASKED_LOGIT)

    def on_train_batch_start(self, batch: list[Tensor], batch_idx: int) -> None:
        self._drop_outdated()
        images = batch[0] if isinstance(batch, list | tuple) else None
        if not isinstance(images, Tensor) or not images.is_floating_point():  # which the step refuses by name
            return
        if images.shape[1:] not in self._fast and len(self._fast) < MOST_FAST_SHAPES:
            example = images[:4].to(self.device)
            noise = torch.randn(example.shape, generator=torch.Generator().manual_seed(0)).to(example)
            with eval_mode(self.network):
                bf16 = self.trainer.precision != "32-true"
                self._fast[images.shape[1:]] = for_training(self.network, example + self.sigma * noise, bf16)

    def _drop_outdated(self) -> None:
        """Forget the speed-ups once a layer is replaced, reparametrised or hooked, as pruning does."""
        layers: list[object] = [
            (layer, type(layer), *layer._forward_pre_hooks, *layer._forward_hooks, *map(id, layer._parameters.values()))
            for layer in self.network.modules()
        ]
        if layers != self._layers:
            self._fast, self._layers = {}, layers

    def on_fit_end(self) -> None:
        super().on_fit_end()
        self._fast, self._layers = {}, []

    def __getstate__(self) -> dict[str, object]:
        """A copy must not run the original's weights through `_fast`."""
        return super().__getstate__() | {"_fast": {}, "_layers": []}

    def validation_metrics(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        self._drop_outdated()
        draws = (self.logits(images + self.noise(images, 1))[0] for _ in range(VALIDATION_DRAWS))
        votes = torch.stack([logits.argmax(1) == labels for logits in draws]).sum(0).cpu()
        radii = signed_radius(votes.numpy(), 0, VALIDATION_DRAWS, VALIDATION_ALPHA, "cohen").clip(min=0)
        acr = torch.tensor(self.sigma * radii.mean(), dtype=torch.float32, device=self.device)
        return {"val/accuracy": votes.float().mean().to(self.device) / VALIDATION_DRAWS, self.monitor: acr}
