"""The papers' baseline: squared error against a density map with one Gaussian per point."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from psgcnet.kernels import PackedPoints
from psgcnet.model.metadata import STRIDE

_BETA, _NEIGHBOR_COUNT = 0.3, 3  # of the geometry-adaptive kernel (Zhang et al., CVPR 2016)


def render_density(points: Tensor, targets: Tensor, sigmas: Tensor, shape: torch.Size) -> Tensor:
    """Return an (H, W) density in which each point sums to its target. Lengths are in pixels.

    Targets of the shape (C, N) give (C, H, W).
    """

    def compute_marginals(cell_count: int, coordinates: Tensor) -> Tensor:
        centers = STRIDE * (torch.arange(cell_count, device=points.device) + 0.5)
        return (-0.5 * ((centers - coordinates[:, None]) / sigmas[:, None]).square()).softmax(1)

    rows = compute_marginals(shape[0], points[:, 1])
    columns = compute_marginals(shape[1], points[:, 0])
    return (rows * targets[..., None]).mT @ columns


class GaussianLoss(nn.Module):
    """With `adaptive`, each point's sigma is proportional to the distance to its neighbors."""

    def __init__(self, sigma: float, adaptive: bool, count_weight: float) -> None:
        super().__init__()
        self.sigma = sigma
        self.adaptive = adaptive
        self.count_weight = count_weight

    def forward(self, density: Tensor, packed: PackedPoints, mask: Tensor | None = None) -> Tensor:
        assert packed.targets is not None
        ground_truth = []
        for start, stop in pairwise(packed.offsets.tolist()):
            points = packed.points[start:stop].to(density.device)
            targets = packed.targets[start:stop].to(density.device)
            sigmas = torch.full_like(targets, self.sigma)
            if self.adaptive and len(points) > _NEIGHBOR_COUNT:
                distances = torch.cdist(points, points).topk(_NEIGHBOR_COUNT + 1, largest=False)
                sigmas = (_BETA * distances.values[:, 1:].mean(1)).clamp_min(1)
            ground_truth.append(render_density(points, targets, sigmas, density.shape[2:]))
        if mask is not None:
            density = density * mask.to(density.device)
        error = density[:, 0] - torch.stack(ground_truth)
        count_error = error.sum((1, 2)).abs()
        return (error.square().sum((1, 2)) + self.count_weight * count_error).mean()
