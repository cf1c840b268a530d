"""The images and trained networks of `gpu.py`, from what its user has."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import common
import torch
from lightning import Trainer, seed_everything
from torch.nn import functional as F
from torch.utils.data import DataLoader

from certgap import datamodules
from certgap.lightning_modules import GaussianNoiseModule
from certgap.networks import Network

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class Model:
    """A network, the images that it reads, and how it is trained and measured here."""

    title: str
    network: str
    shape: tuple[int, int, int]
    sigma: float
    #: Of the brief training.
    steps: int
    batch_size: int
    #: Of each certificate of a long job, and of all the votes that are compared with float32's.
    samples: int
    votes: int
    #: The peers choose among these.
    batch_sizes: tuple[int, ...]


SMALL, MEDIUM, LARGE = (1000, 10_000, 25_000, 50_000), (1000, 2500, 10_000), (100, 500, 1000)
MODELS = {
    "lenet": Model("LeNet", "lenet", (1, 28, 28), 0.5, 2000, 128, 100_000, 10**7, SMALL),
    "lenet5": Model("LeNet-5", "lenet5", (1, 28, 28), 0.5, 2000, 128, 0, 0, ()),
    "resnet110": Model("ResNet-110", "cifar_resnet110", (3, 32, 32), 0.25, 1000, 128, 10_000, 10**6, MEDIUM),
    "resnet50": Model("ResNet-50", "timm/resnet50", (3, 224, 224), 0.25, 400, 64, 10_000, 30_000, LARGE),
    "pretrained": Model("ImageNet ResNet-50", "timm/resnet50", (3, 224, 224), 0.25, 0, 64, 10_000, 30_000, LARGE),
}


def _source(name: str, options: argparse.Namespace) -> datamodules.base.ImageDataModule:
    if name == "pretrained":
        return datamodules.ImageNetDataModule(options.imagenet)
    if name.startswith("lenet") and options.mnist:
        return datamodules.MNISTDataModule(options.mnist, download=False, validation_size=1)
    if name.startswith("resnet") and options.cifar10:
        if (options.cifar10 / "train").is_dir():
            return datamodules.ImageFolderDataModule(options.cifar10, augmentation="none", validation_size=1)
        return datamodules.CIFAR10DataModule(options.cifar10, download=False, validation_size=1)
    return datamodules.DigitsDataModule(validation_size=1)


def _store(name: str, options: argparse.Namespace, root: Path) -> None:
    source, (channels, *size) = _source(name, options), MODELS[name].shape
    for split, most in (("test", 200), ("train", 5000))[: 1 + bool(MODELS[name].steps)]:
        images = source.split(split)
        step = -(-len(images) // most) if size[0] > 32 else 1  # large images are thinned out, to fit in memory
        images = images.select(torch.arange(0, len(images), step), augment=False)
        pixels, labels = [], []
        for batch, classes in DataLoader(images, 500, num_workers=min(torch.get_num_threads() - 1, 4)):
            pixels.append(
                (255 * F.interpolate(batch, size, mode="bilinear")).round().byte().expand(-1, channels, -1, -1)
            )
            labels.append(classes)
        torch.save((torch.cat(pixels), torch.cat(labels), list(images.classes)), root / f"{split}.pt")


def prepare(name: str, options: argparse.Namespace, root: Path) -> argparse.Namespace:
    """Store a model's images and checkpoint under `root`, and give the options with which the benchmarks read them."""
    model, given = MODELS[name], getattr(options, name)
    root.mkdir()
    _store(name, options, root)
    found = argparse.Namespace(data="stored", root=root, ckpt_path=root / "model.ckpt", sigma=model.sigma)
    if given and given.suffix == ".ckpt":
        found.ckpt_path, found.sigma = given, common.read_file(given)["hyper_parameters"]["sigma"]
        return found
    seed_everything(0, verbose=False)
    data = common.StoredImages(root, batch_size=model.batch_size)
    scaling = IMAGENET if name == "pretrained" else {}
    module = GaussianNoiseModule(
        Network(model.network, len(data.split("test").classes), weights=given, **scaling), model.sigma
    )
    precision = "bf16-mixed" if common.device().type == "cuda" and torch.cuda.is_bf16_supported() else "32-true"
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(
        devices=1, max_steps=round(model.steps * options.scale) + 1, precision=precision, limit_val_batches=0, **quiet
    )
    if given:
        trainer.strategy.connect(module)
    else:
        trainer.fit(module, data)
    trainer.save_checkpoint(found.ckpt_path)
    return found
