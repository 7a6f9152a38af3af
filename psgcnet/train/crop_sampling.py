"""Sampling training crops, without touching pixels.

A crop's description depends only on the seed and its index, so a run resumes exactly, and the host
and the GPU render the same crops.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.classes import index_classes
from psgcnet.data.records import Sample
from psgcnet.data.spacing import compute_neighbor_distances
from psgcnet.media.pixels import Box, Size
from psgcnet.model.metadata import STRIDE

CACHE_BYTES = 2 << 30
_MIN_OBJECT_SIDE, _MAX_OBJECT_SIDE = 4, 32  # in crop pixels, for the targets at a crop's border
_VISITS_PER_POOL = 4  # crops from each image while its pool is in memory


@dataclass(frozen=True)
class Augmentation:
    size: Size
    zoom: float = 1.0  # scale jitter, between 1 / zoom and zoom
    around_points: float = 0.0  # the probability that a crop is placed over an object
    color_jitter: float = 0.0  # the log range of brightness, contrast and tint
    rotate: bool = False  # add vertical flips and transposition, for overhead images
    around_negatives: float = 0.0  # the probability that a crop is placed over a hard negative
    max_angle: float = 0.0  # of the free rotation, in radians


class ColorJitter(NamedTuple):
    brightness: float
    contrast: float
    tint: NDArray[np.float64]  # (3,)


class CropDescription(NamedTuple):
    """Resample `box` to `content_size`, pad to `size`, jitter the colors, flip, then transpose.

    A batch of such crops is then rotated, each by its `angle`; `points` include that rotation.
    """

    sample: Sample
    decode_scale: float  # the largest scale at which any crop reads this image
    box: Box
    content_size: Size
    size: Size
    color: ColorJitter | None
    flip_x: bool
    flip_y: bool
    transpose: bool
    points: NDArray[np.float32]  # (N, 2), in the finished crop
    targets: NDArray[np.float32]  # (N,), the fraction of each object inside the crop
    ignored_cells: NDArray[np.bool_] | None = None  # (H / 8, W / 8), before the rotation
    point_classes: NDArray[np.bool_] | None = None  # (N, C), one-hot; None for one class
    angle: float = 0.0  # in radians, from the x axis toward the y axis


class CropSampler:
    """An infinite sequence of crop descriptions. Thread-safe.

    Args:
        scales: for each sample, the factors along x and y to the model's scale.
        cache_bytes: images are visited in pools of about this decoded size.
        classes: the model's class groups.
        hard_negatives: rows of (sample index, x, y).
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        scales: Sequence[tuple[float, float]],
        augmentation: Augmentation,
        *,
        seed: int = 0,
        cache_bytes: int = CACHE_BYTES,
        classes: Mapping[str, Sequence[str]] | None = None,
        hard_negatives: Sequence[Sequence[float]] = (),
    ) -> None:
        self.samples = samples
        self._hard_negatives = hard_negatives
        self.augmentation = augmentation
        self._scales = scales
        self._seed = seed
        self._classes = classes or {}
        self._get_class_indices = lru_cache(4096)(
            lambda index: index_classes(samples[index], self._classes)
        )

        boxes = (sample.box for sample in samples)
        areas = [(right - left) * (bottom - top) for left, top, right, bottom in boxes]
        self._pool_size = max(int(0.9 * cache_bytes / (3 * np.mean(areas))), 1)
        self._get_order = lru_cache(2)(self._shuffle)
        self._get_neighbor_distances = lru_cache(4096)(
            lambda index: compute_neighbor_distances(samples[index].points)
        )

    def __getitem__(self, crop_index: int) -> CropDescription:
        cycle, position = divmod(crop_index, _VISITS_PER_POOL * len(self.samples))
        sample_index = int(self._get_order(cycle)[position])
        augmentation = self.augmentation
        # The order of the draws is part of the checkpoint format: resumed runs depend on it.
        random = np.random.default_rng([self._seed, 1, crop_index])
        anchor = None
        if self._hard_negatives and random.random() < augmentation.around_negatives:
            row = int(random.integers(len(self._hard_negatives)))
            index, *anchor = self._hard_negatives[row]
            sample_index = int(index)
        corner, extent, content_size = self._sample_window(sample_index, random, anchor)
        color = self._sample_color(random)
        flip_x = random.random() < 0.5
        flip_y = augmentation.rotate and random.random() < 0.5
        width, height = augmentation.size
        transpose = augmentation.rotate and width == height and random.random() < 0.5
        angle = random.uniform(-1, 1) * augmentation.max_angle

        # The points are rotated before the reflections, each of which reverses the angle.
        all_points, targets = self._compute_targets(
            sample_index,
            corner,
            extent,
            content_size,
            angle * (-1) ** (flip_x + flip_y + transpose),
        )
        is_inside = targets > 0
        points = all_points[is_inside].astype(np.float32)
        point_classes = None
        if len(self._classes) > 1:
            class_indices = self._get_class_indices(sample_index)[is_inside]
            point_classes = class_indices[:, None] == np.arange(len(self._classes))
        if flip_x:
            points[:, 0] = width - points[:, 0]
        if flip_y:
            points[:, 1] = height - points[:, 1]
        if transpose:
            points = points[:, ::-1].copy()
        sample = self.samples[sample_index]
        ignored_cells = _find_ignored_cells(
            sample, corner, extent / content_size, augmentation.size
        )
        if ignored_cells is not None:
            ignored_cells = orient_crop(
                ignored_cells, flip_x=flip_x, flip_y=flip_y, transpose=transpose
            )
        return CropDescription(
            sample=sample,
            decode_scale=max(self._scales[sample_index]) * augmentation.zoom,
            box=(*corner.tolist(), *(corner + extent).tolist()),
            content_size=tuple(content_size.tolist()),
            size=augmentation.size,
            color=color,
            flip_x=flip_x,
            flip_y=flip_y,
            transpose=transpose,
            points=points,
            targets=targets[is_inside].astype(np.float32),
            ignored_cells=ignored_cells,
            point_classes=point_classes,
            angle=angle,
        )

    def _shuffle(self, cycle: int) -> NDArray[np.intp]:
        """Order the images in pools that fit in memory, with several passes over each pool."""
        random = np.random.default_rng([self._seed, 0, cycle])
        indices = random.permutation(len(self.samples))
        pools = np.array_split(indices, -(-len(indices) // self._pool_size))
        passes = [random.permutation(pool) for pool in pools for _ in range(_VISITS_PER_POOL)]
        return np.concatenate(passes)

    def _sample_window(
        self, sample_index: int, random: np.random.Generator, anchor: Sequence[float] | None
    ) -> tuple[NDArray, NDArray, NDArray]:
        """Return the window's corner and extent in image pixels, and its size in crop pixels.

        The window contains the point `anchor`, if there is one.
        """
        sample, augmentation = self.samples[sample_index], self.augmentation
        scale = np.multiply(self._scales[sample_index], augmentation.zoom ** random.uniform(-1, 1))
        start, stop = np.reshape(sample.box, (2, 2))
        content_size = np.clip(np.round((stop - start) * scale), 1, augmentation.size).astype(int)
        extent = np.minimum(content_size / scale, stop - start)

        # Sampling past the edges and then clipping shows them about as often as the center.
        corner = random.uniform(start - extent / 4, stop - extent * 3 / 4)
        if anchor is not None:
            corner = np.subtract(anchor, extent * random.random(2))
        elif len(sample.points) and random.random() < augmentation.around_points:
            candidates = sample.points
            if len(self._classes) > 1:  # each class in the image is equally likely
                class_indices = self._get_class_indices(sample_index)
                candidates = candidates[class_indices == random.choice(np.unique(class_indices))]
            corner = random.choice(candidates) - extent * random.random(2)
        return corner.round().clip(start, stop - extent), extent, content_size

    def _sample_color(self, random: np.random.Generator) -> ColorJitter | None:
        log_range = self.augmentation.color_jitter
        if not log_range:
            return None
        brightness, contrast = np.exp(random.uniform(-1, 1, 2) * log_range)
        return ColorJitter(brightness, contrast, np.exp(random.uniform(-1, 1, 3) * log_range / 3))

    def _compute_targets(
        self,
        sample_index: int,
        corner: NDArray,
        extent: NDArray,
        content_size: NDArray,
        angle: float,
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return all points in the rotated crop, and the fraction of each object inside it.

        An object is a square as wide as the distance to its nearest neighbor, clipped to the
        image, so that a whole image has the target 1 for each of its objects.
        """
        sample = self.samples[sample_index]
        scale = content_size / extent
        image_start, image_stop = (np.reshape(sample.box, (2, 2)) - corner) * scale
        points = (sample.points - corner) * scale
        sides = self._get_neighbor_distances(sample_index) * scale.mean()
        radii = np.clip(sides, _MIN_OBJECT_SIDE, _MAX_OBJECT_SIDE)[:, None] / 2
        start = np.maximum(points - radii, image_start)
        stop = np.minimum(points + radii, image_stop)
        visible = np.clip([start, stop], 0, content_size)
        if angle:  # the visible part of each object moves with its center, and may leave the crop
            size = np.array(self.augmentation.size)
            displacement = create_rotation_matrix(angle).T - np.eye(2)
            points = points + (points - size / 2) @ displacement
            visible = (visible + (visible.mean(0) - size / 2) @ displacement).clip(0, size)
        return points, ((visible[1] - visible[0]) / (stop - start)).prod(1)


def create_rotation_matrix(angle: float) -> NDArray[np.float64]:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def orient_crop(array: NDArray, *, flip_x: bool, flip_y: bool, transpose: bool) -> NDArray:
    """Flip, then transpose, the first two axes (y, x)."""
    if flip_x:
        array = array[:, ::-1]
    if flip_y:
        array = array[::-1]
    return array.swapaxes(0, 1) if transpose else array


def _find_ignored_cells(
    sample: Sample, corner: NDArray, pixel_size: NDArray, size: Size
) -> NDArray[np.bool_] | None:
    """Mark the density cells whose center is in an ignored region, as evaluation does.

    `pixel_size` is the size of a crop pixel in image pixels. Return None if no cell is marked.
    """
    if not sample.ignored_regions:
        return None
    import shapely

    x = corner[0] + pixel_size[0] * STRIDE * (np.arange(size[0] // STRIDE) + 0.5)
    y = corner[1] + pixel_size[1] * STRIDE * (np.arange(size[1] // STRIDE) + 0.5)
    is_ignored = np.zeros((len(y), len(x)), bool)
    for vertices in sample.ignored_regions:
        (left, top), (right, bottom) = vertices.min(0), vertices.max(0)
        columns = slice(*x.searchsorted([left, right]))
        rows = slice(*y.searchsorted([top, bottom]))
        if is_ignored[rows, columns].size:
            polygon = shapely.Polygon(vertices)
            is_ignored[rows, columns] |= shapely.intersects_xy(polygon, x[columns], y[rows, None])
    return is_ignored if is_ignored.any() else None
