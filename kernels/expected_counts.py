"""The expected counts: one operation with three backends."""

from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from psgcnet.errors import DeviceError, ParameterError
from psgcnet.kernels import reference, tiled_backend
from psgcnet.kernels.packing import (
    PackedPoints,
    PerImage,
    convert_to_cell_geometry,
    pack_points,
    validate_parameters,
)

HAS_TRITON = find_spec("triton") is not None
if HAS_TRITON:
    from psgcnet.kernels import triton_backend

BACKENDS = ("auto", "triton", "tiled", "reference")


class ExpectedCounts(NamedTuple):
    points: Tensor  # (P,), concatenated over the images
    background: Tensor  # (B,)


def choose_backend(backend: str, device: torch.device) -> str:
    """Resolve "auto" for `device`. A named backend that cannot run there is an error."""
    if backend not in BACKENDS:
        raise ParameterError(f"unknown loss backend {backend!r}", f"use {', '.join(BACKENDS)}")
    if backend == "auto":
        return "triton" if device.type == "cuda" and HAS_TRITON else "tiled"
    if backend == "triton" and not HAS_TRITON:
        raise DeviceError("the triton backend requires the triton package", "use backend 'tiled'")
    if backend == "triton" and device.type == "cpu" and not triton_backend.IS_INTERPRETED:
        raise DeviceError(
            "the triton backend requires a CUDA GPU, but the density is on the CPU",
            "use backend 'tiled', or set TRITON_INTERPRET=1 to interpret the kernels",
        )
    return backend


def expected_counts(
    density: Tensor,
    points: PerImage | PackedPoints,
    *,
    sigma: float = 8.0,
    stride: float = 8,
    background: float | None = 0.15,
    priors: PerImage | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> ExpectedCounts:
    """E[c_n] = sum_m p(y_n | x_m) D(x_m), differentiable with respect to the density.

    Args:
        density: (B, 1, H, W). Cell (i, j) is at x = stride * (j + 0.5), y = stride * (i + 0.5).
        points: B tensors, arrays or lists of shape (N_i, 2), x and y in pixels; or PackedPoints.
        sigma: the standard deviation of a point's Gaussian likelihood, in pixels.
        stride: pixels per density cell.
        background: the margin as a fraction of the image's short side, or None for no background
            label. In an image without points, all density is background in either case.
        priors: B tensors (N_i,), each point's positive prior weight. The background's is 1.
        mask: (B, 1, H, W), false on padding, which is excluded from the counts and the short side.

    Returns:
        Counts in float32, or in float64 for a float64 density.
    """
    validate_parameters(sigma, stride, background)
    packed = pack_points(density, points, None, priors, mask)
    backend = choose_backend(backend, density.device)
    mask = convert_mask(mask, density)
    counts = compute_packed_counts(
        mask_density(density, mask), packed, mask, sigma, stride, background, backend
    )
    batch_size = density.shape[0]
    return ExpectedCounts(*counts.split_with_sizes([counts.shape[0] - batch_size, batch_size]))


def convert_mask(mask: Tensor | None, density: Tensor) -> Tensor | None:
    if mask is None:
        return None
    return mask.to(density.device, torch.bool, non_blocking=density.is_cuda)


def mask_density(density: Tensor, mask: Tensor | None) -> Tensor:
    """Return the density as (B, H, W), in at least float32, with zeros where `mask` is false."""
    density = density.squeeze(1).to(torch.promote_types(density.dtype, torch.float32))
    return density if mask is None else density.where(mask.squeeze(1), 0)


def compute_packed_counts(
    density: Tensor,
    packed: PackedPoints,
    mask: Tensor | None,
    sigma: float,
    stride: float,
    background: float | None,
    backend: str,
) -> Tensor:
    """Return P point counts, then B background counts, for a masked (B, H, W) density."""
    if backend == "triton":
        return triton_backend.compute_counts(density, packed, mask, sigma, stride, background)
    device = density.device
    if backend == "tiled" and not density.is_cpu:
        density, packed = density.cpu(), packed.to("cpu")
        mask = convert_mask(mask, density)
    geometry = convert_to_cell_geometry(density, packed, mask, sigma, stride, background)
    module = tiled_backend if backend == "tiled" else reference
    return module.compute_counts(density, geometry).to(device)
