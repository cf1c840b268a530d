"""Image folders as people have them give the pixels and labels that they mean."""

from pathlib import Path

import numpy as np
import pytest
from lightning import Trainer
from PIL import ExifTags, Image, features
from torch import nn

from certgap.datamodules import ImageFolderDataModule, ImageNetDataModule
from certgap.errors import InputError
from certgap.lightning_modules import GaussianNoiseModule
from tests.fake_data import class_folders, picture

#: No turn or mirror image of it is the same.
GLYPH = np.zeros((16, 24), np.uint8)
GLYPH[:8, :8], GLYPH[8:, :8] = 255, 120
NUMBERS = [str(number) for number in range(12)]


def save(image, path="root/a/0.png", kind=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, kind, **options)


def pictures(*paths):
    for path in paths:
        picture(Path("root", path))


def read(**settings):
    return ImageFolderDataModule("root", **{"channels": 1} | settings).split("test")


def labels(**settings):
    images = read(**settings)
    return [images.classes[label] for _, label in images.samples]


def assert_shows(item, pixels, within=0):
    assert item[0].shape[1:] == pixels.shape and np.abs((255 * item[0]).round().numpy() - pixels).max() <= within


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, GLYPH[:, ::-1]), (3, np.rot90(GLYPH, 2)), (6, np.rot90(GLYPH)), (5, GLYPH.T)]
)
def test_images_are_upright(orientation, stored, suffix):
    save(Image.fromarray(stored), f"root/a/0.{suffix}", exif=oriented(orientation), lossless=True)
    assert_shows(read()[0], GLYPH, within=3)


def test_imagenet_ignores_the_orientation():
    save(Image.fromarray(GLYPH), "root/val/n01440764/0.png", exif=oriented(3))
    assert_shows(ImageNetDataModule("root", size=16, resize=16).split("test")[0], GLYPH[:, 4:20])


def ink(shade, mode):
    """One shade everywhere, and the glyph in the alpha channel or in a palette's."""
    if mode == "P":
        image = Image.fromarray(GLYPH).convert("P")
        image.putpalette([shade] * 768)
        image.info["transparency"] = bytes(range(256))
        return image
    return Image.merge("LA", [Image.new("L", GLYPH.shape[::-1], shade), Image.fromarray(GLYPH)]).convert(mode)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_images_lie_on_the_background_unless_that_hides_them(mode, channels):
    save(ink(255, mode), "root/a/light.png")
    assert_shows(read(channels=channels)[0], GLYPH)
    with pytest.raises(InputError, match="light.png: .*blank on a white background"):
        read(channels=channels, background="white")[0]
    save(ink(0, mode), "root/a/dark.png")
    assert_shows(read(channels=channels, background="white")[0], 255 - GLYPH)
    with pytest.raises(InputError, match="dark.png: .*blank on a black background"):
        read(channels=channels)[0]


def test_a_colour_key_is_transparent_and_an_opaque_black_image_is_read():
    save(Image.fromarray(GLYPH), transparency=120)
    save(Image.new("RGBA", (24, 16), "black"), "root/a/1.png")
    assert_shows(read()[0], np.where(GLYPH == 120, 0, GLYPH))
    assert_shows(read()[1], 0 * GLYPH)


def test_every_image_below_a_class_is_read_and_nothing_else():
    names = ["0.png", "1.gif", "2.jfif", "3.JP2", "4.tga", "batch2/0.png", "batch2/deeper/0.pnm"]
    names += ["5.avif"] if "avif" in features.get_supported_modules() else []
    for name in [*names, ".ipynb_checkpoints/0.png", "@eaDir/0.png", "../b/images/0.png"]:
        save(Image.fromarray(GLYPH), f"root/a/{name}", quality=100)
    save(Image.fromarray(GLYPH), "root/a/download", "PNG")
    Path("root/a/notes.txt").write_text("BMW, GIF and other words")
    Path("root/a/linked").symlink_to(Path("root/b/images").absolute())
    assert labels() == ["a"] * (len(names) + 2) + ["b"]
    for item in read():
        assert_shows(item, GLYPH, within=5)


