"""A domain in which every ReLU is split is a convex programme. Gradient steps stall on it, so it is solved outright.

The solver only proposes multipliers. The proof is still the bound that they give in float64.
"""

import math

import numpy as np
import torch
from scipy.optimize import Bounds, linprog, minimize
from torch import Tensor

from certgap.certification.bounds.dual import Problems, bound, linear_forms
from certgap.certification.bounds.reduced import Reduced

#: An empty domain has unbounded multipliers. These are large enough, and leave float64 its accuracy.
MOST_MULTIPLIER = 1e5


def solve_leaf(network: Reduced, leaf: Problems) -> tuple[bool, Tensor]:
    """Whether one such problem's minimum is proved positive, and the δ that attains it."""
    leaf = leaf._replace(slopes=(0 * leaf.slopes).index_add(0, *_splits(leaf)))
    rows, constants = linear_forms(network, leaf)
    if network.norm.order == math.inf:
        multipliers, change = _linear_programme(network, rows.cpu().numpy(), constants.cpu().numpy())
    else:
        multipliers, change = _smooth_dual(network, rows, constants)
    solved = leaf._replace(multipliers=torch.from_numpy(np.append(0, multipliers)).to(rows.device)[:, None])
    return bool(bound(network, solved) > 0), torch.as_tensor(change, device=rows.device)


def _splits(leaf: Problems) -> tuple[Tensor, Tensor]:
    """The split neurons, and each one's slope."""
    return leaf.rows[1:, 0] * (leaf.signs[1:, 0] != 0), leaf.signs[1:].relu()


def _linear_programme(network: Reduced, rows: np.ndarray, constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least t that is above the margin and above each constraint's violation. Unlike the margin's, it exists."""
    signs = np.append(1, -np.ones(len(rows) - 1))
    box = np.vstack([torch.cat([network.down, network.up], 1).cpu().numpy(), [-np.inf, np.inf]])
    objective, limits = np.append(0 * rows[0], 1), np.column_stack([signs[:, None] * rows, -np.ones(len(rows))])
    found = linprog(objective, limits, -signs * constants, bounds=box)
    if not found.success:
        return np.zeros(len(rows) - 1), 0 * rows[0]
    weights = -found.ineqlin.marginals
    return weights[1:] / max(weights[0], 1 / MOST_MULTIPLIER), found.x[:-1]


def _smooth_dual(network: Reduced, rows: Tensor, constants: Tensor) -> tuple[np.ndarray, Tensor]:
    def least(multipliers: np.ndarray) -> tuple[Tensor, Tensor]:
        weights = rows.new_tensor(np.append(1, -multipliers))
        value, change = network.norm.lowest((weights @ rows)[None], network.down.T, network.up.T, network.radius)
        return value + weights @ constants, change[0]

    def negated(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        value, change = least(multipliers)
        return -float(value), (rows @ change + constants)[1:].cpu().numpy()

    options = {"bounds": Bounds(0, MOST_MULTIPLIER), "options": {"maxfun": 200}}
    found = minimize(negated, np.zeros(len(rows) - 1), method="L-BFGS-B", jac=True, **options)
    return found.x, least(found.x)[1]
