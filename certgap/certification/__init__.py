"""Certifiers: lower bounds on the distance to the nearest adversarial example."""

from certgap.certification.base import Certificates, CertifiedModel, Certifier, Job, check_images
from certgap.certification.bounds import Crown, IntervalBounds
from certgap.certification.smoothed_classifier import SmoothedClassifier
from certgap.certification.smoothing import Smoothing
from certgap.certification.victim import NOTHING, Observation, Victim

__all__ = [
    "NOTHING",
    "Certificates",
    "CertifiedModel",
    "Certifier",
    "Crown",
    "IntervalBounds",
    "Job",
    "Observation",
    "SmoothedClassifier",
    "Smoothing",
    "Victim",
    "check_images",
]
