"""The images of a session's first step, on which the user measures an object."""

import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from psgcnet.errors import InputError, PsgcnetError
from psgcnet.labeling.window_source import Window, WindowSource
from psgcnet.survey.window_files import read_window

_SIDE = 3072

logger = logging.getLogger(__name__)


class Overview(NamedTuple):
    number: int  # differs between consecutive overviews, so that the page reloads the image
    window: Window
    jpeg: bytes


class OverviewSource:
    """Draws large windows that are readable and not blank, and starts again after the last."""

    def __init__(self, paths: Sequence[Path], seed: int) -> None:
        self._paths = paths
        self._seed = seed
        self._images: Iterator[tuple[Window, bytes]] = iter(())
        self._drawn_count = 0

    def draw(self) -> Overview:
        if (image := next(self._images, None)) is None:
            self._images = self._generate_images()
            if (image := next(self._images, None)) is None:
                raise InputError("no input is readable", "check the files", path=self._paths[0])
        self._drawn_count += 1
        return Overview(self._drawn_count, *image)

    def _generate_images(self) -> Iterator[tuple[Window, bytes]]:
        source = WindowSource(self._paths, lambda image: _SIDE, self._seed)
        while window := source.draw():
            try:
                patch = read_window(window.open_image().decode(), window.box)
            except (PsgcnetError, OSError) as error:
                logger.warning("skipped %s", error)
                continue
            if patch.valid is None or patch.valid.any():
                rgb = patch.rgb if patch.valid is None else patch.rgb * patch.valid[..., None]
                Image.fromarray(rgb).save(buffer := io.BytesIO(), "JPEG", quality=92)
                yield window, buffer.getvalue()
