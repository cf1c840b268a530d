import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import CIFAR10, MNIST
from torchvision.transforms import ToTensor

from certgap.datamodules import CIFAR10DataModule, ImageFolderDataModule, ImageNetDataModule, MNISTDataModule
from certgap.errors import InputError
from tests import fake_data
from tests.fake_data import WNIDS, class_folders, picture


def test_mnist_equals_torchvisions_and_validates_on_training_images(mnist_root):
    data = MNISTDataModule(mnist_root, batch_size=8)
    ours, theirs = data.test_dataloader().dataset[7], MNIST(mnist_root, train=False, transform=ToTensor())[7]
    assert torch.equal(ours[0], theirs[0]) and ours[1] == theirs[1]
    parts = torch.cat([data.split("train").pixels, data.split("val").pixels])
    assert len(data.split("val")) == 8 and len(parts.unique(dim=0)) == 40
    assert next(iter(data.train_dataloader()))[0].shape == (8, 1, 28, 28)
    assert next(iter(DataLoader(Subset(data.split("test"), [3, 5]), 2)))[1].tolist() == [3, 5]


def test_mnist_shifts_its_training_images_alone(mnist_root):
    plain, moved = MNISTDataModule(mnist_root), MNISTDataModule(mnist_root, shift=1)
    assert all(torch.equal(plain.split(name)[3][0], moved.split(name)[3][0]) for name in ("val", "test") * 5)
    padded = torch.nn.functional.pad(plain.split("train")[0][0], (1,) * 4)
    crops = torch.stack([padded[:, top : top + 28, left : left + 28] for top in range(3) for left in range(3)])
    assert torch.equal(torch.stack([moved.split("train")[0][0] for _ in range(90)]).unique(dim=0), crops.unique(dim=0))


def test_cifar10_equals_torchvisions_and_augments_only_training(tmp_path, monkeypatch):
    data = CIFAR10DataModule(fake_data.cifar10(tmp_path, monkeypatch))
    assert torch.equal(data.split("test")[2][0], CIFAR10(tmp_path, train=False, transform=ToTensor())[2][0])
    assert torch.equal(data.split("val")[0][0], data.split("val")[0][0])
    padded = torch.nn.functional.pad(data.split("train").pixels[0] / 255, (4,) * 4)
    crops = [padded[:, top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    seen = torch.stack([data.split("train")[0][0] for _ in range(10)])
    assert len(seen.unique(dim=0)) > 5
    assert all(any(torch.equal(crop, image) or torch.equal(crop, image.flip(2)) for crop in crops) for image in seen)


ORDER = ["n15075141", "n01440764", "n01530575"]


def flat(folder):
    """Each image's shade tells its true label. The files are CMYK, grey, and PNG under the wrong suffix."""
    for number, (wnid, mode, kind) in enumerate(
        zip(ORDER, ("CMYK", "L", "RGB"), ("JPEG", "JPEG", "PNG"), strict=True), 1
    ):
        picture(folder / f"ILSVRC2012_val_{number:08d}.JPEG", WNIDS[wnid] % 256, mode=mode, kind=kind)
    (folder / ".DS_Store").write_bytes(b"\0")
    (folder / "._ILSVRC2012_val_00000001.JPEG").write_bytes(b"\0")


def as_folders(root):
    for wnid in ORDER:
        picture(root / "val" / wnid / "a.JPEG", WNIDS[wnid] % 256)


def as_kaggle(root, separator=",", encoding="utf-8"):
    flat(root / "ILSVRC/Data/CLS-LOC/val")
    rows = [f"ILSVRC2012_val_{n:08d}{separator}{ORDER[n - 1]} 1 2 3 4 {ORDER[n - 1]} 5 6 7 8 " for n in (3, 1, 2)]
    (root / "LOC_val_solution.csv").write_bytes(
        "\r\n".join([f"ImageId{separator}PredictionString", *rows]).encode(encoding)
    )


def as_devkit(root):
    flat(root / "val")
    data = root / "ILSVRC2012_devkit_t12" / "data"
    data.mkdir(parents=True)
    synsets = np.array(
        [(n, wnid) for n, wnid in zip((7, 490, 2), ORDER, strict=True)], [("ILSVRC2012_ID", "O"), ("WNID", "O")]
    )
    savemat(data / "meta.mat", {"synsets": synsets})
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text("7\n490\n2\n")


def as_packed_devkit(root):
    as_devkit(root)
    with tarfile.open(root / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
        archive.add(root / "ILSVRC2012_devkit_t12", "ILSVRC2012_devkit_t12")
    (root / "ILSVRC2012_devkit_t12").rename(root / "gone")


@pytest.mark.parametrize(
    "layout", [as_folders, as_kaggle, lambda root: as_kaggle(root, ";", "utf-16"), as_devkit, as_packed_devkit]
)
def test_every_imagenet_layout_gives_the_same_images_and_labels(layout, tmp_path):
    layout(tmp_path)
    images = ImageNetDataModule(tmp_path).split("test")
    assert [images[i][1] for i in range(len(images))] == [0, 10, 999] and images.classes[0] == "tench"
    for image, label in (images[i] for i in range(3)):
        assert image.shape == (3, 224, 224) and (255 * image - label % 256).abs().max() < 2


def test_a_test_folder_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    class_folders(tmp_path, ["train"], ["ant", "bee", "cat"])
    class_folders(tmp_path, ["test"], ["cat"])
    data = ImageFolderDataModule(tmp_path, channels=1, size=16, batch_size=4)
    assert data.split("test")[0][1] == 2
    assert next(iter(data.train_dataloader()))[0].shape == (4, 1, 16, 16)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: Path("root/val/a/0.jpg").write_bytes(b""), "0.jpg: the file is empty"),
        (
            lambda: Path("root/val/a/0.jpg").write_bytes(Path("root/val/a/1.jpg").read_bytes()[:300]),
            "cannot read .*0.jpg",
        ),
        (lambda: Path("root/val/b").mkdir(), "b is empty"),
        (lambda: Path("root/val/b/deeper").mkdir(parents=True), "b is empty"),
        (lambda: Path("root/val/a/2.HEIC").write_bytes(b"photo"), "2.HEIC: convert"),
        (lambda: Path("root/val/a/loop").symlink_to(".."), "loop leads back"),
        (lambda: picture(Path("root/test/0.jpg")), "no class folders"),
        (lambda: Path("root/test").mkdir(), "no class folders and no images"),
        (lambda: Path("root").rename("elsewhere"), "does not exist"),
    ],
)
def test_bad_folders_are_refused(damage, cause):
    picture(Path("root/val/a/1.jpg"))
    damage()
    with pytest.raises(InputError, match=cause):
        ImageFolderDataModule("root").split("test")[0]


