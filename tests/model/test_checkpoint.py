import json

import pytest
import torch
from torch import nn

import psgcnet
from psgcnet.errors import InputError, NetworkError
from psgcnet.model import checkpoint
from psgcnet.model.checkpoint import load_backbone, load_checkpoint, save_checkpoint
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet


@pytest.mark.parametrize("name", ["sheep.pth", "sheep.onnx"])
def test_format_version_1_gives_recorded_count(v1_model_directory, name):
    counter = psgcnet.load(v1_model_directory / name, "cpu")
    assert counter(v1_model_directory / "field.png").count == pytest.approx(19.91, abs=0.01)

    sidecar_path = v1_model_directory / "sheep.json"
    sidecar_metadata = Metadata.from_dict(json.loads(sidecar_path.read_text()), sidecar_path)
    metadata = counter.runner.metadata
    assert metadata.architecture == sidecar_metadata.architecture
    assert metadata.training["settings"]["crop"] == 128
    assert metadata.validation["mae"] == pytest.approx(2.84, abs=0.01)


def test_training_state_is_stored_under_progress_key(v1_model_directory, tmp_path):
    original = load_checkpoint(v1_model_directory / "sheep.pth")
    save_checkpoint(tmp_path / "last.pth", original._replace(training_state={"step": 7}))
    assert torch.load(tmp_path / "last.pth", weights_only=True)["progress"] == {"step": 7}

    loaded = load_checkpoint(tmp_path / "last.pth")
    assert loaded.training_state == {"step": 7}
    assert loaded.metadata == original.metadata
    torch.testing.assert_close(loaded.network.state_dict(), original.network.state_dict())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": "other"}, "not a psgcnet model"),
        ({"format_version": 3}, "format version 3.*upgrade"),
        ({"format_version": "1"}, "invalid metadata .format_version = '1'"),
        ({"training": None}, "invalid metadata .training = None"),
        ({"architecture": {"context": "128"}}, "architecture.context = '128'"),
        ({"preprocessing": {"gamma": 2}}, "preprocessing.gamma = 2"),
        ({"architecture": {"backbone": "lenet"}}, "unsupported architecture.*lenet"),
        ({"weights": {}}, "state_dict does not match architecture.*mobilenet.*Missing key"),
        ({"weights": None}, "state_dict does not match architecture.*NoneType"),
    ],
)
def test_invalid_checkpoint_raises_input_error(v1_model_directory, tmp_path, overrides, message):
    content = torch.load(v1_model_directory / "sheep.pth", weights_only=True)
    torch.save(content | overrides, tmp_path / "model.pth")
    with pytest.raises(InputError, match=message) as raised:
        load_checkpoint(tmp_path / "model.pth")
    assert raised.value.path == tmp_path / "model.pth"


def test_truncated_checkpoint_raises_input_error(v1_model_directory, tmp_path):
    (tmp_path / "model.pth").write_bytes((v1_model_directory / "sheep.pth").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"model\.pth: truncated"):
        load_checkpoint(tmp_path / "model.pth")


class CreateFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_not_executed(tmp_path):
    torch.save({"progress": CreateFileOnUnpickle(tmp_path / "marker")}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="not a file of plain weights"):
        load_checkpoint(tmp_path / "model.pth")
    assert not (tmp_path / "marker").exists()


def test_bug_in_network_constructor_propagates(v1_model_directory, monkeypatch):
    def raise_type_error(**architecture):
        raise TypeError("a bug")

    monkeypatch.setattr(checkpoint, "PSGCNet", raise_type_error)
    with pytest.raises(TypeError, match="a bug"):
        load_checkpoint(v1_model_directory / "sheep.pth")


def test_bayesian_loss_checkpoint_gives_same_density(tmp_path):
    from torchvision.models.vgg import cfgs, make_layers

    torch.manual_seed(0)
    head = nn.Sequential(
        nn.Conv2d(512, 256, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(256, 128, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(128, 1, 1),
    )
    reference = nn.ModuleDict({"features": make_layers(cfgs["E"][:-1]), "reg_layer": head})
    for layer in reference.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    torch.save(reference.state_dict(), tmp_path / "public.pth")

    images = torch.rand(1, 3, 48, 64)
    mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    features = reference["features"]((images - mean) / std)
    expected = head(nn.UpsamplingBilinear2d(scale_factor=2)(features)).abs()
    actual = load_checkpoint(tmp_path / "public.pth").network(images)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_backbone_loads_classifier_state_dict(tmp_path):
    import timm

    torch.manual_seed(0)
    classifier = timm.create_model("mobilenetv3_large_100").eval()
    weights_path = tmp_path / "weights.pth"
    torch.save(classifier.state_dict(), weights_path)
    network = PSGCNet("mobilenet").eval()
    load_backbone(network, str(weights_path))

    images = torch.rand(1, 3, 64, 64)
    expected = classifier.blocks[:5](classifier.bn1(classifier.conv_stem(images)))
    # An untrained network's activations are tiny, so the tolerance is relative to their norm.
    assert (network.backbone(images)[1] - expected).norm() < 1e-4 * expected.norm()
    with pytest.raises(InputError, match="not the weights of resnet18"):
        load_backbone(PSGCNet("resnet18"), str(weights_path))


def test_failed_download_names_alternatives(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError

    network = PSGCNet("resnet18")
    monkeypatch.setattr("timm.create_model", raise_connection_error)
    with pytest.raises(NetworkError, match=r'resnet18\.a1_in1k.*`weights="random"`'):
        load_backbone(network, "imagenet")
