"""The Bayesian loss, with PSGCNet's count term."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from psgcnet.kernels.expected_counts import (
    HAS_TRITON,
    choose_backend,
    compute_packed_counts,
    convert_mask,
    mask_density,
)
from psgcnet.kernels.packing import PackedPoints, PerImage, pack_points, validate_parameters

if HAS_TRITON:
    from psgcnet.kernels import triton_backend


class BayesianLoss(nn.Module):
    """The batch mean of  sum_n |t_n - E_n| + |E_0| + count_weight * |sum D - sum t|.

    The first two terms are equation 12 of the Bayesian-loss paper, and the third is equation 6
    of the PSGCNet paper. `expected_counts` describes the other arguments.
    """

    def __init__(
        self,
        sigma: float = 8.0,
        stride: float = 8,
        background: float | None = 0.15,
        count_weight: float = 0.1,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.sigma = sigma
        self.stride = stride
        self.background = background
        self.count_weight = count_weight
        self.backend = backend

    def forward(
        self,
        density: Tensor,
        points: PerImage | PackedPoints,
        targets: PerImage | None = None,
        *,
        priors: PerImage | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`targets` are B tensors (N_i,): 1 by default, and less for an object that a crop cuts."""
        sigma, stride, background = self.sigma, self.stride, self.background
        validate_parameters(sigma, stride, background)
        packed = pack_points(density, points, targets, priors, mask)
        backend = choose_backend(self.backend, density.device)
        mask = convert_mask(mask, density)
        # torch.compile fuses the operations below by itself. Eager mode would launch each one.
        if backend == "triton" and not torch.compiler.is_compiling():
            return triton_backend.compute_loss(
                density, packed, mask, sigma, stride, background, self.count_weight
            )

        density = mask_density(density, mask)
        counts = compute_packed_counts(density, packed, mask, sigma, stride, background, backend)
        point_targets, image_targets = _get_targets(packed, counts.dtype)
        if isinstance(points, PackedPoints):
            rows = torch.arange(len(point_targets), device=density.device)
            point_targets = point_targets.where(rows < packed.offsets[-1], 0)

        batch_size = len(density)
        label_errors = counts - F.pad(point_targets, (0, batch_size))
        count_errors = self.count_weight * (density.sum((1, 2)) - image_targets)
        return torch.linalg.vector_norm(torch.cat([label_errors, count_errors]), 1) / batch_size


def _get_targets(packed: PackedPoints, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the (P,) targets of the points, and their (B,) sums for each image."""
    if packed.targets is None:
        return packed.points.new_ones(len(packed.points), dtype=dtype), packed.offsets.diff()
    point_targets = packed.targets.to(dtype)
    prefix_sums = F.pad(point_targets, (1, 0)).cumsum(0, dtype=torch.float64)
    return point_targets, prefix_sums[packed.offsets].diff().to(dtype)