def test_imagenet_refuses_unknown_classes_and_unlabelled_images(tmp_path):
    with pytest.raises(InputError, match="'cat' .* not the WordNet id"):
        ImageNetDataModule(class_folders(tmp_path / "a", ["val"], ["cat"])).split("test")
    flat(tmp_path / "b" / "val")
    with pytest.raises(InputError, match="LOC_val_solution.csv"):
        ImageNetDataModule(tmp_path / "b").split("test")


@pytest.mark.parametrize("kept", [0, 3, 8, 30, -1])
@pytest.mark.parametrize("name", ["t10k-labels-idx1", "t10k-images-idx3", "train-labels-idx1", "train-images-idx3"])
def test_a_cut_mnist_file_is_named(name, kept, tmp_path):
    path = fake_data.mnist(tmp_path) / "MNIST" / "raw" / f"{name}-ubyte"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name}-ubyte is cut short.*delete it"):
        MNISTDataModule(tmp_path, download=False).load(train=name.startswith("train"))


def test_mnist_labels_of_other_images_are_refused(tmp_path):
    name = "MNIST/raw/t10k-labels-idx1-ubyte"
    (fake_data.mnist(tmp_path / "more", 50) / name).replace(fake_data.mnist(tmp_path) / name)
    with pytest.raises(InputError, match="t10k-labels-idx1-ubyte has 50 labels for the 40 images"):
        MNISTDataModule(tmp_path, download=False).split("test")


@pytest.mark.parametrize("name", ["data_batch_3", "test_batch", "batches.meta"])
def test_a_cut_cifar10_file_is_named(name, tmp_path, monkeypatch):
    folder = fake_data.cifar10(tmp_path, monkeypatch) / "cifar-10-batches-py"
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(
        "torchvision.datasets.cifar.check_integrity", lambda path, md5: Path(path).read_bytes() == whole[Path(path)]
    )
    (folder / name).write_bytes(whole[folder / name][:50])
    with pytest.raises(InputError, match=f"{name} is cut short.*delete it"):
        CIFAR10DataModule(tmp_path, download=False).split("test")


@pytest.mark.parametrize(("layout", "ending"), [(as_devkit, "/data/meta.mat"), (as_packed_devkit, ".tar.gz")])
def test_a_cut_devkit_is_named(layout, ending, tmp_path):
    layout(tmp_path)
    path = tmp_path / f"ILSVRC2012_devkit_t12{ending}"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="devkit_t12.* is damaged.*download it again"):
        ImageNetDataModule(tmp_path).split("test")
