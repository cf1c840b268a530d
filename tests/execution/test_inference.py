import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from certgap.errors import InputError
from certgap.execution.cpu import fast_layers, fourier, pooling, winograd
from certgap.execution.inference import speed_up
from certgap.execution.layers import channels_last
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import profile
from certgap.execution.training import for_training
from certgap.networks import Network, lenet
from tests.oracles import linear


def with_statistics(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.running_var, layer.weight.data):
                values.uniform_(0.5, 1.5)
            layer.running_mean.normal_(std=0.1)
    return network.eval()


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 4, 3), nn.Linear(4 * 13 * 13, 10)

    def forward(self, x):
        return self.fc(F.max_pool2d(F.relu(self.conv(x)), 2).view(x.size(0), -1))


DIGIT_NETWORKS = [
    (lambda: Network("lenet5"), (1, 28, 28)),
    (lambda: Network("lenet"), (1, 28, 28)),
    (Handwritten, (1, 28, 28)),
    (lambda: Network("torchvision/resnet18", 10, channels=1), (1, 28, 28)),
]


@pytest.mark.parametrize("slow_matmul", [False, True])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        *DIGIT_NETWORKS,
        (lambda: Network("cifar_resnet20"), (3, 32, 24)),
        (lambda: Network("timm/mobilenetv3_small_050", 10), (3, 32, 32)),
    ],
    ids=["lenet5", "lenet", "handwritten", "resnet18", "resnet20", "mobilenet"],
)
def test_rewrites_apply_and_keep_logits_and_gradients(make, shape, slow_matmul, monkeypatch):
    monkeypatch.setattr("certgap.execution.cpu.rewrite.has_slow_matmul", lambda: slow_matmul)
    network = with_statistics(make())
    fast = speed_up(frozen_copy(network), torch.randn(4, *shape))
    assert fast.method == "matmuls"
    assert not any(node.target is F.batch_norm for node in fast.module.graph.nodes)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fast.module.modules())
    images = torch.randn(3, *shape, requires_grad=True)
    logits = [forward(images) for forward in (fast.forward, network)]
    gradients = [torch.autograd.grad(values[:, 1].sum(), images)[0] for values in logits]
    assert (logits[0] - logits[1]).abs().max() < 2e-5 * logits[1].abs().max()
    with torch.no_grad():  # which takes the fused kernels
        assert (fast.forward(images.detach()) - logits[1]).abs().max() < 2e-5 * logits[1].abs().max()
    assert (gradients[0] - gradients[1]).norm() < 1e-2 * gradients[1].norm()


@pytest.mark.parametrize(
    ("slow_matmul", "bf16", "kinds"),
    [(False, False, "ThinConv FourierConv"), (True, False, "FusedConv PackedLinear"), (True, True, "FourierConv")],
)
def test_lenet_gets_the_layers_that_suit_the_processor(slow_matmul, bf16, kinds, monkeypatch):
    monkeypatch.setattr("certgap.execution.cpu.rewrite.has_slow_matmul", lambda: slow_matmul)
    monkeypatch.setattr("certgap.execution.cpu.rewrite.has_matrix_unit", lambda: False)
    fast = speed_up(frozen_copy(lenet()), torch.randn(4, 1, 28, 28), half=bf16)
    assert {type(layer).__name__ for layer in fast.module.modules()} >= set(kinds.split())


@pytest.mark.parametrize("size", [(2, 2), (8, 14)])
def test_the_stem_pooling_equals_pytorchs(size):
    images = torch.randn(2, 3, *size)
    images[0, 0, 1, 1] = torch.nan
    torch.testing.assert_close(pooling.StemMaxPool()(images), F.max_pool2d(images, 3, 2, 1), equal_nan=True)


@pytest.mark.parametrize(
    ("pool", "side", "kind"),
    [
        (nn.MaxPool2d(2, ceil_mode=True), 8, pooling.PairMaxPool),
        (nn.MaxPool2d(2, ceil_mode=True), 7, nn.MaxPool2d),
        (nn.MaxPool2d(3, 2, 1), 8, pooling.StemMaxPool),
        (nn.MaxPool2d(3, 2, 1), 7, nn.MaxPool2d),
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), 8, nn.MaxPool2d),
    ],
)
def test_a_pooling_is_replaced_only_where_it_halves_the_map(pool, side, kind):
    fast = speed_up(nn.Sequential(pool, nn.Flatten()), torch.randn(4, 2, side, side))
    assert fast.method == "matmuls" and kind in map(type, fast.module.modules())


