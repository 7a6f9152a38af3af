"""Reading any region of a decoded image as 8-bit RGB, at any size."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Size = tuple[int, int]  # width, height
type Box = tuple[float, float, float, float]  # left, top, right, bottom

_MIRROR_STEP = 4  # subsampling of the distance transform, in pixels

_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MAX_SAMPLED_PIXELS = 1 << 20
_MIN_FLOAT_FILL_VALUE = 1e30
_OUTLIER_FACTOR = 4  # times the 99th percentile
_MAX_OVERSHOOT = 1.25  # reflectance exceeds 1 on specular surfaces
# The brightest values, as a fraction of the white level. The second is typical of 8-bit imagery.
_MIN_EXPOSURE, _TARGET_EXPOSURE = 0.5, 0.8
_MAX_REFLECTANCE_WHITE_LEVEL = 4


class Patch(NamedTuple):
    rgb: NDArray[np.uint8]  # (H, W, 3)
    valid: NDArray[np.bool_] | None = None  # (H, W), false where transparent or nodata


@dataclass(frozen=True)
class RegionReader:
    """An image's pixels, in memory or on disk, possibly decoded at a reduced size."""

    size: Size  # of the image; boxes are in these coordinates
    decoded_size: Size
    read_window: Callable[[int, int, int, int], Patch]  # takes a box in decoded pixels
    byte_count: int = 0  # memory held
    patch: Patch | None = None  # the whole image, if it is in memory

    @classmethod
    def from_patch(cls, patch: Patch, size: Size) -> Self:
        def read_window(left: int, top: int, right: int, bottom: int) -> Patch:
            window = np.s_[top:bottom, left:right]
            return Patch(patch.rgb[window], None if patch.valid is None else patch.valid[window])

        height, width = patch.rgb.shape[:2]
        byte_count = sum(array.nbytes for array in patch if array is not None)
        return cls(size, (width, height), read_window, byte_count, patch)

    def read(self, box: Box, size: Size) -> Patch:
        """Resample `box` to `size` with Pillow's antialiased bicubic filter."""
        if size == self.size == self.decoded_size and box == (0, 0, *size):
            return _fill_invalid_pixels(self.read_window(0, 0, *size))

        corners = convert_box_to_decoded(box, self.size, self.decoded_size)
        steps = (corners[1] - corners[0]) / size
        is_aligned = (steps == 1).all() and (corners % 1 == 0).all()

        # The window includes the filter's support, so that adjacent boxes join without a seam.
        support = 0 if is_aligned else math.ceil(2 * max(*steps, 1)) + 1
        start = np.maximum(np.floor(corners[0]) - support, 0).astype(int)
        stop = np.minimum(np.ceil(corners[1]) + support, self.decoded_size).astype(int)
        rgb, valid = _fill_invalid_pixels(self.read_window(*start.tolist(), *stop.tolist()))
        if is_aligned:
            return Patch(rgb, valid)

        window_box = tuple((corners - start).ravel())
        rgb = np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC, window_box))
        if valid is not None:
            mask = Image.fromarray(valid).resize(size, Image.Resampling.NEAREST, window_box)
            valid = np.asarray(mask)
        return Patch(rgb, valid)


def convert_box_to_decoded(box: Box, size: Size, decoded_size: Size) -> NDArray[np.float64]:
    """Return [[left, top], [right, bottom]] in the pixels of an image decoded at `decoded_size`."""
    corners = np.reshape(box, (2, 2)) * np.divide(decoded_size, size)
    return corners.round(6).clip(0, decoded_size)


def pad_symmetric(rgb: NDArray[np.uint8], min_size: Size) -> NDArray[np.uint8]:
    """Pad the right and bottom edges by reflection, up to `min_size`.

    Constant padding would shift the network's pooled features, and so the count of the real pixels.
    """
    bottom = max(min_size[1] - rgb.shape[0], 0)
    right = max(min_size[0] - rgb.shape[1], 0)
    if not (bottom or right):
        return rgb
    return np.pad(rgb, ((0, bottom), (0, right), (0, 0)), "symmetric")


