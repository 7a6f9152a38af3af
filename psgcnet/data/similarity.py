"""Detecting whether two images show the same scene."""

import math

import numpy as np
from numpy.typing import NDArray

from psgcnet.errors import InputError
from psgcnet.media.images import ImageSource

_THUMBNAIL_SIDE = 96
_MAX_PIXELS = 64_000_000  # larger images are mosaics, and slow to decode
_MIN_CORRELATION = 0.25  # unrelated photos reach about 0.06, and adjacent video frames 0.9

type Spectrum = NDArray[np.complex128]


def compute_spectrum(image: ImageSource) -> Spectrum | None:
    """Return the unit-magnitude Fourier transform of a thumbnail, or None if there is none."""
    if min(image.size) < _THUMBNAIL_SIDE // 2 or math.prod(image.size) > _MAX_PIXELS:
        return None
    size = (min(_THUMBNAIL_SIDE, image.size[0]), min(_THUMBNAIL_SIDE, image.size[1]))
    try:
        reader = image.decode(min(_THUMBNAIL_SIDE / min(image.size), 1))
        gray = reader.read((0, 0, *image.size), size).rgb.mean(2)
    except InputError:  # training or evaluation reports it
        return None
    window = np.outer(np.hanning(size[1]), np.hanning(size[0]))
    spectrum = np.fft.rfft2((gray - gray.mean()) * window)
    return spectrum / np.maximum(np.abs(spectrum), 1e-6)


def is_same_scene(first: Spectrum | None, second: Spectrum | None) -> bool:
    """Compare by phase correlation, which tolerates a shift and a change of exposure."""
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool(np.fft.irfft2(first * second.conj()).max() > _MIN_CORRELATION)
