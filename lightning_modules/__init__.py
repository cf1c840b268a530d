"""Training methods, one LightningModule each."""

from certgap.lightning_modules.base import CertifiedModule
from certgap.lightning_modules.consistency import ConsistencyModule
from certgap.lightning_modules.denoiser import DenoiserModule
from certgap.lightning_modules.gaussian import GaussianNoiseModule
from certgap.lightning_modules.ibp import IBPModule
from certgap.lightning_modules.lipschitz import LipschitzModule
from certgap.lightning_modules.macer import MACERModule
from certgap.lightning_modules.mtl_ibp import MTLIBPModule
from certgap.lightning_modules.sabr import SABRModule
from certgap.lightning_modules.smoothadv import SmoothAdvModule

__all__ = [
    "CertifiedModule",
    "ConsistencyModule",
    "DenoiserModule",
    "GaussianNoiseModule",
    "IBPModule",
    "LipschitzModule",
    "MACERModule",
    "MTLIBPModule",
    "SABRModule",
    "SmoothAdvModule",
]
