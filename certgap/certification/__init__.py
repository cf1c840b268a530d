"""Certifiers: lower bounds on the distance to the nearest adversarial example."""

from certgap.certification.base import Certificates, CertifiedModel, Certifier, Guarantee, Job, check_images
from certgap.certification.bounds.branch_and_bound import BranchAndBound
from certgap.certification.bounds.certifiers import Crown, IntervalBounds
from certgap.certification.lipschitz import Lipschitz
from certgap.certification.smoothing.certifier import Smoothing
from certgap.certification.smoothing.classifier import SmoothedClassifier
from certgap.certification.victim import NOTHING, Observation, Victim

__all__ = [
    "NOTHING",
    "BranchAndBound",
    "Certificates",
    "CertifiedModel",
    "Certifier",
    "Crown",
    "Guarantee",
    "IntervalBounds",
    "Job",
    "Lipschitz",
    "Observation",
    "SmoothedClassifier",
    "Smoothing",
    "Victim",
    "check_images",
]
