"""The windows of a set of images, rasters and videos: drawing them at random, and reading them."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psgcnet.errors import PsgcnetError
from psgcnet.media.images import ImageSource, open_image
from psgcnet.media.keyframes import list_keyframes, read_keyframe
from psgcnet.media.pixels import Box, Patch
from psgcnet.media.video import is_video
from psgcnet.media.windows import WindowGrid

logger = logging.getLogger(__name__)

_list_keyframes = cache(list_keyframes)


class Window(NamedTuple):
    path: str  # of the input, absolute
    frame: int | None  # in a video
    box: Box

    def open_image(self) -> ImageSource:
        path = Path(self.path)
        if self.frame is None:
            return open_image(path)
        return read_keyframe(path, _list_keyframes(path)[self.frame])


class WindowSource:
    """Draws each window once, from one input after another. Thread-safe.

    `get_side` gives the approximate size of an image's windows, in its pixels.
    """

    def __init__(
        self, paths: Sequence[Path], get_side: Callable[[ImageSource], ArrayLike], seed: int = 0
    ) -> None:
        self._get_side = get_side
        self._random = np.random.default_rng(seed)
        order = self._random.permutation(len(paths))
        self._queue = deque(self._generate_windows(paths[index]) for index in order)
        self._lock = threading.Lock()

    def draw(self) -> Window | None:
        """Return None when all windows have been drawn."""
        with self._lock:
            while self._queue:
                if window := next(self._queue[0], None):
                    self._queue.rotate(-1)
                    return window
                self._queue.popleft()
        return None

    def create_grid(self, image: ImageSource) -> WindowGrid:
        return WindowGrid.from_side(image.size, self._get_side(image))

    def _generate_windows(self, path: Path) -> Iterator[Window]:
        try:
            frames: Sequence[int | None] = list(_list_keyframes(path)) if is_video(path) else [None]
            grid = self.create_grid(Window(str(path), frames[0], (0, 0, 0, 0)).open_image())
        except (PsgcnetError, OSError) as error:
            logger.warning("skipped %s", error)
            return
        for index in self._random.permutation(len(frames) * len(grid)):
            frame_index, window_index = divmod(index, len(grid))
            box = tuple(grid.get_boxes(window_index).tolist())
            yield Window(str(path), frames[frame_index], box)


def is_mostly_nodata(patch: Patch) -> bool:
    return patch.valid is not None and bool(patch.valid.mean() < 0.5)
