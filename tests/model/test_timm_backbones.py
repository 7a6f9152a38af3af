"""timm models as backbones."""

import pytest
import timm
import torch
from torch import nn

from psgcnet import PSGCNet
from psgcnet.errors import InputError, ParameterError
from psgcnet.export.onnx_export import export_onnx
from psgcnet.model.checkpoint import Checkpoint, load_backbone, load_checkpoint, save_checkpoint
from psgcnet.model.folding import FrozenBatchNormWrapper
from psgcnet.model.inference_model import InferenceModel
from psgcnet.model.metadata import Architecture, Metadata
from psgcnet.train.settings import Settings
from psgcnet.train.setup import create_network

# Between them: LayerNorm, both squeeze-and-excitation blocks, pre-activation, and weight
# standardization.
FAMILIES = ["test_convnext", "test_efficientnet", "regnety_002", "test_byobnet", "test_resnet"]
FAMILIES += ["resnetv2_18", "test_nfnet"]


def create_calibrated_network(name):
    """Return a network whose BatchNorm statistics are not the initial ones, and its input."""
    torch.manual_seed(0)
    network = PSGCNet(f"timm/{name}", context=32)
    wrapper = FrozenBatchNormWrapper(network)
    frames = torch.randint(256, (2, 70, 90, 3), dtype=torch.uint8)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
    network(frames.permute(0, 3, 1, 2) / 255).sum().backward()
    return network, wrapper, frames


@pytest.mark.parametrize("name", FAMILIES)
def test_folding_preserves_the_density(name):
    network, wrapper, frames = create_calibrated_network(name)
    assert all(parameter.grad is not None for parameter in network.parameters())  # as DDP requires
    images = frames.permute(0, 3, 1, 2) / 255
    wrapper.frozen = True
    frozen_density = wrapper(images).density
    expected = network.eval()(images)
    assert expected.shape == (2, 1, 9, 12)
    for actual in (frozen_density, InferenceModel(network)(frames)[0][:, None]):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["test_efficientnet", "regnety_002"])
def test_features_do_not_depend_on_distant_pixels(name):
    network, _, _ = create_calibrated_network(name)
    images = torch.rand(1, 3, 32, 1024).repeat(2, 1, 1, 1)
    images[1, :, :, 800:] = 0
    first, second = network.eval().backbone(images)[1]
    torch.testing.assert_close(first[..., :2], second[..., :2])
    assert not torch.allclose(first[..., -2:], second[..., -2:])


def test_export_accepts_any_size():
    import onnxruntime

    network, _, frames = create_calibrated_network("test_convnext")
    session = onnxruntime.InferenceSession(export_onnx(network, half=False).SerializeToString())
    (density,) = session.run(["density"], {"frames": frames.numpy()})
    expected = network.eval()(frames.permute(0, 3, 1, 2) / 255)[:, 0]
    assert (torch.from_numpy(density) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet"])
def test_classifier_weights_give_timm_features(name, tmp_path):
    classifier = timm.create_model(name).eval()
    torch.save(classifier.state_dict(), tmp_path / "weights.pth")
    network = PSGCNet(f"timm/{name}").eval()
    load_backbone(network, str(tmp_path / "weights.pth"))
    images = torch.rand(1, 3, 64, 64)
    feature_maps = classifier.forward_intermediates(images, intermediates_only=True)
    (expected,) = (features for features in feature_maps if features.shape[2] == 4)
    assert (network.backbone(images)[1] - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("convnextv2_atto", "norm across the whole image"),
        ("test_efficientnet_gn", "group_norm across the whole image"),
        ("ecaresnet26t", "mean across the whole image"),
        ("test_vit", "have the strides"),
        ("repvit_m0_9", "folding its BatchNorm"),
        ("missing", "unknown `backbone`"),
    ],
)
def test_unsuitable_model_is_refused(name, cause):
    with pytest.raises(ParameterError, match=cause):
        create_network(Settings(backbone=f"timm/{name}", weights="random"))


def test_checkpoint_cannot_name_a_directory_of_models(tmp_path):
    (tmp_path / "test_resnet").mkdir()
    (tmp_path / "test_resnet/config.json").write_text('{"architecture": "test_resnet"}')
    metadata = Metadata(Architecture(f"timm/local-dir:{tmp_path}/test_resnet"))
    save_checkpoint(tmp_path / "a.pth", Checkpoint(PSGCNet("timm/test_resnet"), metadata))
    with pytest.raises(InputError, match="unsupported architecture"):
        load_checkpoint(tmp_path / "a.pth")
