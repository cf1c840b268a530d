"""Data sets, as LightningDataModules that give images in [0, 1]."""

from certgap.datamodules.cifar10 import CIFAR10DataModule
from certgap.datamodules.digits import DigitsDataModule
from certgap.datamodules.image_folder import ImageFolderDataModule
from certgap.datamodules.imagenet import ImageNetDataModule
from certgap.datamodules.mnist import MNISTDataModule

__all__ = ["CIFAR10DataModule", "DigitsDataModule", "ImageFolderDataModule", "ImageNetDataModule", "MNISTDataModule"]
