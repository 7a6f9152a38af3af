"""The expected counts as the paper writes them: dense, slow, and the oracle for the tests.

Equation numbers are those of Ma et al., "Bayesian Loss for Crowd Count Estimation with Point
Supervision", ICCV 2019.
"""

import torch
from torch import Tensor

from psgcnet.kernels.packing import CellGeometry


def compute_posterior(geometry: CellGeometry, image_index: int, height: int, width: int) -> Tensor:
    """Return p(y_n | x_m) of one image, (N + 1, H * W), with the background in the last row."""
    start, stop = geometry.offsets[image_index : image_index + 2].tolist()
    points = geometry.points[start:stop]
    if start == stop:
        return points.new_ones(1, height * width)

    x = torch.arange(width, device=points.device) + 0.5
    y = torch.arange(height, device=points.device) + 0.5
    dx = x - points[:, 0, None, None]
    dy = y[:, None] - points[:, 1, None, None]
    squared_distances = (dx**2 + dy**2).flatten(1)

    logits = -squared_distances / (2 * geometry.sigma**2)  # equation 3
    if geometry.log_priors is not None:
        logits = logits + geometry.log_priors[start:stop, None]

    background = torch.full_like(logits[0], -torch.inf)
    if geometry.margins is not None:
        gap = geometry.margins[image_index] - squared_distances.amin(0).sqrt()
        background = -(gap**2) / (2 * geometry.sigma**2)  # equation 14

    return torch.cat([logits, background[None]]).softmax(0)  # equations 8 and 9


def compute_counts(density: Tensor, geometry: CellGeometry) -> Tensor:
    """Equations 10 and 11 for a (B, H, W) density: P point counts, then B background counts."""
    counts = [
        compute_posterior(geometry, index, *image_density.shape) @ image_density.flatten().double()
        for index, image_density in enumerate(density)
    ]
    point_counts = torch.cat([image_counts[:-1] for image_counts in counts])
    padding = point_counts.new_zeros(len(geometry.points) - len(point_counts))
    background_counts = torch.stack([image_counts[-1] for image_counts in counts])
    return torch.cat([point_counts, padding, background_counts]).to(density.dtype)
