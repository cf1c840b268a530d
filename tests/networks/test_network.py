import os
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.models import WeightsEnum, googlenet, resnet18, vision_transformer

from certgap.errors import InputError
from certgap.networks import Network, cifar_resnet, lenet

CIFAR, IMAGENET = [0.4914, 0.4822, 0.4465], ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
BODIES = {
    "lenet": lenet,
    "cifar_resnet20": lambda: cifar_resnet(20),
    "torchvision/resnet18": lambda: resnet18(num_classes=10),
}


@pytest.mark.parametrize(
    ("preset", "name", "entry", "prefix", "mean", "std"),
    [
        (None, "lenet", None, "", [0], [1]),
        ("cohen-mnist", "lenet", "state_dict", "1.", [0], [1]),
        ("cohen-cifar10", "cifar_resnet20", "state_dict", "1.", CIFAR, [0.2023, 0.1994, 0.2010]),
        ("cohen-imagenet", "torchvision/resnet18", "state_dict", "1.module.", *IMAGENET),
        ("smoothadv-early-cifar10", "cifar_resnet20", "state_dict", "1.", CIFAR, [1]),
        ("smoothadv-early-imagenet", "cifar_resnet20", "state_dict", "1.module.", IMAGENET[0], [1]),
        ("smoothadv-cifar10", "cifar_resnet20", "state_dict", "1.", CIFAR, [1]),
        ("smoothadv-imagenet", "cifar_resnet20", "state_dict", "1.module.", IMAGENET[0], [1]),
        ("macer", "cifar_resnet20", "net", "", [0], [1]),
        ("caa-mnist", "torchvision/resnet18", None, "model.", [0.1307], [0.3081]),
        ("caa-cifar10", "cifar_resnet20", None, "module.model.", CIFAR, [0.247, 0.243, 0.261]),
        ("caa-imagenet", "cifar_resnet20", None, "1.", *IMAGENET),
    ],
)
def test_a_foreign_checkpoint_gives_its_writers_logits(preset, name, entry, prefix, mean, std):
    body = BODIES[name]().eval()
    state = {prefix + key: value for key, value in body.state_dict().items()}
    torch.save({"epoch": 90, "arch": name, entry: state, "optimizer": {}} if entry else state, "theirs.pth.tar")
    images = torch.rand(2, 1 if name == "lenet" or preset == "caa-mnist" else 3, 28, 28)
    inputs = (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    expected = body(inputs.repeat(1, 3, 1, 1) if preset == "caa-mnist" else inputs)
    network = Network(name, classes=10, weights="theirs.pth.tar", preset=preset).eval()
    torch.testing.assert_close(network(images), expected)


def test_safetensors_and_the_published_key_names():
    body, images = lenet(), torch.rand(2, 1, 28, 28)
    save_file(body.state_dict(), "plain.safetensors")
    assert torch.equal(Network("lenet", weights="plain.safetensors")(images), body(images))
    assert [key for key in body.state_dict() if "weight" in key] == [
        f"{n}.weight" for n in ("conv1", "conv2", "fc1", "fc2")
    ]
    assert {"layer3.17.conv2.weight", "layer2.0.downsample.1.bias", "fc.bias"} < Network(
        "cifar_resnet110"
    ).body.state_dict().keys()


def test_pretrained_weights_bring_their_own_normalisation(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    network = Network("timm/test_vit.r160_in1k", pretrained=True)
    assert network.spec["mean"] == network.spec["std"] == [0.5] * 3
    Network(**network.spec).load_state_dict(network.state_dict())


def test_a_timm_transformer_is_rebuilt_at_its_size():
    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), "small.pt")
    network = Network("timm/test_vit", weights="small.pt", size=32)
    Network(**network.spec).load_state_dict(network.state_dict())


