"""The judge: the only code that decides whether an attack succeeded, and how far it went."""

import math

import torch
from torch import Tensor

from certgap.certification import NOTHING, CertifiedModel
from certgap.certification.base import ABSTAIN
from certgap.evaluation.records import AttackRecord
from certgap.geometry import L2, Norm


def judge(
    model: CertifiedModel,
    images: Tensor,
    labels: Tensor,
    points: Tensor,
    classes: Tensor,
    draws: int,
    seed: int,
    norm: Norm = L2(),  # noqa: B008
) -> list[AttackRecord]:
    """Test each claimed class once, on fresh noise. A false claim is confirmed with probability at most α.

    A point that is not finite, lies outside [0, 1] or claims the label is rejected, and never repaired.
    """
    flat = points.flatten(1)
    in_box = ((flat >= 0) & (flat <= 1)).all(1)
    admissible = in_box & (classes >= 0) & (classes < model.classes) & (classes != labels)
    radii, predictions = torch.zeros(len(points), dtype=torch.float64), torch.full((len(points),), ABSTAIN)
    if admissible.any():
        certificates = model.confirm(points[admissible], classes[admissible], draws, seed)
        radii[admissible.cpu()], predictions[admissible.cpu()] = certificates.radius, certificates.prediction
    distances = norm.measure(points.cpu().double() - images.cpu().double())

    def verdict(claim: int, distance: float, prediction: int, radius: float) -> AttackRecord:
        if claim == NOTHING:
            return AttackRecord("failed")
        if prediction == ABSTAIN:
            return AttackRecord("unconfirmed", distance if math.isfinite(distance) else None)
        return AttackRecord("confirmed", distance, prediction, radius)

    return list(map(verdict, classes.tolist(), distances.tolist(), predictions.tolist(), radii.tolist()))