def test_images_outside_the_classes_are_reported():
    pictures("test/a/0.jpg", "test/b/0.jpg", "test/preview.jpg", "plots/0.jpg")
    with pytest.warns(UserWarning, match="preview.jpg"):
        assert labels() == ["a", "b"]


@pytest.mark.parametrize("name", ["train", "test", "val"])
def test_a_class_may_have_the_name_of_a_split(name):
    pictures("car/0.jpg", f"{name}/0.jpg", f"{name}/batch2/0.jpg")
    assert labels() == ["car", name, name]


def test_a_split_may_hold_a_class_of_its_name():
    class_folders(Path("root"), ["train", "test"], ["car", "train"])
    assert labels() == labels(classes=["car", "train"]) == ["car"] * 3 + ["train"] * 3


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (["Testing", "Training"], ["class1", "class2"]),
        (["clean", "foggy"], ["cat", "dog"]),
        (["images"], ["cat", "dog"]),
        (["holdout", "train"], ["cat", "dog"]),
    ],
)
def test_folders_that_may_be_splits_are_classes_only_if_listed(outer, inner):
    class_folders(Path("root"), outer, inner)
    with pytest.raises(InputError, match="is a class, list all of them in `classes`"):
        read()
    assert labels(classes=outer) == [name for name in outer for _ in range(6)]


def test_numbered_batches_are_parts_of_a_class():
    class_folders(Path("root"), ["cat", "dog"], ["batch1", "batch2"])
    assert labels() == ["cat"] * 6 + ["dog"] * 6


@pytest.mark.parametrize("splits", [["."], ["test"], ["train", "val"]])
@pytest.mark.parametrize("pattern", ["{}", "class_{}", "{}-sign"])
def test_numbered_folders_need_their_order(pattern, splits):
    names = [pattern.format(number) for number in range(12)]
    pictures(*(f"{split}/{name}/0.jpg" for split in splits for name in names))
    with pytest.raises(InputError, match="ambiguous.*`classes`"):
        read()
    assert [path.parent.name for path, _ in read(classes=names).samples] == names


def test_padded_numbers_have_one_order():
    pictures(*(f"{number:02}/0.jpg" for number in range(12)))
    assert labels() == [f"{number:02}" for number in range(12)]


def test_training_or_its_checkpoint_settles_the_order():
    pictures(*(f"{split}/{name}/0.jpg" for split in ("train", "test") for name in NUMBERS))
    model = GaussianNoiseModule(nn.Sequential(nn.Flatten(), nn.Linear(48, 12)), sigma=0.1)
    trainer = Trainer(max_steps=1, accelerator="cpu", barebones=True)
    for evaluate in (trainer.validate, trainer.test):
        with pytest.raises(InputError, match="ambiguous"):
            evaluate(model, ImageFolderDataModule("root", size=4))
    trained, restored = (ImageFolderDataModule("root", size=4) for _ in range(2))
    trainer.fit(model, trained)
    trainer.save_checkpoint("last.ckpt")
    trainer.validate(model, ImageFolderDataModule("root", size=4), ckpt_path="last.ckpt", weights_only=True)
    Path("root/train").rename("gone")
    trainer.test(GaussianNoiseModule(model.network, 0.1), restored, ckpt_path="last.ckpt", weights_only=True)
    for images in (trained.split("test"), trainer.test_dataloaders.dataset):
        assert [path.parent.name for path, _ in images.samples] == sorted(NUMBERS)


@pytest.mark.parametrize(
    "settings", [{}, {"augmentation": "crop"}, {"mirror": True}, {"augmentation": "none", "mirror": True}]
)
def test_training_mirrors_only_when_asked(settings):
    ramp = np.tile(np.arange(0, 256, 8, dtype=np.uint8), (32, 1))
    for number in range(2):
        save(Image.fromarray(ramp), f"root/train/a/{number}.png")
    images = ImageFolderDataModule("root", **settings).split("train")
    rows = [images[0][0][0, 16] for _ in range(30)]
    assert any(row[8] > row[24] for row in rows) == ("mirror" in settings)
