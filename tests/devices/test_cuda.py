"""What only a real card can show."""

import copy
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from certgap.certification import Crown, IntervalBounds, Job, Smoothing
from certgap.errors import InputError
from certgap.evaluation.randomness import borrowed_generators
from certgap.execution.cuda import graphs
from certgap.execution.cuda.layers import CudnnConv
from certgap.execution.training import for_training
from certgap.lightning_modules import GaussianNoiseModule
from certgap.networks import Network, Normalize
from tests.devices.test_any_device import METHODS
from tests.execution.test_inference import with_statistics

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def wide():
    """Enough channels for cuDNN to use TF32."""
    layers = [nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4, 10))


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_refuses_no_network_and_stops_no_rewrite(tf32):
    network, images = wide().eval(), torch.rand(4, 32, 6, 6)
    for certifier in (IntervalBounds(), Crown()):
        expected, found = (certifier.certify(network.to(d), images.to(d)).radius for d in ("cpu", CUDA))
        torch.testing.assert_close(found, expected, rtol=5e-3, atol=0)
    assert for_training(network, images.to(CUDA), half=False).__self__.traced


@torch.no_grad()
def test_float32_is_not_tf32(tf32):
    network, images = with_statistics(Network("cifar_resnet20")).to(CUDA), torch.rand(256, 3, 32, 32, device=CUDA)
    model = Smoothing(sigma=0.5, precision="float32").bind(network, Job(images[:4], 4))
    truth = copy.deepcopy(network).double()(images.double())
    with model.running():
        ours = model.voter.sampler.network.forward(images)
    assert (ours - truth).norm() < 2e-6 * truth.norm() < (network(images) - truth).norm()


@torch.no_grad()
def test_a_fused_relu_keeps_the_nan_of_an_overflow():
    layer = CudnnConv(nn.Conv2d(16, 16, 3).to(CUDA).half(), relu=True, run=4, frozen=True)
    assert layer(torch.full((2, 16, 8, 8), torch.inf, device=CUDA).half()).isnan().all()


def test_a_compiled_network_gives_float32s_votes(monkeypatch):
    monkeypatch.setattr("certgap.execution.cuda.compiler.LEAST_TRAFFIC", 0)
    layers = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.SiLU(), nn.Flatten(), nn.Linear(128, 3)]
    network, images, votes = (
        nn.Sequential(Normalize([0.5], [0.2]), *layers).to(CUDA),
        torch.rand(2, 1, 8, 8).to(CUDA),
        [],
    )
    for precision in ("float32", "screened"):
        model = Smoothing(sigma=0.5, precision=precision).bind(network, Job(images, 2))
        with model.running():
            votes.append(model.voter.count_votes(images, 50_000, seed=0))
    assert model.execution["compiled"] == "yes" and model.voter.screen and torch.equal(*votes)


class NormalisesInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 256, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(256, 2)

    def forward(self, x):
        return self.head(self.body(x.sub_(0.5).div_(0.25)))


