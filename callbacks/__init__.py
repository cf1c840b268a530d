"""The glue between Lightning and the evaluation."""

from certgap.callbacks.certify_attack import CertifyAttackCallback

__all__ = ["CertifyAttackCallback"]
