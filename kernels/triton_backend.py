"""The triton backend: kernel launches, as differentiable PyTorch operations."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from psgcnet.errors import ParameterError
from psgcnet.kernels import triton_kernels as kernels
from psgcnet.kernels.packing import PackedPoints

IS_INTERPRETED = not isinstance(kernels.prepare, triton.runtime.JITFunction)
# Without maxnreg, ptxas may spill registers to raise occupancy. Without FMA contraction, every
# pass computes bit-identical costs, which the saved normalizers rely on.
_TILE_OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": False}
# Up to this many (point, cell) pairs, culling saves less time than the sort takes.
MAX_UNSORTED_PAIRS = 2**26

_BLOCK = kernels.BLOCK.value
_TILE = kernels.TILE.value
_SCAN = kernels.SCAN.value
_CHUNKS = kernels.CHUNKS.value


class _SavedState(NamedTuple):
    """What the backward pass needs in order to recompute the posterior."""

    order: Tensor  # the rows in Hilbert order; empty if they are not sorted
    boxes: Tensor
    cell_state: Tensor
    tile_state: Tensor


def compute_counts(
    density: Tensor,
    packed: PackedPoints,
    mask: Tensor | None,
    sigma: float,
    stride: float,
    background: float | None,
) -> Tensor:
    """Return P point counts, then B background counts, for a masked (B, H, W) density."""
    _validate_dtype(density)
    points, offsets, _, priors = packed
    return _counts_operator(density, points, offsets, priors, mask, sigma, stride, background)[0]


def compute_loss(
    density: Tensor,
    packed: PackedPoints,
    mask: Tensor | None,
    sigma: float,
    stride: float,
    background: float | None,
    count_weight: float,
) -> Tensor:
    """Return `BayesianLoss` of a (B, 1, H, W) density: three launches, and one for backward."""
    _validate_dtype(density)
    return _FusedLoss.apply(density, (packed, mask, sigma, stride, background, count_weight))


def _validate_dtype(density: Tensor) -> None:
    if density.dtype == torch.float64:
        raise ParameterError(
            "the triton backend sums in float32", "use backend 'tiled' for float64"
        )


def _make_contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _get_grid(shape: torch.Size) -> tuple[int, int]:
    return -(-shape[-2] // _TILE) * -(-shape[-1] // _TILE), shape[0]


def _allocate_state(density: Tensor, order: Tensor, capacity: int) -> _SavedState:
    tile_count, batch_size = _get_grid(density.shape)
    block_count = capacity // _BLOCK + batch_size
    return _SavedState(
        order,
        density.new_empty((kernels.BOX_ROWS.value, block_count), dtype=torch.float32),
        density.new_empty((*density.shape, kernels.CELL_STATE_PLANES.value), dtype=torch.float32),
        density.new_empty((batch_size, tile_count, 2), dtype=torch.float32),
    )


def _should_sort(density: Tensor, capacity: int) -> bool:
    return capacity * density.shape[-2] * density.shape[-1] > MAX_UNSORTED_PAIRS


def _sort_points(points: Tensor, offsets: Tensor, stride: float) -> Tensor:
    capacity, batch_size = points.shape[0], offsets.shape[0] - 1
    keys = points.new_empty(capacity, dtype=torch.int32)
    dropped_bits = max(batch_size.bit_length() + 2 * kernels.CURVE_BITS.value - 31, 0)
    kernels.compute_sort_keys[-(-capacity // _SCAN), batch_size](
        points, offsets, keys, capacity, dropped_bits, float(stride)
    )
    return keys.argsort(stable=True)


def _launch_forward(
    density: Tensor,
    packed: PackedPoints,
    mask: Tensor | None,
    sigma: float,
    stride: float,
    background: float | None,
    output: Tensor,
    loss: Tensor | None = None,
    count_weight: float = 0.0,
) -> _SavedState:
    """Fill `output` and `loss` as `kernels.finalize` describes."""
    density = density.contiguous()
    points, offsets = packed.points.contiguous(), packed.offsets.contiguous()
    batch_size, height, width = density.shape[0], density.shape[-2], density.shape[-1]
    capacity = points.shape[0]
    image_state = density.new_empty((batch_size, _CHUNKS + 1), dtype=torch.float32)
    accumulators = density.new_empty(capacity + batch_size, dtype=torch.int64)
    # Triton passes floats as float32, and the margin needs more digits at small sigmas.
    margin = (background or 0.0) * stride
    margin_high = float(np.float32(margin))

    with torch.cuda.device_of(density):
        order = _sort_points(points, offsets, stride) if _should_sort(density, capacity) else None
        state = _allocate_state(density, offsets.new_empty(0) if order is None else order, capacity)
        tensors = (
            density,
            _make_contiguous(mask),
            points,
            _make_contiguous(packed.priors),
            order,
            offsets,
            state.boxes,
            image_state,
            accumulators,
        )
        sizes = (height, width, capacity, state.boxes.shape[1])
        kernels.prepare[_CHUNKS, batch_size](*tensors, *sizes, maxnreg=128)
        kernels.accumulate_counts[_get_grid(density.shape)](
            *tensors,
            state.cell_state,
            state.tile_state,
            *sizes,
            float(stride),
            0.5 / sigma**2,
            margin_high,
            margin - margin_high,
            HAS_BACKGROUND=background is not None,
            **_TILE_OPTIONS,
        )
        kernels.finalize[1,](
            accumulators,
            image_state,
            offsets,
            _make_contiguous(packed.targets),
            output,
            loss,
            batch_size,
            capacity,
            float(count_weight),
        )
    return state


def _launch_backward(
    grad_counts: Tensor,
    grad_loss: Tensor | None,
    dtype: torch.dtype,
    packed: PackedPoints,
    mask: Tensor | None,
    state: _SavedState,
    sigma: float,
    stride: float,
) -> Tensor:
    shape = state.cell_state.shape[:-1]
    grad_density = grad_counts.new_empty(shape, dtype=dtype)
    with torch.cuda.device_of(grad_density):
        kernels.compute_gradient[_get_grid(shape)](
            grad_counts.contiguous(),
            grad_loss,
            grad_density,
            _make_contiguous(mask),
            packed.points.contiguous(),
            _make_contiguous(packed.priors),
            state.order if state.order.shape[0] else None,
            packed.offsets.contiguous(),
            state.boxes,
            state.cell_state,
            state.tile_state,
            shape[-2],
            shape[-1],
            packed.points.shape[0],
            state.boxes.shape[1],
            float(stride),
            0.5 / sigma**2,
            **_TILE_OPTIONS,
        )
    return grad_density


class _FusedLoss(torch.autograd.Function):
    """For eager mode, where a custom operator's dispatch takes longer than the kernels."""

    @staticmethod
    def forward(ctx: Any, density: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        packed, mask, sigma, stride, background, count_weight = arguments
        loss = density.new_empty((), dtype=torch.float32)
        grad_counts = loss.new_empty(packed.points.shape[0] + 2 * density.shape[0])
        state = _launch_forward(
            density, packed, mask, sigma, stride, background, grad_counts, loss, count_weight
        )
        ctx.save_for_backward(
            grad_counts, packed.points, packed.offsets, packed.priors, mask, *state
        )
        ctx.constants = density.dtype, sigma, stride
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None]:
        grad_counts, points, offsets, priors, mask, *state = ctx.saved_tensors
        dtype, sigma, stride = ctx.constants
        packed = PackedPoints(points, offsets, None, priors)
        grad_density = _launch_backward(
            grad_counts, grad_loss, dtype, packed, mask, _SavedState(*state), sigma, stride
        )
        return grad_density, None


