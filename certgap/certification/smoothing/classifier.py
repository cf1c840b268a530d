"""The smoothed classifier as a plain module, for foolbox or any other code."""

import torch
from torch import Tensor, nn

from certgap.certification.base import Job
from certgap.certification.smoothing.certifier import Smoothing
from certgap.certification.smoothing.victim import SmoothedVictim
from certgap.certification.victim import Estimator, Victim
from certgap.errors import MAX_STEP_DRAWS, check_choice, check_count, check_positive
from certgap.execution.modes import true_float32


class SmoothedClassifier(nn.Module):
    """Maps images to the log of their class expectations under noise, differentiably, with fresh draws at each call.

    It certifies nothing. It works on a copy of the network as that is at the first call.

    Args:
        network: Maps images in [0, 1] to logits.
        sigma: The standard deviation of the noise.
        draws: Noisy copies of each image.
        estimator: The mean `softmax`, or the paper's straight-through `gumbel` softmax.
        seed: Seeds the noise.
    """

    def __init__(
        self, network: nn.Module, sigma: float, draws: int = 1500, estimator: Estimator = "softmax", seed: int = 0
    ) -> None:
        super().__init__()
        check_positive("sigma", sigma)
        check_count("draws", draws, MAX_STEP_DRAWS)
        check_choice("estimator", estimator, ("softmax", "gumbel"))
        self.network, self.sigma, self.draws, self.estimator, self.seed = network, sigma, draws, estimator, seed
        self._victims: dict[tuple[object, ...], Victim] = {}

    def forward(self, images: Tensor) -> Tensor:
        key = (images.shape[1:], images.device)
        if key not in self._victims:
            model = Smoothing(sigma=self.sigma, precision="float32").bind(
                self.network, Job(images.detach(), len(images))
            )
            self._victims[key] = SmoothedVictim(model, 1, self.draws, self.seed, self.sigma, independent=True)
        rows = torch.zeros(len(images), dtype=torch.long, device=images.device)
        with true_float32(images.device):
            scores = self._victims[key].observe(images, rows, self.draws, self.estimator).scores
        self._victims[key].check()
        return scores
