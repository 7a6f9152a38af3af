"""Training crops from images in GPU memory, in one Triton kernel.

It resamples as Pillow does (a separable antialiased bicubic filter, with 8-bit rounding after each
axis), pads by reflection, jitters the colors, flips and transposes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_PIXELS_PER_PROGRAM = tl.constexpr(64)


class CropParameters(NamedTuple):
    """One row of the kernel's float64 table. Source coordinates are in decoded pixels."""

    image_offset: int = 0  # of the (H, W, 3) image in the flat buffer
    image_width: int = 0
    image_height: int = 0
    left: float = 0
    top: float = 0
    step_x: float = 0  # source pixels per crop pixel
    step_y: float = 0
    content_width: int = 0  # the rest of the crop is padding; 0 leaves the crop unwritten
    content_height: int = 0
    flip_x: bool = False
    flip_y: bool = False
    transpose: bool = False
    contrast: float = 1
    red_gain: float = 1
    green_gain: float = 1
    blue_gain: float = 1
    contrast_pivot: float = 0


_ROW_LENGTH = tl.constexpr(len(CropParameters._fields))


def render_crops(images: Tensor, parameters: Tensor, frames: Tensor, mask: Tensor) -> None:
    """Fill uint8 `frames` (B, H, W, 3), and the boolean `mask` (B, 1, H / stride, W / stride).

    `images` is a flat uint8 buffer, and `parameters` has B rows of CropParameters.
    """
    batch_size, height, width, _ = frames.shape
    grid = (-(-height * width // _PIXELS_PER_PROGRAM.value), batch_size)
    with torch.cuda.device_of(frames):
        augment[grid](
            images,
            parameters,
            frames,
            mask,
            height,
            width,
            width // mask.shape[3],
            num_warps=4,
            maxnreg=128,
        )


@triton.jit
def _compute_bicubic_weight(distance: tl.tensor) -> tl.tensor:
    """Keys' kernel with a = -0.5."""
    x = tl.abs(distance)
    inner = (1.5 * x - 2.5) * x * x + 1
    outer = ((-0.5 * x + 2.5) * x - 4) * x + 2
    return tl.where(x < 1, inner, tl.where(x < 2, outer, 0.0))


@triton.jit
def _round_to_byte(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)


@triton.jit
def _plan_taps(
    position: tl.tensor, content_length: tl.tensor, start: tl.tensor, step: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the first tap's index and distance, the tap count and the filter's inverse scale."""
    position = position % (2 * content_length)
    position = tl.minimum(position, 2 * content_length - 1 - position)
    center = start + (position.to(tl.float64) + 0.5) * step
    scale = tl.maximum(step, 1.0)
    first = tl.floor(center - 2 * scale + 0.5)
    distance = (first + 0.5 - center).to(tl.float32)
    tap_count = tl.ceil(4 * scale).to(tl.int32)
    return first.to(tl.int32), distance, tap_count, 1 / scale.to(tl.float32)


@triton.jit(do_not_specialize=["height", "width", "stride"])
def augment(
    images: tl.tensor,
    parameters: tl.tensor,
    frames: tl.tensor,
    mask: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
) -> None:
    crop = tl.program_id(1)
    row = parameters + crop * _ROW_LENGTH  # the indices below follow CropParameters
    content_width = tl.load(row + 7).to(tl.int32)
    content_height = tl.load(row + 8).to(tl.int32)
    if content_width > 0:
        image = images + tl.load(row).to(tl.int64)
        image_width = tl.load(row + 1).to(tl.int32)
        image_height = tl.load(row + 2).to(tl.int32)

        # Undo the transposition, then the flips.
        pixel = tl.program_id(0) * _PIXELS_PER_PROGRAM + tl.arange(0, _PIXELS_PER_PROGRAM)
        in_bounds = pixel < height * width
        output_x, output_y = pixel % width, pixel // width % height
        is_transposed = tl.load(row + 11) != 0
        x = tl.where(is_transposed, output_y, output_x)
        y = tl.where(is_transposed, output_x, output_y)
        x = tl.where(tl.load(row + 9) != 0, width - 1 - x, x)
        y = tl.where(tl.load(row + 10) != 0, height - 1 - y, y)

        first_x, distance_x, tap_count_x, scale_x = _plan_taps(
            x, content_width, tl.load(row + 3), tl.load(row + 5)
        )
        first_y, distance_y, tap_count_y, scale_y = _plan_taps(
            y, content_height, tl.load(row + 4), tl.load(row + 6)
        )
        channel = tl.arange(0, 4)[None, :]
        color = tl.zeros([_PIXELS_PER_PROGRAM, 4], tl.float32)
        weight_sum_y = tl.zeros([_PIXELS_PER_PROGRAM], tl.float32)
        tap_y = tl.full([], 0, tl.int32)
        while tap_y < tap_count_y:
            source_y = first_y + tap_y
            has_row = (source_y >= 0) & (source_y < image_height)
            row_color = tl.zeros([_PIXELS_PER_PROGRAM, 4], tl.float32)
            weight_sum_x = tl.zeros([_PIXELS_PER_PROGRAM], tl.float32)
            tap_x = tl.full([], 0, tl.int32)
            while tap_x < tap_count_x:
                source_x = first_x + tap_x
                has_column = (source_x >= 0) & (source_x < image_width)
                source = 3 * (source_y.to(tl.int64) * image_width + source_x)
                is_readable = (has_row & has_column)[:, None] & (channel < 3)
                value = tl.load(image + source[:, None] + channel, is_readable, 0)
                weight_x = _compute_bicubic_weight((distance_x + tap_x) * scale_x)
                weight_x = tl.where(has_column, weight_x, 0.0)
                row_color += weight_x[:, None] * value.to(tl.float32)
                weight_sum_x += weight_x
                tap_x += 1
            weight_y = _compute_bicubic_weight((distance_y + tap_y) * scale_y)
            weight_y = tl.where(has_row, weight_y, 0.0)
            color += weight_y[:, None] * _round_to_byte(row_color / weight_sum_x[:, None])
            weight_sum_y += weight_y
            tap_y += 1
        color = _round_to_byte(color / weight_sum_y[:, None])

        contrast = tl.load(row + 12).to(tl.float32)
        gain = tl.load(row + 13 + channel, channel < 3, 0.0).to(tl.float32)
        pivot = tl.load(row + 16).to(tl.float32)
        color = _round_to_byte(((color - pivot) * contrast + pivot) * gain)
        output = frames + 3 * (crop.to(tl.int64) * height * width + pixel)[:, None] + channel
        tl.store(output, color.to(tl.uint8), in_bounds[:, None] & (channel < 3))

        # A cell is valid if its first source pixel is content. That pixel's lane writes it.
        cell = (crop * (height // stride) + output_y // stride) * (width // stride)
        cell += output_x // stride
        is_first = (x % stride == 0) & (y % stride == 0)
        tl.store(mask + cell, (x < content_width) & (y < content_height), in_bounds & is_first)
