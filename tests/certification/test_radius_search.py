import pytest
import torch

from certgap.certification.bounds.radius_search import TOLERANCE, by_grid, by_regula_falsi

ROOTS = torch.logspace(-7, 0.9, 200, dtype=torch.float64)
#: Margins of 1 at radius 0 that vanish where the radius over the root, t, is 1.
SHAPES = {
    "straight": lambda t: 1 - t,
    "steep": lambda t: 1 - t**9,
    "flat just above zero": lambda t: torch.where(t < 1, (1 - 1e4 * t).clamp_min(1e-3), -1.0),
    "flat just below zero": lambda t: (1 - t).clamp_min(-1e-3),
    "flat on both sides": lambda t: torch.where(t < 1, (1 - 1e4 * t).clamp_min(1e-9), -1e-9),
    "no loss until a jump": lambda t: torch.where(t < 1, 1.0, -1e6),
    "overflowing": lambda t: torch.where(t < 1.5, 1 - t, torch.nan),
}


@pytest.mark.parametrize("search", [by_grid, by_regula_falsi])
@pytest.mark.parametrize("known", [0, 0.01])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_search_ends_just_below_the_zero_or_at_the_limit(search, known, shape):
    def margin_at(rows, radii):
        return SHAPES[shape](radii / ROOTS[rows]).double()

    found, truth = search(margin_at, known * ROOTS, torch.ones_like(ROOTS), 4.0), ROOTS.clamp_max(4)
    assert (found <= truth).all() and (found >= truth * (1 - TOLERANCE)).all()
