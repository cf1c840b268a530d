import copy
import json
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from certgap.callbacks import CertifyAttackCallback
from certgap.certification import Smoothing
from certgap.errors import InputError
from certgap.lightning_modules import DenoiserModule, GaussianNoiseModule
from certgap.networks import Denoised, Denoiser, DiffusionDenoiser, Network, lenet5
from tests.lightning_modules.test_training import QUIET, UNSAVED, NoiseByStep, build, loaders
from tests.oracles import dataset, linear

CHEAP = ["--evaluation.images=1", "--evaluation.certifier=Smoothing", "--evaluation.certifier.samples=20"]
CHEAP += ["--evaluation.certifier.selection_samples=4", "--evaluation.attacks={}"]


def module():
    return DenoiserModule(build(GaussianNoiseModule).network, 0.1, warmup=0.3)


def test_only_the_denoiser_changes_and_a_resumed_training_ends_the_same():
    classifier = build(GaussianNoiseModule).network
    whole, resumed = DenoiserModule(classifier, 0.1, warmup=0.3).train(), module()
    before = copy.deepcopy(whole.network)
    keep = ModelCheckpoint("kept", "{epoch}", monitor=whole.monitor, mode="max", save_top_k=-1)
    Trainer(max_epochs=4, callbacks=[keep, NoiseByStep()], **QUIET).fit(whole, *loaders())
    for frozen in (classifier, whole.network.classifier):
        torch.testing.assert_close(frozen.state_dict(), before.classifier.state_dict(), rtol=0, atol=0)
    assert classifier.training and all(parameter.requires_grad for parameter in classifier.parameters())
    assert not torch.equal(whole.network.denoiser.head.weight, before.denoiser.head.weight)
    trainer = Trainer(max_epochs=4, callbacks=[NoiseByStep()], **UNSAVED)
    trainer.fit(resumed, *loaders(), ckpt_path="kept/epoch=0.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert DenoiserModule.load_from_checkpoint("kept/epoch=3.ckpt", network=classifier).hparams == whole.hparams


class Saving(DenoiserModule):
    def on_train_end(self):
        torch.save(self.network.state_dict(), f"rank-{self.global_rank}.pt")


def test_two_processes_train_one_denoiser_through_both_stages():
    model = Saving(Denoised(Denoiser(width=4, stride=1), linear()), 0.1, warmup=0.5)
    before = model.network.denoiser.head.weight.clone()
    Trainer(max_epochs=2, devices=2, strategy="ddp_fork", **UNSAVED).fit(model, *loaders())
    first, second = (torch.load(f"rank-{rank}.pt")["denoiser.head.weight"] for rank in (0, 1))
    assert torch.equal(first, second) and not torch.equal(first, before)


@pytest.mark.parametrize("warmup", [0.0, 1.0])
def test_either_stage_mends_a_classifier_that_fails_under_noise(warmup):
    """It reads one pixel, though all sixteen show the class."""
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    classifier[1].weight.data.zero_()[1, 0], classifier[1].bias.data = 20, torch.tensor([10.0, 0])
    labels = torch.arange(512) % 2
    images = (0.3 + 0.4 * labels).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)
    model = DenoiserModule(Denoised(Denoiser(), classifier), 0.4, warmup=warmup)
    Trainer(max_epochs=4, **UNSAVED).fit(model, DataLoader(torch.utils.data.TensorDataset(images, labels), 32))
    noisy = images + 0.4 * torch.randn(images.shape)
    plain, denoised = ((network.eval()(noisy).argmax(1) == labels).float().mean() for network in (classifier, model))
    assert plain < 0.75 and denoised > 0.9


@pytest.mark.parametrize(("shape", "stride"), [((3, 7, 10), 4), ((1, 1, 1), 2), ((2, 6, 6), 1)])
def test_a_denoiser_returns_images_of_the_same_shape(shape, stride):
    clean = Denoiser(shape[0], stride=stride)(5 * torch.randn(2, *shape))
    assert clean.shape == (2, *shape) and clean.min() >= 0 and clean.max() <= 1