def _fill_invalid_pixels(patch: Patch) -> Patch:
    """Reflect the valid pixels into the invalid ones, for the reason given in `pad_symmetric`."""
    rgb, valid = patch
    if valid is None or valid.all():
        return Patch(rgb)
    if not valid.any():
        return patch
    from scipy.ndimage import distance_transform_edt

    coarse_invalid = ~valid[::_MIRROR_STEP, ::_MIRROR_STEP]
    nearest = distance_transform_edt(coarse_invalid, return_distances=False, return_indices=True)
    invalid = np.array(np.nonzero(~valid), np.int32)
    boundary = nearest[:, invalid[0] // _MIRROR_STEP, invalid[1] // _MIRROR_STEP] * _MIRROR_STEP
    max_index = np.subtract(valid.shape, 1)[:, None]
    reflected = np.abs(2 * boundary - invalid) % (2 * max_index + 1)
    sources = tuple(max_index - np.abs(max_index - reflected))

    mean_color = rgb[valid][::16].mean(0).astype(np.uint8)
    rgb = rgb.copy()
    rgb[tuple(invalid)] = np.where(valid[sources][:, None], rgb[sources], mean_color)
    return Patch(rgb, valid)


def estimate_white_level(values: NDArray, valid: NDArray[np.bool_] | None = None) -> float:
    """Return the value that maps to 255, for (H, W, bands) `values` of a whole image.

    It is the smallest standard range (0 to 1; 8, 10, 12, 14 or 16 bits) that holds the brightest
    values. If they fill less than half of it, they are scaled to a typical exposure instead.
    """
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _MAX_SAMPLED_PIXELS))
    sample = values[::step, ::step]
    if valid is not None:
        sample = sample[valid[::step, ::step]]
    min_level = 0 if values.dtype.kind == "f" else 255
    brightness = _estimate_brightness(sample)
    if brightness is None:
        return float(max(min_level, 1))

    fitting = (level for level in _STANDARD_WHITE_LEVELS if brightness <= level * _MAX_OVERSHOOT)
    level = float(next(fitting, brightness))
    if brightness < level * _MIN_EXPOSURE:
        return float(max(brightness / _TARGET_EXPOSURE, min_level))
    return level


def _estimate_brightness(values: NDArray) -> float | None:
    """Return the 99.9th percentile of the positive values, without fill values and outliers."""
    values = values.astype(np.float64).ravel()
    values = values[(values > 0) & (values < _MIN_FLOAT_FILL_VALUE)]  # also removes NaN
    if not values.size:
        return None
    # Saturated areas and undeclared nodata have the value 2^n - 1, and may be of any size.
    max_value = values.max()
    if math.log2(max_value + 1).is_integer() and values.min() < max_value:
        values = values[values < max_value]
    inliers = values[values <= _OUTLIER_FACTOR * np.quantile(values, 0.99, method="lower")]
    return float(np.quantile(inliers, 0.999, method="lower"))


def select_white_level(image_level: float, model_level: float | None) -> float:
    """Use the training data's level for a darker image, so that it is not brightened.

    A level in integer units does not apply to reflectance, which it would turn black.
    """
    if model_level is None or (image_level <= _MAX_REFLECTANCE_WHITE_LEVEL and model_level >= 255):
        return image_level
    return max(image_level, model_level)


def combine_white_levels(levels: Iterable[float | None]) -> float | None:
    """Return one white level for a dataset, or None if all of its images have 8 bits.

    It is the upper quartile, so a few saturated images do not darken the others.
    """
    known_levels = [level for level in levels if level]
    return float(np.quantile(known_levels, 0.75, method="lower")) if known_levels else None


def convert_to_rgb(values: NDArray, white_level: float | None) -> NDArray[np.uint8]:
    """Convert (H, W, 1 or 3) values of any dtype to 8-bit RGB, mapping `white_level` to 255."""
    if values.dtype != np.uint8:
        with np.errstate(over="ignore"):  # nodata is often the largest float
            scaled = np.nan_to_num(values.astype(np.float32) * (255 / (white_level or 255)))
        values = scaled.clip(0, 255).round().astype(np.uint8)
    if values.shape[2] == 1:
        return values.repeat(3, 2)
    return np.ascontiguousarray(values)
