"""Pooling in context windows.

With global pooling, a network predicts different densities on a full image than on its training
crops. Here each pooling operation covers one square window of a grid that starts at the top-left
corner, while the convolutions still see the whole image. Partial windows at the right and bottom
edges average only their own cells. `window` is a size in feature map cells; None pools globally.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def gate_by_window(
    x: Tensor, features: Tensor, gate: Callable[[Tensor], Tensor], window: int | None
) -> Tensor:
    """Return x * gate(mean of `features` in each window). Both tensors are (B, C, H, W)."""
    height, width = x.shape[2:]
    is_exporting = torch.compiler.is_exporting()
    if window is None or (not is_exporting and max(height, width) <= window):
        return x * gate(_compute_global_mean(features)).to(x.dtype)

    means = F.avg_pool2d(features, window, ceil_mode=True, count_include_pad=False)
    gates = gate(means).to(x.dtype)
    if not is_exporting:
        return x * crop_top_left(F.interpolate(gates, scale_factor=window), height, width)

    # A crop is a view in PyTorch but a copy in an exported graph. This form writes the map once.
    window_rows = torch.arange(height, device=x.device) // window
    window_columns = torch.arange(width, device=x.device) // window
    column_one_hot = torch.arange(gates.shape[3], device=x.device)[:, None] == window_columns
    return x * (gates @ column_one_hot.to(x.dtype)).index_select(2, window_rows)


class WindowedSqueezeExcite(nn.Module):
    """timm's squeeze-and-excitation block, with window pooling instead of global pooling."""

    def __init__(self, block: nn.Module, window: int | None) -> None:
        super().__init__()
        self.window = window
        for name, layer in block.named_children():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        return gate_by_window(x, x, self._compute_gate, self.window)

    def _compute_gate(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x


def crop_top_left(x: Tensor, height: int, width: int) -> Tensor:
    """Return x[:, :, :height, :width], in a form that exports with dynamic shapes."""
    return torch.ops.aten.slice(torch.ops.aten.slice(x, 2, 0, height), 3, 0, width)


def apply_pooled_branch(
    x: Tensor, bins: int, branch: Callable[[Tensor], Tensor], window: int | None
) -> Tensor:
    """Average-pool each window to `bins` x `bins`, apply `branch`, and upsample bilinearly.

    Both resampling steps are matrix products, which export with dynamic shapes. Adaptive pooling
    does not.
    """
    batch_size, channels, height, width = x.shape
    pool_y, upsample_y = _build_resampling_matrices(height, bins, window, x)
    pool_x, upsample_x = _build_resampling_matrices(width, bins, window, x)
    row_count = pool_y.shape[0] // bins
    column_count = pool_x.shape[0] // bins

    # Move the windows into the batch dimension, so that `branch` sees each one separately.
    grid = pool_y @ (x @ pool_x.T)
    grid = grid.reshape(batch_size, channels, row_count, bins, column_count, bins)
    windows = grid.permute(0, 2, 4, 1, 3, 5).reshape(-1, channels, bins, bins)

    windows = branch(windows).reshape(batch_size, row_count, column_count, channels, bins, bins)
    grid = windows.permute(0, 3, 1, 4, 2, 5)
    grid = grid.reshape(batch_size, channels, row_count * bins, column_count * bins)
    return (upsample_y.T @ grid) @ upsample_x


def _compute_global_mean(x: Tensor) -> Tensor:
    """Return the spatial mean (B, C, 1, 1)."""
    if x.requires_grad:
        # The gradient of sum() is a view. That of mean() is a new tensor in another memory layout.
        return x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3])
    if x.dtype == torch.float16:
        # A runtime may accumulate an FP16 ReduceMean in FP16, which overflows on large images.
        return x.float().mean((2, 3), keepdim=True).to(x.dtype)
    return x.mean((2, 3), keepdim=True)


def _build_resampling_matrices(
    length: int, bins: int, window: int | None, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the pooling and upsampling matrices of one axis, both (window_count * bins, length).

    They have the dtype and device of `like`.
    """
    if window is None:
        window_count, window = 1, length
    else:
        window_count = (length + window - 1) // window
    cell_indices = torch.arange(length, device=like.device)
    row_indices = torch.arange(window_count * bins, device=like.device)[:, None]
    window_start = row_indices // bins * window
    bin_index = row_indices % bins
    window_length = (cell_indices[-1:] + 1 - window_start).clamp(max=window)
    offset = cell_indices - window_start

    # A bin averages every cell that it overlaps, as in adaptive_avg_pool2d.
    ends_after_bin_start = (offset + 1) * bins > bin_index * window_length
    starts_before_bin_end = offset * bins < (bin_index + 1) * window_length
    in_bin = (ends_after_bin_start & starts_before_bin_end).float()
    pool = in_bin / in_bin.sum(1, keepdim=True)

    # A cell interpolates linearly between the two nearest bins of its own window.
    position = ((offset + 0.5) * bins / window_length - 0.5).clamp(0, bins - 1)
    in_window = (offset >= 0) & (offset < window_length)
    upsample = (1 - (position - bin_index).abs()).clamp(min=0) * in_window.float()
    return pool.to(like.dtype), upsample.to(like.dtype)