def test_a_torchvision_transformer_takes_the_size_of_its_weights(monkeypatch):
    build = vision_transformer.VisionTransformer
    slim = {"num_layers": 1, "num_heads": 1, "hidden_dim": 4, "mlp_dim": 4}
    monkeypatch.setattr(vision_transformer, "VisionTransformer", lambda **options: build(**options | slim))
    theirs, images = build(image_size=518, patch_size=14, **slim).eval(), torch.rand(1, 3, 518, 518)
    torch.nn.init.normal_(theirs.heads.head.weight)
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: theirs.state_dict())
    torch.save(theirs.state_dict(), "vit.pt")
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in IMAGENET)
    for settings in ({"pretrained": True}, {"weights": "vit.pt", "mean": IMAGENET[0], "std": IMAGENET[1]}):
        network = Network("torchvision/vit_h_14", **settings)
        rebuilt = Network(**network.spec).eval()
        rebuilt.load_state_dict(network.state_dict())
        torch.testing.assert_close(rebuilt(images), theirs((images - mean) / std))


def test_googlenet_loads_without_its_auxiliary_heads(monkeypatch):
    theirs, images = googlenet(init_weights=False, transform_input=True), torch.rand(2, 3, 64, 64)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in IMAGENET)
    for _ in range(30):  # settles batch norm, or the logits would not depend on the image
        with torch.no_grad():
            theirs(torch.randn(2, 3, 64, 64))
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: theirs.state_dict())
    torch.save(theirs.state_dict(), "googlenet.pt")
    for settings in ({"pretrained": True}, {"weights": "googlenet.pt", "mean": [0.5], "std": [0.5]}):
        logits = Network("torchvision/googlenet", **settings).eval()(images)
        torch.testing.assert_close(logits, theirs.eval()((images - mean) / std), atol=1e-4, rtol=0)
    assert not torch.allclose(
        Network("torchvision/googlenet", weights="googlenet.pt").eval()(images), logits, atol=1e-3
    )


class Payload:
    def __init__(self, call, argument):
        self.call = call, (argument,)

    def __reduce__(self):
        return self.call


def test_bad_files_are_refused():
    torch.save(lenet().state_dict(), "good.pt")
    torch.save({"student": lenet().state_dict(), "teacher": lenet().state_dict()}, "two.pt")
    torch.save({"weights": Payload(os.mkdir, "ran")}, "code.pt")
    torch.save({"state_dict": lenet().state_dict(), "note": Payload(Path.touch, Path("ran"))}, "method.pt")
    torch.save({"state_dict": lenet().state_dict(), "note": Payload(exec, "open('ran', 'w')")}, "exec.pt")
    torch.save(lenet(), "whole.pt")
    Path("cut.pt").write_bytes(Path("good.pt").read_bytes()[:5000])
    for settings, cause in [
        ({"name": "lenet5", "weights": "good.pt"}, "missing keys .*unexpected keys"),
        ({"classes": 3, "weights": "good.pt"}, r"fc2.weight is \[10, 500\], not \[3, 500\]"),
        ({"weights": "two.pt"}, "no state dict .*student, teacher"),
        ({"weights": "good.pt", "preset": "macer"}, "no state dict under 'net'"),
        ({"size": 32}, "not built for a `size`"),
        ({"name": "timm/resnet18", "size": 32}, "not built for a `size`"),
        ({"name": "torchvision/resnet18", "size": 32}, "not built for a `size`"),
        ({"name": "torchvision/vit_b_16", "size": 33}, "cannot be built for size 33"),
        ({"name": "torchvision/vit_h_14", "size": 224, "pretrained": True}, "size 518, not 224"),
        ({"weights": "cut.pt"}, "truncated"),
        ({"weights": "code.pt"}, "could run code"),
        ({"weights": "method.pt"}, "could run code"),
        ({"weights": "exec.pt"}, "could run code"),
        ({"weights": "whole.pt"}, r"state_dict\(\) alone"),
        ({"weights": "none.pt"}, "does not exist"),
        ({"name": "resnet_18"}, "unknown model name .*resnet18"),
        ({"name": "resnet18.no_such_tag"}, "unknown model name"),
    ]:
        with pytest.raises(InputError, match=cause):
            Network(**{"name": "lenet"} | settings)
    assert not Path("ran").exists()
