"""A third norm, as a user would add it."""

import torch

from certgap.geometry import Norm, each


class L1(Norm):
    order = 1.0

    def steepest(self, gradients):
        flat = gradients.nan_to_num(0.0).flatten(1)
        largest = flat.abs().argmax(1, keepdim=True)
        return torch.zeros_like(flat).scatter(1, largest, flat.gather(1, largest).sign()).view_as(gradients)

    def project(self, points, images, radius):
        offsets = points - images
        return (images + offsets * each((radius / self.measure(offsets)).nan_to_num(1.0).clamp_max(1), offsets)).clamp(
            0, 1
        )
