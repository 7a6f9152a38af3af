"""Which density cells count: not those on nodata, and not those in areas of uniform color.

Black frames, letterbox bars and a mosaic's border contain no objects, but a network's output is
never exactly zero, and over a large area it adds up.
"""

import numpy as np
from numpy.typing import NDArray

from psgcnet.media.pixels import Patch
from psgcnet.model.metadata import STRIDE, compute_density_size

_BLOCK_SIDE = 32  # pixels. A block is blank if it and its eight neighbors have one color.
_CELLS_PER_BLOCK = _BLOCK_SIDE // STRIDE
_CHANNEL_WEIGHTS = np.array([1 << 16, 1 << 8, 1])  # packs a color into one integer


def compute_cell_weights(patch: Patch) -> NDArray | None:
    """Return the fraction of each density cell that counts, or None if all of every cell does."""
    weights: NDArray | None = None
    if may_have_blank_blocks(patch.rgb[::STRIDE, ::STRIDE]):
        rows, columns = map(compute_density_size, patch.rgb.shape[:2])
        is_blank = _find_blank_blocks(patch.rgb, _BLOCK_SIDE)
        weights = ~is_blank.repeat(_CELLS_PER_BLOCK, 0).repeat(_CELLS_PER_BLOCK, 1)[:rows, :columns]
    if patch.valid is None:
        return weights
    valid_fractions = _compute_valid_fractions(patch.valid)
    return valid_fractions if weights is None else weights * valid_fractions


def may_have_blank_blocks(subsampled_rgb: NDArray[np.uint8]) -> bool:
    """A cheap necessary condition, from one pixel of each density cell."""
    # A blank block's first pixel equals those of its neighbors. Looking for 2x2 such blocks takes
    # few calls, and rejects most photographs.
    colors = subsampled_rgb[::_CELLS_PER_BLOCK, ::_CELLS_PER_BLOCK] @ _CHANNEL_WEIGHTS
    is_equal_x = colors[:, 1:] == colors[:, :-1]
    is_uniform = is_equal_x[1:] & is_equal_x[:-1] & (colors[1:, 1:] == colors[:-1, 1:])
    if is_uniform.size and not is_uniform.any():
        return False
    return bool(_find_blank_blocks(subsampled_rgb, _CELLS_PER_BLOCK).any())


def _find_blank_blocks(rgb: NDArray[np.uint8], side: int) -> NDArray[np.bool_]:
    height, width = rgb.shape[:2]
    if height % side or width % side:
        rgb = np.pad(rgb, ((0, -height % side), (0, -width % side), (0, 0)), "edge")
    extremes = []
    for extreme in (np.minimum, np.maximum):
        rows = extreme.reduce(rgb.reshape(len(rgb) // side, side, -1), 1)
        values = extreme.reduce(rows.reshape(len(rows), -1, side, 3), 2)
        values = np.pad(values, ((1, 1), (1, 1), (0, 0)), "edge")
        values = extreme(extreme(values[:-2], values[1:-1]), values[2:])
        extremes.append(extreme(extreme(values[:, :-2], values[:, 1:-1]), values[:, 2:]))
    return (extremes[0] == extremes[1]).all(2)


def _compute_valid_fractions(valid: NDArray[np.bool_]) -> NDArray[np.float32]:
    height, width = valid.shape
    row_count = compute_density_size(height)
    valid = np.pad(valid, ((0, -height % STRIDE), (0, -width % STRIDE)), "edge")
    column_sums = valid.reshape(row_count, STRIDE, -1).sum(1, dtype=np.uint8)
    pixel_counts = column_sums.reshape(row_count, -1, STRIDE).sum(2, dtype=np.float32)
    return pixel_counts / np.float32(STRIDE**2)