@torch.library.custom_op("psgcnet::expected_counts", mutates_args=())
def _counts_operator(
    density: Tensor,
    points: Tensor,
    offsets: Tensor,
    priors: Tensor | None,
    mask: Tensor | None,
    sigma: float,
    stride: float,
    background: float | None,
) -> list[Tensor]:
    counts = density.new_zeros(points.shape[0] + density.shape[0])
    packed = PackedPoints(points, offsets, None, priors)
    return [counts, *_launch_forward(density, packed, mask, sigma, stride, background, counts)]


@_counts_operator.register_fake
def _(density: Tensor, points: Tensor, offsets: Tensor, *arguments: Any) -> list[Tensor]:
    capacity = points.shape[0]
    order = offsets.new_empty(capacity if _should_sort(density, capacity) else 0)
    counts = density.new_empty(capacity + density.shape[0])
    return [counts, *_allocate_state(density, order, capacity)]


@torch.library.custom_op("psgcnet::expected_counts_backward", mutates_args=())
def _gradient_operator(
    grad_counts: Tensor,
    state: list[Tensor],
    points: Tensor,
    offsets: Tensor,
    priors: Tensor | None,
    sigma: float,
    stride: float,
) -> Tensor:
    packed = PackedPoints(points, offsets, None, priors)
    return _launch_backward(
        grad_counts, None, torch.float32, packed, None, _SavedState(*state), sigma, stride
    )


@_gradient_operator.register_fake
def _(grad_counts: Tensor, state: list[Tensor], *arguments: Any) -> Tensor:
    return grad_counts.new_empty(_SavedState(*state).cell_state.shape[:-1])


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, points, offsets, priors, _, ctx.sigma, ctx.stride, _ = inputs
    ctx.save_for_backward(points, offsets, priors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    points, offsets, priors, *state = ctx.saved_tensors
    gradient = _gradient_operator(grads[0], state, points, offsets, priors, ctx.sigma, ctx.stride)
    return gradient, None, None, None, None, None, None, None


_counts_operator.register_autograd(_differentiate, setup_context=_save_context)
