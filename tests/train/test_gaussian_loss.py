import pytest
import torch

from psgcnet.kernels import PackedPoints
from psgcnet.train.gaussian_loss import GaussianLoss


@pytest.mark.parametrize(("adaptive", "sigma"), [(False, 15), (True, 0.3 * (80 + 40 * 2**0.5) / 3)])
def test_gaussian_loss_is_zero_at_its_density(adaptive, sigma):
    points = torch.tensor([[100.0, 80], [140, 80], [100, 120], [140, 120]])
    y, x = torch.meshgrid(torch.arange(4.0, 200, 8), torch.arange(4.0, 240, 8), indexing="ij")
    gaussians = [torch.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * sigma**2)) for a, b in points]
    density = sum(gaussian / gaussian.sum() for gaussian in gaussians)[None, None]
    packed = PackedPoints.from_lists([points], [torch.ones(4)])
    loss = GaussianLoss(15, adaptive, count_weight=0)
    assert loss(density, packed) < 1e-9
    assert loss(0 * density, packed).item() == pytest.approx(density.square().sum().item(), 1e-4)
