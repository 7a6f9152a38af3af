"""Converting a Pillow image of any mode and bit depth to 8-bit RGB with a validity mask."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from psgcnet.media.pixels import Patch, convert_to_rgb, estimate_white_level, select_white_level

HIGH_BIT_DEPTH_MODES = ("I", "I;16", "I;16B", "I;16L", "F")

# Pillow has no 16-bit mode with several bands, and unpacks only the high byte of such a PNG. These
# raw modes unpack the low bytes of the same data, into the given bands.
_LOW_BYTE_LAYOUTS = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}


class Samples(NamedTuple):
    """High-bit-depth pixels, before scaling."""

    values: NDArray  # (H, W, 1 or 3)
    valid: NDArray[np.bool_] | None

    def estimate_white_level(self) -> float:
        return estimate_white_level(self.values, self.valid)

    def convert_to_patch(self, model_white_level: float | None) -> Patch:
        white_level = select_white_level(self.estimate_white_level(), model_white_level)
        return Patch(convert_to_rgb(self.values, white_level), self.valid)


def convert_to_patch(image: Image.Image, white_level: float | None) -> Patch:
    if image.mode in HIGH_BIT_DEPTH_MODES:
        return read_gray_samples(image).convert_to_patch(white_level)
    if image.has_transparency_data:
        # Only alpha 0 is transparent, because many files tag their infrared band as alpha.
        rgba = np.asarray(image.convert("RGBA"))
        return Patch(rgba[..., :3], rgba[..., 3] > 0)
    return Patch(np.asarray(image if image.mode == "RGB" else image.convert("RGB")))


def read_gray_samples(image: Image.Image) -> Samples:
    values = np.asarray(image)[..., None]
    if image.mode == "F":
        return Samples(values, np.isfinite(values[..., 0]))
    return Samples(values, _mask_transparent_color(values, image))


def is_16_bit_color_png(image: Any) -> bool:
    """`image` must not be loaded yet."""
    return image.format == "PNG" and any(tile.args in _LOW_BYTE_LAYOUTS for tile in image.tile)


def read_16_bit_png_samples(image: Any, second_image: Any, orientation: int) -> Samples:
    """Take two unloaded images of one file, and decode one byte of each sample from each."""
    raw_mode, bands = _LOW_BYTE_LAYOUTS[image.tile[0].args]
    second_image.tile = [tile._replace(args=raw_mode) for tile in second_image.tile]
    if orientation != 1:
        ImageOps.exif_transpose(image, in_place=True)
        ImageOps.exif_transpose(second_image, in_place=True)
    values = np.asarray(image).astype(np.uint16) << 8
    values |= np.asarray(second_image)[..., bands]
    if image.mode == "RGBA":
        return Samples(values[..., :3], values[..., 3] > 0)
    return Samples(values, _mask_transparent_color(values, image))


def _mask_transparent_color(values: NDArray, image: Image.Image) -> NDArray[np.bool_] | None:
    color = image.info.get("transparency")
    return None if color is None else (values != color).any(2)