@pytest.mark.parametrize("precision", ["float32", "screened"])
def test_a_real_lack_of_memory_is_survived_with_the_same_radius(precision):
    network, images = NormalisesInPlace().to(CUDA), torch.rand(1, 1, 32, 32, device=CUDA)
    with torch.no_grad():
        logits = network(images + torch.randn(200, 1, 32, 32, device=CUDA) / 2)
        network.head.bias[1] += (logits[:, 0] - logits[:, 1]).quantile(0.1)
    certifier = Smoothing(20_000, sigma=0.5, precision=precision)
    expected = certifier.certify(network, images, seed=0)
    torch.cuda.empty_cache()
    errors = torch.cuda.memory_stats()["num_ooms"]
    room = torch.cuda.memory_reserved() + (200 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        found = certifier.certify(network, images, seed=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > errors and 0.4 < expected.radius < 0.9
    assert (found.votes - expected.votes).abs().max() <= 1


def test_the_cards_generator_is_seeded_and_restored():
    before, draws = torch.cuda.get_rng_state(), []
    for seed in (1, 1, 2):
        with borrowed_generators(CUDA, seed):
            draws.append(torch.rand(1, device=CUDA).item())
    assert draws[0] == draws[1] != draws[2] and torch.equal(torch.cuda.get_rng_state(), before)


class Meddles(Callback):
    """Changes what a graph would have frozen."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 14:
            module.network[0].requires_grad_(False)
            module.network[1].momentum = 0.5
        if trainer.global_step == 19:
            module.sigma = np.float32(2)


class Penalises(Callback):
    def on_before_backward(self, trainer, module, loss):
        loss += 0.1 * module.network[-1].weight.abs().sum()


def fitted(method, network, callbacks=(), **settings):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.rand(100, 32, 6, 6), torch.randint(10, (100,))), 8)
    module = METHODS[method](copy.deepcopy(network), optimizer=partial(torch.optim.SGD, lr=0.003))
    Trainer(devices=1, max_steps=24, callbacks=[Meddles(), *callbacks], **QUIET, **settings).fit(module, loader)
    return torch.cat([value.flatten().float() for value in module.network.state_dict().values()])


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in METHODS),
        ("gaussian", {"callbacks": [Penalises()]}),
        ("gaussian", {"precision": "bf16-mixed"}),
        ("gaussian", {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
    ],
)
def test_a_graph_trains_as_plain_steps_do(method, settings, monkeypatch):
    network, replays, replay = wide(), [], graphs._Graph.replay
    monkeypatch.setattr(
        graphs._Graph, "replay", lambda *inputs, direct: replays.append(direct) or replay(*inputs, direct)
    )
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        found = fitted(method, network, **settings)
        assert len(replays) >= 6 and set(replays) == {"callbacks" not in settings}
        monkeypatch.setattr(graphs, "PATIENCE", 1000)
        torch.testing.assert_close(found, fitted(method, network, **settings), rtol=1e-3, atol=2e-5)


def test_a_network_that_waits_for_the_host_trains_without_a_graph():
    network = wide()
    network[1].momentum = None  # which makes batch norm read its counter
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert fitted("gaussian", network).isfinite().all()


def test_broken_weights_are_never_saved():
    module = GaussianNoiseModule(wide(), 0.5, optimizer=partial(torch.optim.SGD, lr=1e20))
    loader = DataLoader(TensorDataset(torch.rand(80, 32, 6, 6), torch.randint(10, (80,))), 8)
    with pytest.raises(InputError, match="not finite"):
        Trainer(devices=1, max_epochs=1, **QUIET | {"enable_checkpointing": True}).fit(module, loader)
    assert not list(Path().rglob("*.ckpt"))


def test_fit_and_test_run_over_nccl(mnist_root):
    cards = min(torch.cuda.device_count(), 2)
    common = ["--config=mnist-lenet5-0.5", f"--data.root={mnist_root}", f"--trainer.devices={cards}"]
    strategy = {"class_path": "DDPStrategy", "init_args": {"process_group_backend": "nccl"}}
    common += [f"--trainer.strategy={json.dumps(strategy)}"]

    def run(command, *options):
        done = subprocess.run(
            [sys.executable, "-m", "certgap", command, *common, *options], capture_output=True, timeout=100
        )
        assert done.returncode == 0 and b"without a CUDA graph" not in done.stderr, done.stderr.decode()[-3000:]

    run("fit", "--trainer.max_epochs=20", "--data.batch_size=16")
    run(
        "test", f"--ckpt_path={next(Path().rglob('last.ckpt'))}", "--evaluation.images=8", "--evaluation.output_dir=out"
    )
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["environments"][0]["device"] == "cuda"
    assert summary["metrics"]["accuracy"] > 0.5 and summary["metrics"]["attacks"]["caa_plus"]["success"] > 0.5
