"""Converting a tile to the runner's input, and the runner's output to the tile's density."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.errors import NumericalError
from psgcnet.inference.masks import compute_cell_weights, may_have_blank_blocks
from psgcnet.inference.tiling import Tile, TileOutput
from psgcnet.media.gpu_decoding import DeviceImage
from psgcnet.media.pixels import RegionReader, pad_symmetric
from psgcnet.model.metadata import STRIDE, compute_density_size
from psgcnet.runtime.runner import Frame, Outputs, Runner


class TileInput(NamedTuple):
    frame: Frame | None  # None if no cell counts, so that the network is skipped
    cell_weights: NDArray | None = None


def read_tile(reader: RegionReader, tile: Tile, runner: Runner) -> TileInput:
    """Resample, mask and pad a tile, and start its upload."""
    patch = reader.read(tile.box, tile.size)
    cell_weights = compute_cell_weights(patch)
    if cell_weights is not None and not cell_weights.any():
        return TileInput(None)
    frame = pad_symmetric(patch.rgb, runner.metadata.export.get("min_size", (1, 1)))
    return TileInput(runner.upload(frame), cell_weights)


def slice_device_tile(image: DeviceImage, tile: Tile, runner: Runner) -> TileInput | None:
    """Return a view of GPU memory, or None if the tile needs resampling, padding or masking."""
    left, top, right, bottom = map(int, tile.box)
    if (left, top, right, bottom) != tile.box or (right - left, bottom - top) != tile.size:
        return None
    if np.less(tile.size, runner.metadata.export.get("min_size", (1, 1))).any():
        return None
    frame = image.tensor[top:bottom, left:right]
    if may_have_blank_blocks(frame[::STRIDE, ::STRIDE].cpu().numpy()):
        return None
    return TileInput(frame)


def extract_tile_output(
    outputs: Outputs | None, tile: Tile, cell_weights: NDArray | None
) -> TileOutput:
    """Crop and mask the runner's outputs for one tile. They are None for a skipped tile."""
    columns, rows = map(compute_density_size, tile.size)
    if outputs is None:
        return TileOutput(tile.crop_to_core(np.zeros((1, rows, columns), np.float32)))
    density = outputs.get_class_density()[:, :rows, :columns]
    if not np.isfinite(density).all():
        raise NumericalError("the density is not finite", 'export or load with `precision="fp32"`')
    if cell_weights is None:
        core = tile.crop_to_core(density)
        return TileOutput(core, outputs.embedding, core[0].size)
    area = float(tile.crop_to_core(cell_weights).sum())
    return TileOutput(tile.crop_to_core(density * cell_weights), outputs.embedding, area)