@pytest.mark.parametrize(("kernel", "padding"), [(4, 1), (6, 0), (7, 6)])
def test_the_fourier_convolution_takes_any_kernel(kernel, padding):
    conv, images = nn.Conv2d(3, 4, kernel, padding=padding), torch.randn(2, 3, 9, 12)
    torch.testing.assert_close(fourier.FourierConv(conv, 9, 12)(images), conv(images), rtol=0, atol=2e-5)


@pytest.mark.parametrize("size", [(12, 12), (7, 19)])
@pytest.mark.parametrize(("kernel", "padding"), [(3, 0), (3, 1), (5, 0), (5, 2)])
@pytest.mark.parametrize(
    ("stand_in", "channels"),
    [(winograd.TiledConv, 3), (winograd.SmallMapConv, 3), (fourier.FourierConv, 3), (fast_layers.ThinConv, 1)],
)
def test_stand_ins_equal_the_convolution(stand_in, channels, kernel, padding, size):
    conv, images = nn.Conv2d(channels, 4, kernel, padding=padding), torch.randn(2, channels, *size, requires_grad=True)
    ours, theirs = (
        stand_in(conv, *size * (stand_in in (winograd.SmallMapConv, fourier.FourierConv)))(images),
        conv(images),
    )
    weights, inputs = torch.randn_like(theirs), (images, *conv.parameters())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, inputs, weights) for out in (ours, theirs)), rtol=0, atol=5e-4
    )


class Residual(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c, self.wiring = *(nn.Conv2d(2, 2, 3, padding=1) for _ in range(3)), wiring

    def forward(self, x):
        return self.wiring(self, x, self.a(x)).flatten(1)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda n, x, y: (n.c(n.b(y)) + y).relu(),
        lambda n, x, y: n.b(x) + y,
        lambda n, x, y: n.b(y) + x,
        lambda n, x, y: n.b(y) + y,
        lambda n, x, y: (n.b(x) + y) * y,
        lambda n, x, y: (n.b(x) + y) * n.c(y),
        lambda n, x, y: y.flatten(1) * (n.b(x) + y).flatten(1),
        lambda n, x, y: n.b(x) + y.mean((2, 3), keepdim=True),
    ],
)
@torch.no_grad()
def test_a_fused_sum_overwrites_nothing_that_is_still_needed(wiring):
    network, images = Residual(wiring), channels_last(torch.randn(4, 2, 6, 6))
    fast, before = speed_up(frozen_copy(network), images), images.clone()
    assert fast.method == "matmuls"
    torch.testing.assert_close(fast.forward(images), network(before))
    assert torch.equal(images, before)
    torch.testing.assert_close(copy.deepcopy(fast).forward(images), network(before))


@pytest.mark.parametrize(
    "network",
    [
        Residual(lambda n, x, y: n.b((x + 9).sqrt()).relu()),
        Residual(lambda n, x, y: (n.b(y) + n.c((x + 9).log())).relu()),
        nn.Sequential(nn.LPPool2d(3, 2), nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Flatten()),
    ],
)
@torch.no_grad()
def test_a_fused_relu_hides_no_nan(network):
    fast = speed_up(frozen_copy(network), torch.rand(4, 2, 6, 6))
    assert fast.method == "matmuls"
    assert fast.forward(torch.full((1, 2, 6, 6), -10.0)).isnan().all()


def test_the_training_rewrite_trains_the_original_weights():
    network, images = lenet(), torch.randn(5, 1, 28, 28)
    twin = copy.deepcopy(network)
    speed_up(network, images, frozen=False).forward(images).square().sum().backward()
    twin(images).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in n.parameters()] for n in (network, twin)), rtol=1e-3, atol=1e-4)


def test_the_training_rewrite_works_under_autocast():
    network, images, labels = lenet(), torch.randn(32, 1, 28, 28, requires_grad=True), torch.arange(32) % 10
    fast, inputs = for_training(network, images[:4].detach(), half=True), (images, *network.parameters())
    with torch.autocast("cpu"):
        loss = F.cross_entropy(fast(images), labels)
    exact = torch.autograd.grad(F.cross_entropy(network(images), labels), inputs)
    for ours, theirs in zip(torch.autograd.grad(loss, inputs), exact, strict=True):
        assert ours.dtype == torch.float32 and F.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.97