def test_the_command_line_trains_a_denoiser_and_certifies_with_its_sigma(cli, refused, mnist_root):
    torch.save((classifier := lenet5()).state_dict(), "clean.pt")
    data = ["--data=MNISTDataModule", f"--data.root={mnist_root}"]
    model = ["--model=DenoiserModule", "--model.sigma=0.3", "--model.network=Network", "--model.network.name=lenet5"]
    assert "the classifier is untrained" in refused("fit", *model, *data)
    model.append("--model.network.weights=clean.pt")
    assert "the denoiser is untrained" in refused("test", *model, *data)
    cli("fit", *model, *data, "--trainer.max_epochs=1")
    Path("clean.pt").unlink()
    loaded = DenoiserModule.load_from_checkpoint(path := next(Path().rglob("last.ckpt")))
    torch.testing.assert_close(loaded.network.classifier.body.state_dict(), classifier.state_dict(), rtol=0, atol=0)
    assert "the denoiser is for" not in cli("test", f"--ckpt_path={path}", *data, *CHEAP)
    assert '"sigma": 0.3' in next(Path().rglob("run.json")).read_text()


def diffusion_folder(prediction="epsilon"):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    DDPMPipeline(unet, scheduler := DDPMScheduler(prediction_type=prediction)).save_pretrained("diffusion")
    return unet, scheduler


@pytest.mark.parametrize(
    ("sigma", "step", "prediction"), [(0.25, 145, "epsilon"), (0.5, 259, "v_prediction"), (1.0, 396, "sample")]
)
def test_one_step_of_diffusion_is_the_schedulers_estimate(sigma, step, prediction):
    unet, scheduler = diffusion_folder(prediction)
    noisy = (torch.rand(2, 1, 4, 4) + sigma * torch.randn(2, 1, 4, 4)).requires_grad_()
    z = scheduler.alphas_cumprod[step].sqrt() * (2 * noisy - 1)
    expected = (scheduler.step(unet(z, step).sample, step, z).pred_original_sample + 1) / 2
    torch.testing.assert_close(found := DiffusionDenoiser("diffusion", sigma)(noisy), expected)
    torch.testing.assert_close(*(torch.autograd.grad(clean.sum(), noisy) for clean in (found, expected)))


def test_a_diffusion_model_brings_its_sigma_and_another_one_is_remarked_on(cli, capsys, mnist_root):
    diffusion_folder()
    model = DenoiserModule(Denoised(DiffusionDenoiser("diffusion", 0.25), linear()))
    assert model.certifier().sigma == model.hparams.sigma == 0.25
    callback = CertifyAttackCallback(certifier=Smoothing(samples=20, sigma=0.5), images=1, attacks={})
    Trainer(callbacks=[callback], **UNSAVED).test(model, DataLoader(dataset()), verbose=False)
    assert "the denoiser is for sigma = 0.25. At 0.5" in capsys.readouterr().out

    torch.save(lenet5().state_dict(), "clean.pt")
    parts = {
        "denoiser": {"class_path": "DiffusionDenoiser", "init_args": {"name": "diffusion", "sigma": 0.25}},
        "classifier": {"class_path": "Network", "init_args": {"name": "lenet5", "weights": "clean.pt"}},
    }
    network = json.dumps({"class_path": "Denoised", "init_args": parts})
    data = ["--data=MNISTDataModule", f"--data.root={mnist_root}"]
    cli("test", "--model=DenoiserModule", f"--model.network={network}", *data, *CHEAP, "--evaluation.output_dir=run")
    assert all(text in Path("run/run.json").read_text() for text in ('"sigma": 0.25', "clean.pt"))


def test_bad_denoisers_are_refused():
    diffusion_folder()
    for make, message in [
        (lambda: DiffusionDenoiser("diffusion", 1000), "removes noise up to"),
        (lambda: DiffusionDenoiser(".", 0.25), "cannot be loaded as a diffusion model"),
        (lambda: DenoiserModule(Network("lenet5")), "give the `sigma`"),
        (lambda: DenoiserModule(linear(), 0.5), "does not show its channels"),
        (lambda: Denoiser(width=0), "width must be"),
        (
            lambda: Trainer(**UNSAVED).fit(DenoiserModule(Denoised(nn.Identity(), linear()), 1), *loaders()),
            "no weights",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            make()
