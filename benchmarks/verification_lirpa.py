"""auto_LiRPA's CROWN in L∞, as the peer of `verification.py`."""

import copy

import torch
from torch import Tensor, nn

from certgap.networks import Network

BISECTIONS = 14


class LirpaCrown:
    """It works in float32 on the ball clipped to [0, 1], and the normalisation is applied to that box for it."""

    def __init__(self, network: nn.Module, images: Tensor, conv_mode: str) -> None:
        import auto_LiRPA

        self.library, self.network = auto_LiRPA, network
        self.normalize, body = nn.Identity(), network
        if isinstance(network, Network):  # the bare ONNX graph: a reshape in front of it would slow the peer's patches
            self.normalize, body = network.normalize, network.body.graph
        self.bounded = auto_LiRPA.BoundedModule(copy.deepcopy(body), images, {"conv_mode": conv_mode})

    @torch.no_grad()
    def proves(self, images: Tensor, radius: float) -> Tensor:
        """Whether each image's prediction is proved within the radius."""
        logits = self.network(images)
        eye, classes = torch.eye(logits.shape[1]), logits.argmax(1)
        margins = (eye[classes, None] - eye)[eye[classes] == 0].view(len(images), -1, len(eye))
        lower, upper = (self.normalize((images + step).clamp(0, 1)) for step in (-radius, radius))
        box = self.library.BoundedTensor(self.normalize(images), self.library.PerturbationLpNorm(x_L=lower, x_U=upper))
        return self.bounded.compute_bounds((box,), C=margins, method="CROWN", bound_upper=False)[0].amin(1) > 0

    def radius(self, image: Tensor, limit: float) -> float:
        """The largest radius below the limit that a bisection proves, for a batch of one image."""
        proved = 0.0
        for halving in range(1, BISECTIONS + 1):
            trial = proved + limit / 2**halving
            proved = trial if self.proves(image, trial) else proved
        return proved
