"""The tiled backend: the culled posterior on a CPU, for platforms without Triton."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psgcnet.errors import ParameterError
from psgcnet.kernels.packing import CULL_LOGIT, CellGeometry

_EMPTY = np.empty(0)
_MIN_CACHED_ROWS = 100_000  # or one row per cell; backward recomputes a larger posterior


def compute_counts(density: Tensor, geometry: CellGeometry) -> Tensor:
    """Return P point counts, then B background counts, for a (B, H, W) density on the CPU."""
    if torch.compiler.is_compiling():
        return _posterior_operator(density, [*density.shape], False, *geometry)
    return _EagerCounts.apply(density, geometry)


def _apply_posterior(
    values: Tensor,
    shape: tuple[int, ...],
    geometry: CellGeometry,
    *,
    transpose: bool,
    cache: bool = False,
) -> tuple[Tensor, tuple[np.ndarray, ...]]:
    """Return posterior @ density, or posterior.T @ counts, and the cached posterior."""
    from psgcnet.kernels.numba_kernels import TILE, apply_posterior

    inputs = np.ascontiguousarray(values.numpy(force=True))
    points = np.ascontiguousarray(geometry.points.numpy())
    offsets = geometry.offsets.numpy()
    log_priors = _EMPTY if geometry.log_priors is None else geometry.log_priors.numpy()
    margins = _EMPTY if geometry.margins is None else geometry.margins.numpy()
    point_count = offsets[-1]
    if not math.isfinite(points[:point_count].sum()):
        raise ParameterError("points must be finite")
    if len(log_priors) and not math.isfinite(log_priors[:point_count].sum()):
        raise ParameterError("priors must be finite and > 0")

    density = np.empty(shape, inputs.dtype) if transpose else inputs
    counts = inputs.astype(np.float64) if transpose else np.zeros(len(points) + shape[0])
    cached_rows = max(_MIN_CACHED_ROWS, density.size) if cache else 0
    # NumPy requests huge pages, where Numba's allocator would page-fault small ones.
    weights = np.empty((max(cached_rows, len(points) + 2), TILE**2), np.float32)
    posterior = apply_posterior(
        density,
        counts,
        transpose,
        points,
        offsets,
        log_priors[:point_count],
        margins,
        geometry.sigma,
        CULL_LOGIT,
        cache,
        weights,
    )
    return torch.from_numpy(density if transpose else counts.astype(inputs.dtype)), posterior


class _EagerCounts(torch.autograd.Function):
    """For eager mode: cheaper to call than a custom operator, and it caches a small posterior."""

    @staticmethod
    def forward(ctx: Any, density: Tensor, geometry: CellGeometry) -> Tensor:
        ctx.geometry, ctx.shape = geometry, density.shape
        counts, ctx.posterior = _apply_posterior(
            density, ctx.shape, geometry, transpose=False, cache=ctx.needs_input_grad[0]
        )
        return counts

    @staticmethod
    def backward(ctx: Any, grad_counts: Tensor) -> tuple[Tensor, None]:
        from psgcnet.kernels.numba_kernels import apply_cached_posterior

        posterior = ctx.posterior
        ctx.posterior = None  # a loss tensor that the caller retains must not retain this
        if posterior is None or not len(posterior[0]) or torch.is_grad_enabled():
            return _posterior_operator(grad_counts, ctx.shape, True, *ctx.geometry), None
        upstream = grad_counts.numpy()
        grad_density = np.empty(ctx.shape, upstream.dtype)
        apply_cached_posterior(grad_density, upstream.astype(np.float64), *posterior)
        return torch.from_numpy(grad_density), None


@torch.library.custom_op("psgcnet::tiled_counts", mutates_args=())
def _posterior_operator(
    values: Tensor,
    shape: list[int],
    transpose: bool,
    points: Tensor,
    offsets: Tensor,
    log_priors: Tensor | None,
    margins: Tensor | None,
    sigma: float,
) -> Tensor:
    geometry = CellGeometry(points, offsets, log_priors, margins, sigma)
    return _apply_posterior(values, tuple(shape), geometry, transpose=transpose)[0]


@_posterior_operator.register_fake
def _(values: Tensor, shape: list[int], transpose: bool, points: Tensor, *arguments: Any) -> Tensor:
    return values.new_empty(shape if transpose else [points.shape[0] + shape[0]])


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.shape, ctx.transpose, *tensors, ctx.sigma = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad = _posterior_operator(grad, ctx.shape, not ctx.transpose, *ctx.saved_tensors, ctx.sigma)
    return grad, None, None, None, None, None, None, None


_posterior_operator.register_autograd(_differentiate, setup_context=_save_context)
