"""A few passes through a frozen network: its logits on and off the images, and whether it has a gradient."""

import torch
from torch import Tensor, nn

from certgap.errors import one_line
from certgap.execution.hardware import is_out_of_memory

#: The standard deviations of the probes' noise: a usual σ, a large one, and one far outside the box.
NOISE = (0.25, 1.0, 4.0)
#: Halvings of a line, after which its length is below float32's resolution.
HALVINGS = 24


def pairs(images: Tensor) -> list[Tensor]:
    """The first two images, and then two at each level of noise. The CPU draws it, so it is the same on any device."""
    generator, found = torch.Generator().manual_seed(0), []
    for level, sigma in enumerate((0.0, *NOISE)):
        pair = images[[(2 * level + row) % len(images) for row in range(2)]]
        found.append(pair + sigma * torch.randn(pair.shape, generator=generator, device="cpu").to(pair))
    return found


@torch.no_grad()
def logits(network: nn.Module, images: Tensor) -> dict[str, list[float] | list[list[float]]]:
    """A few logits, by their keys in the manifest. They show a change that the code does not, as in a library."""

    def run(pair: Tensor) -> Tensor:
        try:
            return network(pair.clone())
        except Exception:  # without smoothing, a network may insist on [0, 1]
            return network(pair.clamp(0, 1))

    clean, *noisy = (run(pair).nan_to_num(0.0, 0.0, 0.0) for pair in pairs(images))
    rows = torch.cat(noisy)
    return {
        "probe": clean[: len(images), :10].flatten().tolist(),
        "noisy_probe": torch.cat([rows[:, :10], rows.amax(1, keepdim=True)], 1).tolist(),
    }


def why_no_gradient(network: nn.Module, images: Tensor) -> str | None:
    """The cause, if the logits depend on the image and their gradient does not show it."""

    def look(points: Tensor) -> tuple[Tensor, bool]:
        points = points.clone().requires_grad_()
        output = network(points.clone())
        if not output.requires_grad:
            return output.nan_to_num(0.0, 0.0, 0.0), False
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output)
        gradient = torch.autograd.grad(output, points, weights, materialize_grads=True)[0]
        return output.detach().nan_to_num(0.0, 0.0, 0.0), bool(gradient.any())

    seen: list[tuple[Tensor, Tensor]] = []
    try:
        for pair in pairs(images):
            output, has_gradient = look(pair)
            if has_gradient:
                return None
            seen += zip(pair, output, strict=True)
        start, end = seen[0], max(seen, key=lambda other: float((other[1] - seen[0][1]).abs().max()))
        if torch.equal(start[1], end[1]):  # for a constant network, zero is the true gradient
            return None
        # A saturated softmax is flat at most points, but has a slope somewhere between two different outputs.
        for _ in range(HALVINGS):
            middle = (start[0] + end[0]) / 2
            output, has_gradient = look(torch.stack([middle, middle]))
            if has_gradient:
                return None
            nearer_start = (output[0] - start[1]).abs().max() < (output[0] - end[1]).abs().max()
            start, end = ((middle, output[0]), end) if nearer_start else (start, (middle, output[0]))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = f"asking for one fails: {one_line(error, 150)}"
    else:
        cause = "it detaches or rounds its values, or runs under no_grad or outside PyTorch"
    quantised = any(".quantized" in type(layer).__module__ for layer in network.modules())
    return "it is quantised, as to int8" if quantised else cause
