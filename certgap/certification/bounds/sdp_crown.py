"""SDP-CROWN (Chiu et al., 2025, https://arxiv.org/abs/2506.06665): offsets from a ball around each layer's input.

Intervals replace a hidden layer's ball by a box, which loses up to √n. Here a ReLU layer's input x lies in both: within
its bounds, and within ρ = radius × a Lipschitz constant of its clean value x̂. For coefficients c on its output, any
g on its input and any λ > 0,

    c·relu(x) ≥ g·x − λρ²/2 + Σᵢ min over xᵢ in [lᵢ, uᵢ] of (cᵢ·relu(xᵢ) − gᵢ·xᵢ + λ(xᵢ − x̂ᵢ)²/2).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from certgap.certification.bounds.ascent import Ascent
from certgap.certification.bounds.backward import substitute
from certgap.certification.bounds.budget import Budget
from certgap.certification.bounds.crown import Relaxation
from certgap.certification.bounds.dual import assured
from certgap.certification.bounds.patches import Layout
from certgap.geometry import each, norms

#: Steps of Adam on g / c and log λ, its first rate, and the share of it that is left in the end.
STEPS, RATE, LAST_RATE = 60, 0.15, 0.1
#: The steps end once every margin is above this in float32.
ENOUGH = 1e-3


def sdp_margins(crown: Relaxation, lipschitz: Sequence[float], label: Tensor, rivals: Tensor, budget: Budget) -> Tensor:
    """Lower bounds in float64 on the margins of one image, in a ReLU network whose bounds `crown` has gathered."""
    sources = {position: crown.graph.nodes[position].inputs[0] for position in crown.bounds}
    layers = {at: (*crown.bounds[at], crown.clean[node], crown.radii * lipschitz[node]) for at, node in sources.items()}
    slopes = {at: crown.lines[at].above.float().repeat_interleave(len(rivals), 0).requires_grad_() for at in layers}
    weights = {at: torch.zeros_like(rivals, dtype=torch.float32, requires_grad=True) for at in layers}

    def margins(relaxation: Relaxation) -> Tensor:
        dtype = relaxation.images.dtype

        def through(position: int, rows: Tensor, after: Layout, before: Layout) -> tuple[Tensor, Tensor]:
            lower, upper, centre, reach = (values.to(dtype) for values in layers[position])
            # `weight` is λ, `inner` is g and `reach` is ρ. Each xᵢ is the better of the minimisers on both sides of 0.
            weight = (weights[position].to(dtype).exp() * norms(rows.detach()) / (2 * reach)).clamp(1e-12, 1e12)
            inner, curve = rows * slopes[position].to(dtype), each(weight, rows)
            with torch.no_grad():  # the minimum's gradient does not pass through the minimiser
                left = (centre + inner / curve).clamp_max_(0).clamp_(lower, upper)
                right = (centre + (inner - rows) / curve).clamp_min_(0).clamp_(lower, upper)
                costs = (rows * x.relu() - inner * x + curve / 2 * (x - centre).square() for x in (left, right))
                x = left.where(torch.le(*costs), right)
            spent = (x - centre).square().flatten(1).sum(1) - reach.square()
            return inner, (rows * x.relu() - inner * x).flatten(1).sum(1) + weight / 2 * spent

        rows = torch.zeros_like(rivals), label.expand(len(rivals)), relaxation.images.new_ones(len(rivals))
        return relaxation.least(substitute(relaxation.graph, len(crown.graph.nodes) - 1, *rows, through, rivals))

    twin = Relaxation(crown.graph.float(), crown.images.float(), crown.radii.float(), crown.norm)
    variables = [*slopes.values(), *weights.values()]
    ascents = [Ascent(values.detach(), twin.radii.new_tensor(RATE)) for values in variables]
    for step in range(STEPS):
        with torch.enable_grad():
            found = margins(twin)
            if found.min() > ENOUGH:
                break
            gradients = torch.autograd.grad(found.sum(), variables)
        for ascent, gradient in zip(ascents, gradients, strict=True):
            ascent.step(gradient, LAST_RATE ** (step / STEPS))
        for values in slopes.values():
            values.detach().clamp_(0, 1)
        budget.spend(len(rivals))
    with torch.no_grad():
        return assured(margins(crown))
