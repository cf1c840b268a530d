"""Denoised smoothing of classifiers that never saw noise: a trained denoiser on MNIST, a diffusion model on CIFAR-10.

Each step keeps its result in `--out`, and is skipped or resumed when the command is given again.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import common
import torch
from torch import nn
from torch.nn import functional as F

from certgap.attacks import PGD
from certgap.certification import Smoothing
from certgap.cli import main as certgap
from certgap.datamodules import ImageFolderDataModule, MNISTDataModule
from certgap.execution.cpu import winograd
from certgap.execution.layers import channels_last
from certgap.lightning_modules import DenoiserModule
from certgap.networks import Denoised, DiffusionDenoiser, Network

#: A quarter of an epoch.
VIT_STEPS = 400
#: A draw costs a core a sixth of a second, so there are few. More would certify more, and find closer examples.
CAP, ATTACK = 400, PGD(steps=12, draws=16, step_size=0.2)


@contextmanager
def timed(step: str) -> Iterator[None]:
    started = time.process_time()
    yield
    print(f"{step}: {(time.process_time() - started) / 60:.1f} minutes of CPU time", flush=True)


def clean_lenet(root: Path) -> nn.Module:
    """Two epochs on the images as they are."""
    network, images = Network("lenet"), MNISTDataModule(root).split("train")
    batches = torch.cat([torch.randperm(len(images)) for _ in range(2)]).split(128)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(images.pixels[batch] / 255), images.labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return network


def mnist(root: Path, out: Path) -> None:
    weights, checkpoint = out / "lenet.pt", out / "lightning_logs/version_0/checkpoints/last.ckpt"
    if not weights.exists():
        with timed("classifier"):
            torch.save(clean_lenet(root).state_dict(), weights)
    shared = ["--config=mnist-denoiser-0.5", f"--data.root={root}", f"--trainer.default_root_dir={out}"]
    if not checkpoint.exists():
        with timed("denoiser"):
            certgap(["fit", *shared, f"--model.network.weights={weights}"])
    with timed("certificates"):
        certgap(
            [
                "test",
                *shared,
                f"--ckpt_path={checkpoint}",
                "--evaluation.attacks={}",
                f"--evaluation.output_dir={out}/run",
            ]
        )


def vit(**source: Any) -> Network:
    return Network(
        "timm/vit_small_patch16_224.augreg_in21k_ft_in1k", 10, mean=[0.5], std=[0.5], size=96, resize=96, **source
    )


def clean_vit(root: Path) -> Network:
    """A pretrained ViT, tuned on training images without noise. Every other batch has a lower resolution."""
    network, data = vit(pretrained=True), ImageFolderDataModule(root, batch_size=32)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, VIT_STEPS, pct_start=0.1, cycle_momentum=False)
    nn.init.zeros_(network.get_parameter("body.head.weight"))
    for step, (images, labels) in enumerate(islice(data.train_dataloader(), VIT_STEPS)):
        if step % 2:
            images = F.interpolate(images, int(torch.randint(14, 28, ())), mode="bilinear", antialias=True)
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        correct = torch.cat([network.eval()(images).argmax(1) == labels for images, labels in data.val_dataloader()])
    print(f"accuracy on held-out training images: {correct.float().mean():.1%}")
    return network


def cifar10(root: Path, out: Path) -> None:
    if not (weights := out / "vit.pt").exists():
        with timed("classifier"):
            torch.save(clean_vit(root).state_dict(), weights)
    denoiser = with_fast_convolutions(DiffusionDenoiser("google/ddpm-cifar10-32", sigma=0.25))
    module, data = DenoiserModule(Denoised(denoiser, vit(weights=weights))), ImageFolderDataModule(root)
    smoothing = Smoothing(samples=CAP, alpha=0.001, bound="cohen")
    with timed("certificates"):
        settings = {"images": 100, "radii": [0.25], "attacks": {}, "output_dir": out / "run"}
        records = common.through_callback(module, data, certifier=smoothing, **settings).records
    certified = [record.index for record in records if record.correct and record.radius >= 0.25]
    print(f"{len(certified)} of {len(records)} certified at 0.25, on {sum(r.draws or 0 for r in records):,} draws")
    with timed("attacks"):
        smoothing = replace(smoothing, samples=40, selection_samples=4)
        settings = {"indices": certified[:3], "attacks": {"pgd": ATTACK}, "output_dir": out / "attacked"}
        records = common.through_callback(module, data, certifier=smoothing, judge_samples=40, **settings).records
    rows = [[r.index, r.radius, found.status, found.distance] for r in records for found in r.attacks.values()]
    common.show(["image", "radius", "attack", "distance"], rows)


@torch.no_grad()
def with_fast_convolutions(denoiser: nn.Module) -> nn.Module:
    """certgap cannot trace diffusers' code, and so would not find its CPU convolutions. They change only rounding."""
    inputs: dict[nn.Module, torch.Tensor] = {}
    convs = {name: conv for name, conv in denoiser.eval().named_modules() if isinstance(conv, nn.Conv2d)}
    with ExitStack() as hooks:
        for conv in convs.values():
            hooks.enter_context(conv.register_forward_pre_hook(lambda conv, given: inputs.update({conv: given[0]})))
        expected = denoiser(images := torch.rand(2, 3, 32, 32))
    for name, conv in convs.items() if common.device().type == "cpu" else ():
        if conv.stride == (1, 1) and winograd.saves_work(conv, sides := inputs[conv].shape[2:]):
            fast = winograd.SmallMapConv(conv, *sides) if sides[0] <= winograd.SMALL_SIDE else winograd.TiledConv(conv)
            fast.freeze()
            denoiser.set_submodule(name, fast)
            fast.register_forward_hook(lambda _, __, result: channels_last(result))
    torch.testing.assert_close(denoiser(images), expected, rtol=0, atol=1e-4)
    return denoiser


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["mnist", "cifar10"])
    parser.add_argument("--root", type=Path, default=Path("data"), help="for CIFAR-10, of class folders")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    {"mnist": mnist, "cifar10": cifar10}[options.data](options.root, options.out)


if __name__ == "__main__":
    main()
