"""Rendering crops on the host. `kernels/augmentation.py` does the same on a GPU."""

import threading
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.media.pixels import RegionReader, pad_symmetric
from psgcnet.model.metadata import STRIDE
from psgcnet.train.crop_sampling import CACHE_BYTES, ColorJitter, CropDescription, orient_crop

CONTRAST_PIVOT = 115  # the gray level that a change of contrast leaves unchanged


class Crop(NamedTuple):
    rgb: NDArray[np.uint8]  # (H, W, 3)
    mask: NDArray[np.bool_]  # (H / 8, W / 8), false on padding, nodata and ignored regions


class CropRenderer:
    """Renders descriptions from an LRU cache of decoded images. Thread-safe."""

    def __init__(self, white_level: float | None = None, cache_bytes: int = CACHE_BYTES) -> None:
        self._white_level = white_level
        self._cache_bytes = cache_bytes
        self._readers: OrderedDict[int, RegionReader] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def render(self, description: CropDescription) -> Crop:
        patch = self.decode(description).read(description.box, description.content_size)
        rgb = np.array(pad_symmetric(patch.rgb, description.size))
        valid = np.zeros(rgb.shape[:2], bool)
        content_width, content_height = description.content_size
        valid[:content_height, :content_width] = True if patch.valid is None else patch.valid
        mask = valid.reshape(len(valid) // STRIDE, STRIDE, -1).any(1)
        mask = mask.reshape(len(mask), -1, STRIDE).any(2)

        if description.color is not None:
            _jitter_colors(rgb, description.color)
        orient = partial(
            orient_crop,
            flip_x=description.flip_x,
            flip_y=description.flip_y,
            transpose=description.transpose,
        )
        rgb, mask = orient(rgb), orient(mask)
        if description.ignored_cells is not None:
            mask = mask & ~description.ignored_cells
        return Crop(rgb, mask)

    def decode(self, description: CropDescription) -> RegionReader:
        image = description.sample.image
        key = id(image)
        with self._lock:
            if key in self._readers:
                self._readers.move_to_end(key)
                return self._readers[key]
        reader = image.decode(description.decode_scale, self._white_level)
        with self._lock:
            if key not in self._readers:
                self._readers[key] = reader
                self._cached_bytes += reader.byte_count
            while self._cached_bytes > self._cache_bytes:
                _, evicted = self._readers.popitem(last=False)
                self._cached_bytes -= evicted.byte_count
        return reader


def _jitter_colors(rgb: NDArray[np.uint8], color: ColorJitter) -> None:
    levels = (np.arange(256) - CONTRAST_PIVOT) * color.contrast + CONTRAST_PIVOT
    tables = (levels * color.brightness * color.tint[:, None]).clip(0, 255).round()
    for channel, table in enumerate(tables.astype(np.uint8)):
        rgb[..., channel] = table.take(rgb[..., channel])
