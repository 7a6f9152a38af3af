"""One image to count, opened and decoded at most once."""

import copy
import threading
from collections.abc import Callable
from functools import cached_property

from psgcnet.inference.scale_search import ScaleCache
from psgcnet.media.images import ImageSource, Source, open_image
from psgcnet.media.pixels import Box, RegionReader


class CountRequest:
    """A source, the `box` of it to count (by default all), and a callback for its tiles.

    The frames of one video share a `scale_cache`.
    """

    def __init__(
        self,
        source: Source | ImageSource,
        box: Box | None = None,
        on_progress: Callable[[float], None] | None = None,
        scale_cache: ScaleCache | None = None,
    ) -> None:
        self.source = source
        self.box = box
        self.on_progress = on_progress
        self.scale_cache = scale_cache
        self._lock = threading.Lock()
        self._reader: RegionReader | None = None
        self._reader_scale = 0.0

    @cached_property
    def image(self) -> ImageSource:
        return open_image(self.source)

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        """Decode the image, unless the previous call's pixels have enough resolution."""
        with self._lock:
            if self._reader is None or not self._can_reuse(self._reader, scale):
                self._reader = self.image.decode(scale, white_level)
                self._reader_scale = scale
            return self._reader

    def copy_without_progress(self) -> "CountRequest":
        """The copy starts with the pixels that this request has decoded."""
        request = copy.copy(self)
        request.on_progress = None
        return request

    def _can_reuse(self, reader: RegionReader, scale: float) -> bool:
        if reader.patch is None:  # a windowed raster: a preview must not read it at full size
            return scale == self._reader_scale
        return scale <= self._reader_scale or reader.decoded_size == reader.size
