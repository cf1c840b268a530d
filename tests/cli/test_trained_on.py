"""A checkpoint supplies its class names and image size, or data that has others is refused."""

import io
import shutil
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from certgap.callbacks import CertifyAttackCallback
from certgap.certification import Smoothing
from certgap.datamodules import ImageFolderDataModule
from certgap.errors import InputError
from certgap.lightning_modules import GaussianNoiseModule, IBPModule, MACERModule
from certgap.networks import Network
from tests.cli.test_commands import FEW_DRAWS, FIXTURE, last_checkpoint, summary
from tests.fake_data import class_folders
from tests.lightning_modules.test_training import METHODS, UNSAVED, build, loaders

QUICK = [*FEW_DRAWS, "--evaluation.images=null", "--evaluation.attacks={}", "--evaluation.output_dir=out"]
CLASSES = ["ant", "bee", "cat"]


@pytest.fixture
def checkpoint(cli):
    """Trained on grey 28 px crops of larger images. The folder `some` holds test images of two of the classes."""
    class_folders(Path("all"), ["train", "test"], CLASSES, (40, 40))
    shutil.copytree("all/test", "some", ignore=shutil.ignore_patterns("ant"))
    data = [
        "--data=ImageFolderDataModule",
        "--data.root=all",
        "--data.size=28",
        "--data.resize=32",
        "--data.channels=1",
    ]
    model = ["--model=MACERModule", "--model.sigma=0.3", "--model.copies=2", "--model.network=Network"]
    model += ["--model.network.name=lenet5", "--model.network.classes=3", "--model.network.mean=[0.4]"]
    return last_checkpoint(cli("fit", *data, *model, "--trainer.max_epochs=1"))


def command(checkpoint, root="some"):
    return ["test", f"--ckpt_path={checkpoint}", "--data=ImageFolderDataModule", f"--data.root={root}", *QUICK]


def labels(module, data, **options):
    callback = CertifyAttackCallback(None, attacks={}, certifier=Smoothing(samples=12, selection_samples=2))
    Trainer(callbacks=[callback], **UNSAVED).test(module, data, **options)
    return [record.label for record in callback.result.records]


def test_the_command_line_takes_what_is_not_given(checkpoint, cli):
    cli(*command(checkpoint))
    given = ["--data.classes=[ant, bee, cat]", "--data.size=28", "--data.resize=32", "--data.channels=1"]
    cli(*command(checkpoint), *given)  # a run folder refuses other images or labels
    assert summary()["metrics"]["images"] == 6
    assert "val/acr" in cli("validate", *command(checkpoint, "all")[1:4])


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--data.size=29", "trained on [1, 28, 28]"),
        ("--data.channels=3", "trained on [1, 28, 28]"),
        ("--data.classes=[bee, ant, cat]", "'bee' the label 0, but in training it had the label 1"),
    ],
)
def test_a_given_mismatch_is_refused(option, cause, checkpoint, refused):
    assert cause in refused(*command(checkpoint), option) and not Path("out").exists()


def test_a_renamed_folder_is_refused_until_its_place_is_stated(checkpoint, cli, refused):
    Path("all/test/cat").rename("all/test/Cat")
    assert "'Cat'" in refused(*command(checkpoint, "all/test"))
    cli(*command(checkpoint, "all/test"), "--data.classes=[ant, bee, Cat]")
    assert summary()["metrics"]["images"] == 9


@pytest.mark.parametrize("by_path", [False, True])
def test_python_takes_what_is_not_given_and_refuses_a_mismatch(by_path, checkpoint):
    def run(data):
        if by_path:
            return labels(MACERModule(Network("lenet5", 3, mean=[0.4]), 0.3), data, ckpt_path=checkpoint)
        return labels(MACERModule.load_from_checkpoint(checkpoint), data)

    def loader(root, side):
        steps = transforms.Compose([transforms.Grayscale(), transforms.Resize(side), transforms.ToTensor()])
        return DataLoader(Subset(datasets.ImageFolder(root, steps), [0, 3]))

    assert run(data := ImageFolderDataModule("some", channels=1)) == [1, 1, 1, 2, 2, 2]
    assert data.classes is None and data.size is None
    assert run(loader("all/test", 28)) == [0, 1]
    with pytest.raises(InputError, match="'bee' the label 0"):
        run(loader("some", 28))
    with pytest.raises(InputError, match=r"shape \[1, 29, 29\]"):
        run(loader("all/test", 29))


def test_a_refusal_leaves_nothing_behind(checkpoint):
    module, data = MACERModule.load_from_checkpoint(checkpoint), ImageFolderDataModule("some")
    with pytest.raises(InputError, match="channels"):
        labels(module, data)
    with pytest.raises(InputError, match="'bee' the label 0"):
        labels(module, ImageFolderDataModule("some", channels=1, classes=["bee", "ant", "cat"]))


def test_a_resumed_training_keeps_its_classes(checkpoint):
    module = MACERModule.load_from_checkpoint(checkpoint)
    data = ImageFolderDataModule("all", 28, channels=1, classes=CLASSES[::-1])
    with pytest.raises(InputError, match="'cat' the label 0"):
        Trainer(max_epochs=2, **UNSAVED).fit(module, data, ckpt_path=checkpoint)
    Trainer(max_epochs=1, **UNSAVED).fit(module, data)
    assert module.trained_on.classes == CLASSES[::-1]


def test_another_background_is_refused(checkpoint):
    module, data = MACERModule.load_from_checkpoint(checkpoint), ImageFolderDataModule("all", 28, channels=1)
    data.background = "white"
    Trainer(max_epochs=1, **UNSAVED).fit(module, data)
    data.background = "black"
    with pytest.raises(InputError, match="in training it was white"):
        labels(module, data)


def test_torchvision_names_the_same_digits(cli, mnist_root):
    path = last_checkpoint(cli("fit", "-c", "mnist-lenet5-0.5", f"--data.root={mnist_root}", "--trainer.max_steps=1"))
    digits = Subset(datasets.MNIST(mnist_root, False, transforms.ToTensor()), [3])
    assert labels(GaussianNoiseModule.load_from_checkpoint(path), DataLoader(digits)) == [3]


def test_load_from_checkpoint_rebuilds_the_model(checkpoint):
    for source in (checkpoint, io.BytesIO(Path(checkpoint).read_bytes())):
        module = MACERModule.load_from_checkpoint(source)
        assert (module.sigma, module.copies, module.network.spec["mean"]) == (0.3, 2, [0.4])
        torch.testing.assert_close(module.state_dict(), torch.load(checkpoint)["state_dict"])
    assert MACERModule.load_from_checkpoint(checkpoint, sigma=1.0).certifier().sigma == 1
    assert GaussianNoiseModule.load_from_checkpoint(FIXTURE).sigma == 0.25
    with pytest.raises(InputError, match="with MACERModule"):
        IBPModule.load_from_checkpoint(checkpoint)
    with pytest.raises(InputError, match=r"need \[0.4\]"):
        MACERModule.load_from_checkpoint(checkpoint, network=Network("lenet5", 3))


@pytest.mark.parametrize("kind", METHODS)
def test_a_network_of_the_users_own_is_asked_for(kind):
    (trainer := Trainer(max_steps=1, **UNSAVED)).fit(build(kind), *loaders())
    trainer.save_checkpoint("own.ckpt")
    with pytest.raises(InputError, match="as `network`"):
        kind.load_from_checkpoint("own.ckpt")
    assert kind.load_from_checkpoint("own.ckpt", network=build(kind).network).trained_on.shapes == [[1, 4, 4]]