@pytest.mark.parametrize(
    ("norm", "passes"), [(nn.Identity(), 3), (nn.BatchNorm1d(10), 1), (spectral_norm(nn.Linear(10, 10)), 1)]
)
def test_a_batch_runs_in_pieces_only_where_the_gradient_is_the_same(norm, passes, monkeypatch):
    monkeypatch.setattr("certgap.execution.training.PIECE_BYTES", 0)
    network, images, seen = nn.Sequential(lenet(), norm).eval(), torch.randn(40, 1, 28, 28), []
    twin, fast = copy.deepcopy(network).train(), for_training(network, images[:4], half=False)
    network.train()[0].fc2.register_forward_hook(lambda *_: seen.append(1))
    for forward in (fast, twin):
        F.cross_entropy(forward(images), torch.arange(40) % 10).backward()
    assert len(seen) == passes
    torch.testing.assert_close(*([p.grad for p in n.parameters()] for n in (network, twin)), rtol=1e-3, atol=1e-4)


def test_layers_that_work_in_place_can_be_trained(monkeypatch):
    monkeypatch.setattr("certgap.execution.training.PIECE_BYTES", 0)
    layers = [nn.ReLU(inplace=True), nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True), nn.Flatten()]
    network, images = nn.Sequential(*layers), torch.randn(40, 2, 6, 6)
    losses = [forward(images.clone()).sum() for forward in (for_training(network, images[:4], half=False), network)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, network[1].weight) for loss in losses), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(1, 4, 3, bias=False), nn.ReLU(inplace=True)],
        [nn.Conv2d(1, 4, 3, padding=4), nn.MaxPool2d(2)],
        [nn.Conv2d(1, 4, 3), nn.Upsample(scale_factor=2), nn.MaxPool2d(2)],
    ],
    ids=["in place", "ties in the padding", "ties everywhere"],
)
def test_unusual_layers_keep_their_gradients(layers, monkeypatch):
    monkeypatch.setattr("certgap.execution.cpu.rewrite.has_slow_matmul", lambda: False)
    network, images = nn.Sequential(*layers, nn.Flatten()), torch.randn(4, 1, 8, 8)
    losses = [forward(images).square().sum() for forward in (for_training(network, images, half=False), network)]
    ours, theirs = (torch.autograd.grad(loss, list(network.parameters())) for loss in losses)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)


def test_a_wrong_rewrite_gives_way(monkeypatch):
    monkeypatch.setattr(pooling.PairMaxPool, "forward", lambda self, x: F.avg_pool2d(x, 2))
    assert speed_up(frozen_copy(lenet()), torch.randn(4, 1, 28, 28)).method == "channels_last"


def test_code_that_cannot_be_traced_or_take_channels_last_runs_as_it_is():
    class Branching(Handwritten):
        def forward(self, x):
            return super().forward(x) if x.sum() > -1e9 else x

    network, images = Branching(), torch.randn(4, 1, 28, 28)
    fast = speed_up(frozen_copy(network), images)
    assert fast.method == "plain" and not fast.traced
    assert torch.equal(fast.forward(images), network(images))


class Wrapped(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.inner, self.after = linear(), after

    def forward(self, x):
        return self.after(self.inner(x))


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (lambda z: (z, z), "tuple"),
        (lambda z: z[:, :1], "2 or more classes"),
        (lambda z: z + torch.randn_like(z), "random in eval mode"),
        (lambda z: z - z.mean(0), "rest of its batch"),
        (lambda z: z / 0, "non-finite"),
        (lambda z: z @ torch.ones(3, 3), "cannot read images of shape"),
    ],
)
def test_a_network_that_is_no_classifier_is_refused(after, cause):
    with pytest.raises(InputError, match=cause):
        profile(frozen_copy(Wrapped(after)), torch.rand(4, 1, 4, 4))


@pytest.mark.parametrize(
    ("layer", "light"),
    [(nn.Conv2d(4, 4, 3, groups=2), False), (nn.Conv2d(4, 4, 3, groups=4), True), (nn.LayerNorm(5), True)],
)
def test_networks_on_which_bf16_saves_less_are_known(layer, light):
    assert profile(nn.Sequential(layer, nn.Flatten()), torch.rand(4, 4, 5, 5)).light == light


def test_lower_precision_is_switched_off_and_back_on():
    before = torch.backends.cudnn.conv.fp32_precision
    with torch.autocast("cpu"), true_float32(torch.device("cpu")):
        assert linear()(torch.rand(1, 16)).dtype == torch.float32
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before
