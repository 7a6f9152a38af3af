"""A convolution's epilogue in one Triton kernel: bias, activation and optional 2x2 max pooling.

In PyTorch each of these is a pass over the feature map, and together they take about as long as a
half-precision convolution. Maps are channels-last, with a multiple of CHANNEL_GROUP channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHANNEL_GROUP = tl.constexpr(8)  # 16 bytes in half precision: one vector load
_GROUPS_PER_PROGRAM = tl.constexpr(256)
_SIZES = ["group_count", "groups_per_pixel", "width"]


def apply_epilogue(x: Tensor, bias: Tensor, activation: str, pool: bool = False) -> Tensor:
    """Return max_pool(activation(x + bias)) for a (B, C, H, W) map.

    `activation` is "identity", "relu" or "hardswish". With `pool`, H and W must be even.
    """
    return _Epilogue.apply(x, bias, activation, pool)


@triton.jit
def _get_offsets(
    group_count: tl.tensor, groups_per_pixel: tl.tensor, width: tl.tensor, POOL: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the offsets of this program's outputs, first inputs and biases, and a bounds mask.

    `width` is the output's.
    """
    group = tl.program_id(0) * _GROUPS_PER_PROGRAM + tl.arange(0, _GROUPS_PER_PROGRAM)
    channel_group = group % groups_per_pixel
    input_group = group.to(tl.int64)
    if POOL:
        pixel = group // groups_per_pixel
        input_pixel = (pixel // width).to(tl.int64) * 4 * width + pixel % width * 2
        input_group = input_pixel * groups_per_pixel + channel_group
    lane = tl.arange(0, CHANNEL_GROUP)[None, :]
    return (
        group.to(tl.int64)[:, None] * CHANNEL_GROUP + lane,
        input_group[:, None] * CHANNEL_GROUP + lane,
        channel_group[:, None] * CHANNEL_GROUP + lane,
        (group < group_count)[:, None],
    )


@triton.jit
def _get_window_offset(
    index: tl.tensor, groups_per_pixel: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Return the offset of element `index` of a 2x2 pooling window from its first element."""
    return (index // 2 * 2 * width + index % 2) * groups_per_pixel * CHANNEL_GROUP


@triton.jit
def _load_window_maximum(
    x: tl.tensor,
    in_bounds: tl.tensor,
    groups_per_pixel: tl.tensor,
    width: tl.tensor,
    POOL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the maximum of each window, and its first index. NaN propagates."""
    maximum = tl.load(x, in_bounds).to(tl.float32)
    argmax = tl.zeros(maximum.shape, tl.int32)
    if POOL:
        for index in tl.static_range(1, 4):
            offset = _get_window_offset(index, groups_per_pixel, width)
            value = tl.load(x + offset, in_bounds).to(tl.float32)
            is_larger = (value > maximum) | (value != value)
            maximum = tl.where(is_larger, value, maximum)
            argmax = tl.where(is_larger, index, argmax)
    return maximum, argmax


@triton.jit(do_not_specialize=_SIZES)
def compute_epilogue(
    x: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    group_count: tl.tensor,
    groups_per_pixel: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    POOL: tl.constexpr,
) -> None:
    """Pooling comes first here, which is equivalent for a monotonic activation."""
    outputs, inputs, channels, in_bounds = _get_offsets(group_count, groups_per_pixel, width, POOL)
    value, _ = _load_window_maximum(x + inputs, in_bounds, groups_per_pixel, width, POOL)
    value += tl.load(bias + channels).to(tl.float32)
    if ACTIVATION == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif ACTIVATION == "hardswish":
        value *= tl.minimum(tl.maximum(value + 3, 0.0), 6.0) * (1 / 6)
    tl.store(output + outputs, value, in_bounds)


@triton.jit(do_not_specialize=_SIZES)
def compute_epilogue_gradient(
    x: tl.tensor,
    bias: tl.tensor,
    grad_output: tl.tensor,
    grad_x: tl.tensor,
    group_count: tl.tensor,
    groups_per_pixel: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    POOL: tl.constexpr,
) -> None:
    """Without `bias`, `x` is a ReLU's output."""
    outputs, inputs, channels, in_bounds = _get_offsets(group_count, groups_per_pixel, width, POOL)
    value, argmax = _load_window_maximum(x + inputs, in_bounds, groups_per_pixel, width, POOL)
    if bias is not None:
        value += tl.load(bias + channels).to(tl.float32)
    grad = tl.load(grad_output + outputs, in_bounds).to(tl.float32)
    if ACTIVATION == "relu":
        grad = tl.where(value <= 0, 0.0, grad)
    elif ACTIVATION == "hardswish":
        grad *= tl.where(value <= -3, 0.0, tl.where(value < 3, value * (1 / 3) + 0.5, 1.0))
    for index in tl.static_range(4 if POOL else 1):
        offset = _get_window_offset(index, groups_per_pixel, width)
        tl.store(grad_x + inputs + offset, tl.where(argmax == index, grad, 0.0), in_bounds)


def _launch(
    kernel: Any, tensors: tuple[Tensor | None, ...], output: Tensor, activation: str, pool: bool
) -> None:
    group_count = output.numel() // CHANNEL_GROUP.value
    groups_per_pixel = output.shape[1] // CHANNEL_GROUP.value
    with torch.cuda.device_of(output):
        kernel[-(-group_count // _GROUPS_PER_PROGRAM.value),](
            *tensors, group_count, groups_per_pixel, output.shape[3], activation, pool
        )


class _Epilogue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, activation: str, pool: bool) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        batch_size, channel_count, height, width = x.shape
        if channel_count % CHANNEL_GROUP.value or (pool and (height % 2 or width % 2)):
            raise ValueError(f"the epilogue does not support the shape {tuple(x.shape)}")
        factor = 2 if pool else 1
        output = torch.empty(
            (batch_size, channel_count, height // factor, width // factor),
            dtype=x.dtype,
            device=x.device,
            memory_format=torch.channels_last,
        )
        _launch(compute_epilogue, (x, bias, output), output, activation, pool)

        ctx.activation, ctx.pool, ctx.bias_dtype = activation, pool, bias.dtype
        if pool or activation == "hardswish":
            ctx.save_for_backward(x, bias)
        elif activation == "relu":
            ctx.save_for_backward(output, None)  # the next layer saves it too, so x can be freed
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_x = grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        if ctx.saved_tensors:
            x, bias = ctx.saved_tensors
            grad_x = torch.empty_like(x)
            tensors = (x, bias, grad_output, grad_x)
            _launch(compute_epilogue_gradient, tensors, grad_output, ctx.activation, ctx.pool)
        return grad_x, grad_x.sum((0, 2, 3), dtype=ctx.bias_dtype), None, None
