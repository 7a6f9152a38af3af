"""Decoded training images in one flat GPU buffer."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import torch

from psgcnet.media.images import ImageSource
from psgcnet.media.pixels import RegionReader, Size
from psgcnet.runtime import cuda


class StoredImage(NamedTuple):
    offset: int
    size: Size  # as decoded


class ImageStore:
    """A ring buffer: when it is full, a new image overwrites the oldest ones.

    Uploads are ordered on the current stream, after the kernels that read the old content.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.buffer = torch.empty(capacity, dtype=torch.uint8, device=device)
        self._images: OrderedDict[int, StoredImage] = OrderedDict()
        self._cursor = 0

    def get(self, image: ImageSource) -> StoredImage | None:
        return self._images.get(id(image))

    def accepts(self, reader: RegionReader) -> bool:
        """Windowed rasters, images with nodata and images over the capacity stay on the host."""
        patch = reader.patch
        if patch is None or patch.rgb.size > len(self.buffer):
            return False
        return patch.valid is None or bool(patch.valid.all())

    def add(self, image: ImageSource, reader: RegionReader) -> None:
        assert reader.patch is not None
        rgb = reader.patch.rgb
        if self._cursor + rgb.size > len(self.buffer):
            self._evict(len(self.buffer))
            self._cursor = 0
        stop = self._cursor + rgb.size
        self._evict(stop)

        pinned = cuda.allocate_pinned(rgb.shape, torch.uint8, self.buffer.device)
        np.copyto(pinned.numpy(), rgb)
        self.buffer[self._cursor : stop].copy_(pinned.view(-1), non_blocking=True)
        self._images[id(image)] = StoredImage(self._cursor, reader.decoded_size)
        self._cursor = stop

    def _evict(self, stop: int) -> None:
        """Remove the images that start between the cursor and `stop`, which are the oldest."""
        while self._images and self._cursor <= next(iter(self._images.values())).offset < stop:
            self._images.popitem(last=False)
