"""Attacks. An attack only proposes points: the judge decides whether they count, and measures them."""

from certgap.attacks.autoattack import AutoAttack
from certgap.attacks.base import AnyNormAttack, Attack, Proposals
from certgap.attacks.caa import CAA
from certgap.attacks.caa_plus import CAAPlus
from certgap.attacks.carlini_wagner import CarliniWagner
from certgap.attacks.closest import Closest
from certgap.attacks.ddn import DDN
from certgap.attacks.deepfool import DeepFool
from certgap.attacks.line_search import search_ray
from certgap.attacks.pgd import PGD
from certgap.attacks.query import QueryAttack
from certgap.attacks.query_search import search_by_queries
from certgap.attacks.transfer import Transfer

__all__ = [
    "CAA",
    "DDN",
    "PGD",
    "AnyNormAttack",
    "Attack",
    "AutoAttack",
    "CAAPlus",
    "CarliniWagner",
    "Closest",
    "DeepFool",
    "Proposals",
    "QueryAttack",
    "Transfer",
    "search_by_queries",
    "search_ray",
]
