"""Networks that map a noisy image to a clean one. Both read and return (N, C, H, W), on the scale of [0, 1]."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from certgap.errors import InputError, check_count, check_positive, one_line
from certgap.networks.extras import needs_extra


class Denoiser(nn.Module):
    """A small residual network, for `DenoiserModule` to train. It works on patches, since every draw runs it.

    Args:
        channels: The channels of the images, which may have any height and width.
        width: The features of a patch; by default 32 for each channel.
        depth: The number of 3×3 convolutions.
        stride: The side of a patch. Half the stride keeps finer detail, at four times the cost.
    """

    def __init__(self, channels: int = 1, width: int | None = None, depth: int = 3, stride: int = 4) -> None:
        super().__init__()
        check_count("channels", channels, 4096)
        width = 32 * channels if width is None else width
        for name, value in (("width", width), ("depth", depth), ("stride", stride)):
            check_count(name, value, 4096)
        self.stride = stride
        self.stem = _convolution(channels, width, 2 * stride - 1, stride)
        self.blocks = nn.ModuleList(_convolution(width, width, 3, 1) for _ in range(depth))
        self.head = nn.Conv2d(width, channels * stride**2, 1)
        #: Arguments that rebuild it, without its weights.
        self.spec: dict[str, Any] = {"channels": channels, "width": width, "depth": depth, "stride": stride}

    def forward(self, noisy: Tensor) -> Tensor:
        features = self.stem(noisy)
        for block in self.blocks:
            features = features + block(features)
        return F.pixel_shuffle(self.head(features), self.stride)[..., : noisy.shape[2], : noisy.shape[3]].sigmoid()


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class DiffusionDenoiser(nn.Module):
    """One step of a pretrained diffusion model (Carlini et al., 2023, https://arxiv.org/abs/2206.10550).

    At step t the model expects `z = √ᾱ·x + √(1 − ᾱ)·ε` for x in [−1, 1]. So a noisy image y enters as `√ᾱ·(2y − 1)`, at
    the first t with `√((1 − ᾱ)/ᾱ) ≥ 2σ`, and the model's estimate of x is clipped and mapped back to [0, 1].

    Args:
        name: An unconditional diffusers model of pixels, such as `google/ddpm-cifar10-32`, or its local folder.
        sigma: The standard deviation of the noise to remove.
    """

    step: Tensor

    def __init__(self, name: str, sigma: float) -> None:
        super().__init__()
        check_positive("sigma", sigma)
        self.unet, scheduler = _pretrained(name)
        kept = scheduler.alphas_cumprod.double()
        noise = ((1 - kept) / kept).sqrt()
        if noise[-1] < 2 * sigma:
            raise InputError(f"{name} removes noise up to sigma = {float(noise[-1]) / 2:.3g}, not {sigma}")
        step = int(torch.searchsorted(noise, 2 * sigma))
        self.register_buffer("step", torch.tensor([step]), persistent=False)
        signal, noise = float(kept[step].sqrt()), float((1 - kept[step]).sqrt())
        # For each thing that a model may predict, the estimate of x is a weighted sum of z and the prediction.
        weights = {"epsilon": (1 / signal, -noise / signal), "v_prediction": (signal, -noise), "sample": (0.0, 1.0)}
        self.signal, self.weights = signal, weights[scheduler.config.prediction_type]
        self.sigma = sigma
        #: Arguments that rebuild it.
        self.spec: dict[str, Any] = {"name": name, "sigma": sigma}

    def forward(self, noisy: Tensor) -> Tensor:
        z = self.signal * (2 * noisy - 1)
        prediction = self.unet(z, self.step).sample[:, : z.shape[1]]  # any further channels hold a variance
        return ((self.weights[0] * z + self.weights[1] * prediction).clamp(-1, 1) + 1) / 2


def _pretrained(name: str) -> tuple[nn.Module, Any]:
    """The model and its noise schedule."""
    with needs_extra("diffusion"):
        from diffusers import DDPMPipeline, UNet2DModel
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        parts = {key for key, value in DDPMPipeline.load_config(source).items() if isinstance(value, list)}
        if parts != {"unet", "scheduler"}:  # as in a latent model, whose noise is not on the pixels
            raise ValueError(f"it is made of {', '.join(sorted(parts))}")
        pipeline = DDPMPipeline.from_pretrained(source, low_cpu_mem_usage=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be loaded as a diffusion model of pixels: {one_line(error)}") from error
    unet, scheduler = pipeline.unet, pipeline.scheduler
    is_plain = type(unet) is UNet2DModel
    if not (is_plain and unet.class_embedding is None and hasattr(scheduler, "alphas_cumprod")):
        raise InputError(f"{name} is no unconditional UNet2DModel with a schedule like DDPM's")
    return unet.float(), scheduler
