"""Nearest-neighbor distances between objects, and the training scale that they suggest."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.records import Points, Sample

# Nearest-neighbor distances at the network's input, in pixels.
_MIN_SPACING = 15
_UPSCALED_SPACING = 24
_MAX_SPACING = 64
_DOWNSCALED_SPACING = 32

_MIN_SCALE = 0.25
_MAX_SCALE = 4.0
_MIN_DOWNSCALED_SIZE = 2048  # of the longer side
_MIN_POINTS_FOR_DOWNSCALING = 20  # per image
_MAX_MEASURED_IMAGES = 1000
_MAX_BRUTE_FORCE_POINTS = 120  # up to here a k-d tree is no faster, and SciPy is slow to import


def compute_neighbor_distances(points: Points) -> NDArray[np.float64]:
    """Return each point's distance to its nearest neighbor, or infinity if it has none."""
    if len(points) <= _MAX_BRUTE_FORCE_POINTS:
        x, y = np.asarray(points, np.float64).T
        squared_distances = (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2
        np.fill_diagonal(squared_distances, np.inf)
        return np.sqrt(squared_distances.min(1, initial=np.inf))
    from scipy.spatial import KDTree

    distances, _ = KDTree(points).query(points, k=[2])  # the nearest point is the point itself
    return distances[:, 0]


def compute_spacing(samples: Sequence[Sample], quantile: float = 0.5) -> float | None:
    """Return a quantile of the nearest-neighbor distances in pixels, or None if there are none."""
    if not samples:
        return None
    step = len(samples) // _MAX_MEASURED_IMAGES + 1
    distances = np.concatenate(
        [compute_neighbor_distances(sample.points) for sample in samples[::step]]
    )
    distances = distances[np.isfinite(distances) & (distances > 0)]
    return float(np.quantile(distances, quantile)) if len(distances) else None


def suggest_scale(samples: Sequence[Sample]) -> float:
    """Return a factor that upscales dense objects, or downscales large images of sparse ones."""
    median_spacing = compute_spacing(samples)
    low_spacing = compute_spacing(samples, quantile=0.1)
    if median_spacing is None or low_spacing is None:
        return 1.0
    if median_spacing < _MIN_SPACING:
        scale = round(2 * _UPSCALED_SPACING / median_spacing) / 2  # a multiple of 0.5
        return min(scale, _MAX_SCALE)

    # A few distant objects can still be small. Only many that are never close are surely large.
    median_point_count = np.median([len(sample.points) for sample in samples])
    if low_spacing > _MAX_SPACING and median_point_count >= _MIN_POINTS_FOR_DOWNSCALING:
        median_size = float(np.median([max(sample.image.size) for sample in samples]))
        scale = max(
            _DOWNSCALED_SPACING / low_spacing, _MIN_DOWNSCALED_SIZE / median_size, _MIN_SCALE
        )
        return round(min(scale, 1.0), 2)
    return 1.0
