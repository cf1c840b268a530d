import shutil
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import transformers
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from certgap.attacks import CAAPlus
from certgap.callbacks import CertifyAttackCallback
from certgap.certification import Smoothing
from certgap.errors import InputError
from certgap.execution.inference import speed_up
from certgap.execution.modes import frozen_copy
from certgap.lightning_modules import DenoiserModule, GaussianNoiseModule, SmoothAdvModule
from certgap.networks import Denoised, Denoiser, Network
from certgap.runs.identity import hash_code
from tests.lightning_modules.test_training import UNSAVED, loaders
from tests.oracles import dataset, linear

AS_THEY_ARE = {"do_resize": False, "do_center_crop": False}


def saved(processor):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, initializer_range=0.5, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained("vit")
    processor.save_pretrained("vit")
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.3, 0.1]}),
        ("MobileViT", {}),  # reverses the channels, and does not normalise
        ("EfficientNet", {"include_top": True}),  # divides by the std twice
    ],
)
def test_a_folder_gives_the_logits_of_its_own_processor_and_is_rebuilt_without_it(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings, **AS_THEY_ARE)
    model, pixels = saved(processor), torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    network = Network("hf/./vit", pretrained=True).eval()
    logits, identity = network(pixels / 255), hash_code(network)
    torch.testing.assert_close(logits, model(**processor(pixels, return_tensors="pt")).logits, rtol=0, atol=1e-3)
    assert network.loaded and identity == hash_code(Network("hf/./vit", pretrained=True).eval())
    shutil.rmtree("vit")
    rebuilt = Network(**network.spec).eval()
    rebuilt.load_state_dict(network.state_dict())
    assert torch.equal(rebuilt(pixels / 255), logits)


def test_other_classes_sizes_and_folders():
    saved(transformers.ViTImageProcessor())
    other = Network("hf/vit", pretrained=True, classes=5, size=12)
    assert other(torch.rand(2, 3, 12, 12)).shape == (2, 5) and not other.loaded
    assert Network("hf/vit", pretrained=True, resize=8)(torch.rand(2, 1, 3, 3)).shape == (2, 3)
    with pytest.raises(InputError, match="cannot read images of shape"):
        frozen = frozen_copy(Network("hf/vit", pretrained=True))
        speed_up(frozen, torch.rand(2, 3, 12, 12))
    with pytest.raises(InputError, match="cannot be loaded as a Hugging Face image classifier"):
        Network("hf/.", pretrained=True)


class Boxed(nn.Module):
    def __init__(self, box=SimpleNamespace):
        super().__init__()
        self.inner, self.box = linear(), box

    def forward(self, images):
        return self.box(logits=self.inner(images))


@pytest.mark.parametrize("box", [SimpleNamespace, namedtuple("Output", "logits")])
def test_an_output_with_logits_is_certified_and_attacked_as_its_logits_are(box):
    def results(network):
        attacks = {"it": CAAPlus(effort=0.2)}
        callback = CertifyAttackCallback(certifier=Smoothing(samples=200), attacks=attacks, images=2, judge_samples=200)
        trainer = Trainer(callbacks=[callback], default_root_dir=type(network).__name__, **UNSAVED)
        trainer.test(GaussianNoiseModule(network, 0.25), DataLoader(dataset()), verbose=False)
        return [(record.radius, record.attacks["it"].distance) for record in callback.result.records]

    assert results(network := Boxed(box)) == results(linear())
    assert speed_up(frozen_copy(network), torch.rand(2, 1, 4, 4)).traced
    assert isinstance(network(torch.rand(2, 1, 4, 4)), box)


@pytest.mark.parametrize("kind", [GaussianNoiseModule, SmoothAdvModule, DenoiserModule])
def test_an_output_with_logits_trains_as_its_logits_do(kind):
    def trained(network):
        torch.manual_seed(0)
        module = kind(Denoised(Denoiser(width=2, stride=1), network) if kind is DenoiserModule else network, 0.25)
        Trainer(max_epochs=1, **UNSAVED).fit(module, *loaders())
        return list(module.parameters())

    torch.testing.assert_close(trained(network := Boxed()), trained(linear()), rtol=0, atol=1e-4)
    assert isinstance(network(torch.rand(2, 1, 4, 4)), SimpleNamespace)
