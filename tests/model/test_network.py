import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from psgcnet.model.backbones import BACKBONES
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.model.folding import FrozenBatchNormWrapper, fold_batch_norm
from psgcnet.model.inference_model import InferenceModel
from psgcnet.model.metadata import Architecture
from psgcnet.model.network import PSGCNet, compute_flops_per_pixel
from psgcnet.model.window_pooling import apply_pooled_branch, gate_by_window

FULL_HD_PIXELS = 1920 * 1080


def test_default_architecture_matches_paper():
    network = PSGCNet()
    assert network.architecture == Architecture("vgg19", psm=True, gcm=True, context=None)
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 29
    assert [level[0].kernel_size[0] for level in network.psm.local.levels] == [3, 5, 7, 9]
    assert [level[0].groups for level in network.psm.local.levels] == [1, 4, 8, 16]
    flops = compute_flops_per_pixel(network.architecture) * FULL_HD_PIXELS
    assert flops == pytest.approx(1790e9, rel=0.02)


def test_mobilenet_is_under_25_gflop_at_1080p():
    flops = compute_flops_per_pixel(Architecture("mobilenet", context=256)) * FULL_HD_PIXELS
    assert 10e9 < flops < 25e9


@pytest.mark.parametrize(
    "options",
    [{"backbone": name} for name in BACKBONES]
    + [{"backbone": "mobilenet", "psm": False}, {"backbone": "mobilenet", "gcm": False}],
    ids=str,
)
def test_every_parameter_receives_gradient(options):
    torch.manual_seed(0)
    network = PSGCNet(**options, context=32)
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)
    # GCM's weight starts at zero, so its alpha and kernel get a gradient from the second step on.
    for _ in range(2):
        density = network(torch.rand(2, 3, 37, 50))
        optimizer.zero_grad()
        density.sum().backward()
        optimizer.step()

    assert density.shape == (2, 1, 5, 7)
    assert (density >= 0).all()
    for name, parameter in network.named_parameters():
        assert parameter.grad.abs().sum() > 0, name


@pytest.mark.parametrize("size", [(1, 1), (8, 9), (120, 17)])
def test_bottom_right_pixel_affects_density(v1_model_directory, size):
    network = load_checkpoint(v1_model_directory / "sheep.pth").network
    images = torch.rand(1, 3, *size, requires_grad=True)
    density = network(images)
    density.sum().backward()
    assert density.shape[2:] == tuple(math.ceil(length / 8) for length in size)
    assert images.grad[..., -1, -1].abs().sum() > 0


def map_windows(function, x, window):
    """Apply `function` to each window of a (B, C, H, W) tensor, and reassemble the results."""
    window = window or max(x.shape[2:])
    rows = [
        torch.cat([function(tile) for tile in row.split(window, dim=3)], dim=3)
        for row in x.split(window, dim=2)
    ]
    return torch.cat(rows, dim=2)


@given(height=st.integers(1, 40), width=st.integers(1, 40), window=st.none() | st.integers(1, 20))
def test_pooled_branch_matches_adaptive_pooling_per_window(height, width, window):
    def branch(pooled):
        return pooled.flip(2, 3) * pooled.mean((2, 3), keepdim=True)

    def apply_reference(tile):
        pooled = F.adaptive_avg_pool2d(tile, 9)
        return F.interpolate(branch(pooled), tile.shape[2:], mode="bilinear")

    x = torch.rand(2, 3, height, width)
    expected = map_windows(apply_reference, x, window)
    torch.testing.assert_close(apply_pooled_branch(x, 9, branch, window), expected)


@given(height=st.integers(1, 40), width=st.integers(1, 40), window=st.none() | st.integers(1, 20))
def test_gate_uses_mean_of_each_window(height, width, window):
    x = torch.rand(2, 3, height, width)
    expected = map_windows(lambda tile: tile * tile.mean((2, 3), keepdim=True).exp(), x, window)
    torch.testing.assert_close(gate_by_window(x, x, torch.exp, window), expected)


def test_global_mean_of_fp16_is_computed_in_fp32():
    dtypes = {}

    class RecordInputDtypes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            dtypes[function.__name__] = args[0].dtype
            return function(*args, **(kwargs or {}))

    x = torch.ones(1, 2, 4, 4, dtype=torch.float16)
    with RecordInputDtypes():
        output = gate_by_window(x, x, torch.sigmoid, window=None)
    assert dtypes["mean"] == torch.float32
    assert dtypes["sigmoid"] == output.dtype == torch.float16


def test_gcm_matches_paper_equations():
    torch.manual_seed(0)
    gcm = PSGCNet("mobilenet").gcm
    for parameter in gcm.parameters():
        nn.init.normal_(parameter)
    x = torch.rand(1, 128, 5, 6)

    s = gcm.alpha.flatten() * (x[0].square().sum((1, 2)) + 1e-5).sqrt()
    s = F.conv1d(s[None], gcm.kernel[None, None], padding=1)[0]
    s = 128**0.5 * s / (s.square().sum() + 1e-5).sqrt()
    gate = 1 + torch.tanh(gcm.weight * s[:, None, None] + gcm.beta)
    torch.testing.assert_close(gcm(x, x), x * gate, rtol=1e-3, atol=1e-4)


def test_distant_pixels_affect_density_only_without_windows(v1_model_directory, synthetic_sample):
    rgb, _ = synthetic_sample
    images = torch.tensor(rgb[:128, :256]).permute(2, 0, 1)[None].repeat(1, 1, 1, 2) / 255
    extended_images = F.pad(images, (0, 1024), value=1)

    @torch.no_grad()
    def compute_max_change(network):
        return (network(images)[..., :16] - network(extended_images)[..., :16]).abs().max()

    windowed_network = load_checkpoint(v1_model_directory / "sheep.pth").network
    global_network = PSGCNet("mobilenet", context=None).eval()
    global_network.load_state_dict(windowed_network.state_dict())
    assert compute_max_change(windowed_network) < 1e-4
    assert compute_max_change(global_network) > 1e-2


@pytest.mark.parametrize("backbone", ["mobilenet", "resnet18"])
def test_batch_norm_folding_preserves_density_and_gradients(backbone):
    torch.manual_seed(0)
    network = PSGCNet(backbone, context=32)
    frames = torch.randint(256, (2, 70, 90, 3), dtype=torch.uint8)
    images = frames.permute(0, 3, 1, 2) / 255
    # Adopt this batch's statistics. With the initial ones, the activations would vanish.
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.1)
    network(images)
    network.double()

    wrapper = FrozenBatchNormWrapper(network)
    wrapper.frozen = True
    actual = wrapper(images.double()).density
    expected = network.eval()(images.double())
    torch.testing.assert_close(actual, expected)

    parameters = list(network.parameters())
    actual_gradients = torch.autograd.grad(actual.sum(), parameters)
    expected_gradients = torch.autograd.grad(expected.sum(), parameters)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-5, atol=1e-6)

    assert not any(
        isinstance(layer, nn.BatchNorm2d) for layer in fold_batch_norm(network).modules()
    )
    density, _, _ = InferenceModel(network.float())(frames)
    torch.testing.assert_close(density, expected[:, 0].float(), rtol=1e-3, atol=1e-4)
