"""Tiny data sets in the true file formats."""

import pickle
import struct

import numpy as np
from PIL import Image

WNIDS = {"n01440764": 0, "n01530575": 10, "n15075141": 999}


def mnist(root, count=40):
    """Each class is a bright bar in a row of its own, so that a network can learn it in a few steps."""
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    labels = (np.arange(count) % 10).astype(np.uint8)
    pixels = np.random.default_rng(0).integers(0, 40, (count, 28, 28), dtype=np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        image[4 + 2 * label : 6 + 2 * label] = 255
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, count, 28, 28) + pixels.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + labels.tobytes())
    return root


def cifar10(root, monkeypatch):
    """torchvision checks the real files' hashes, so that check alone is patched."""
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda path, md5=None: True)
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    data = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        (folder / name).write_bytes(pickle.dumps({"data": data, "labels": [0, 3, 6, 9]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": [f"class {n}" for n in range(10)]}))
    return root


def picture(path, shade=128, size=(40, 36), mode="RGB", kind="JPEG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade,) * 3).convert(mode).save(path, kind)


def class_folders(root, splits=("train", "val"), classes=WNIDS, size=(32, 32)):
    for split in splits:
        for number, name in enumerate(classes):
            for copy in range(3):
                picture(root / split / name / f"{copy}.JPEG", 40 + 60 * number + copy, size)
    return root
