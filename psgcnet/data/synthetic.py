"""Synthetic aerial images with known points: sheep on grass, with rocks and bushes as distractors.

The stored test model was trained on these images, so the order of the random draws must not change.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from psgcnet.data.records import Points
from psgcnet.media.pixels import Size

_GRASS_COLOR = (85, 120, 60)
_BUSH_COLOR = (40, 75, 35)
_ROCK_COLOR = (135, 130, 120)
_BODY_COLOR = (230, 226, 212)
_HEAD_COLOR = (55, 48, 45)

_GRASS_TEXTURE_SIZE = 48  # pixels per random color
_PIXELS_PER_DISTRACTOR = 9000
_CLUSTER_COUNT = 4
_MIN_OBJECT_DISTANCE = 13
_EDGE_MARGIN = 2


def generate_synthetic_image(size: Size, seed: int, count: int) -> tuple[NDArray[np.uint8], Points]:
    """Return an (H, W, 3) RGB image with up to `count` clustered objects, and their points."""
    width, height = size
    rng = np.random.default_rng(seed)
    image = _generate_background(size, rng)
    canvas = ImageDraw.Draw(image)
    for center in rng.uniform(0, size, (width * height // _PIXELS_PER_DISTRACTOR, 2)):
        _draw_distractor(canvas, center, rng)

    points = _sample_points(size, count, rng)
    for point in points:
        _draw_sheep(canvas, point, rng)

    noise = rng.normal(0, 4, (height, width, 1))
    return (np.asarray(image) + noise).clip(0, 255).astype(np.uint8), points


def write_synthetic_dataset(
    directory: Path, image_count: int, size: Size = (384, 384), max_points: int = 80, seed: int = 0
) -> None:
    """Write JPEG images, each with a sidecar CSV file of its points."""
    directory.mkdir(parents=True, exist_ok=True)
    counts = np.random.default_rng(seed).integers(1, max_points + 1, image_count)
    for image_seed, count in enumerate(counts.tolist(), start=seed):
        rgb, points = generate_synthetic_image(size, image_seed, count)
        image_path = directory / f"field_{image_seed}.jpg"
        Image.fromarray(rgb).save(image_path, quality=92)
        label_path = image_path.with_suffix(".csv")
        np.savetxt(label_path, points, fmt="%.1f", delimiter=",", header="x,y", comments="")


def _generate_background(size: Size, rng: np.random.Generator) -> Image.Image:
    column_count, row_count = (length // _GRASS_TEXTURE_SIZE + 2 for length in size)
    colors = rng.normal(_GRASS_COLOR, 6, (row_count, column_count, 3))
    colors += rng.normal(0, 12, (row_count, column_count, 1))
    return Image.fromarray(colors.clip(0, 255).astype(np.uint8)).resize(size)


def _sample_points(size: Size, max_count: int, rng: np.random.Generator) -> Points:
    """Sample from Gaussian clusters, rejecting points too close to an edge or to each other."""
    cluster_centers = rng.uniform(0, size, (_CLUSTER_COUNT, 2))
    candidate_count = 4 * max_count
    candidates = rng.choice(cluster_centers, candidate_count)
    candidates += rng.normal(0, min(size) / 5, (candidate_count, 2))
    is_inside = (candidates > _EDGE_MARGIN) & (candidates < np.subtract(size, _EDGE_MARGIN))

    points = np.empty((0, 2))
    for candidate in candidates[is_inside.all(1)]:
        if len(points) == max_count:
            break
        if (np.linalg.norm(points - candidate, axis=1) > _MIN_OBJECT_DISTANCE).all():
            points = np.vstack([points, candidate])
    return points


def _draw_distractor(
    canvas: ImageDraw.ImageDraw, center: NDArray, rng: np.random.Generator
) -> None:
    color = np.array(_BUSH_COLOR if rng.random() < 0.6 else _ROCK_COLOR)
    for offset in rng.normal(0, 4, (4, 2)):
        radius = rng.uniform(3, 8)
        _draw_circle(canvas, center + offset, radius, color + rng.uniform(-12, 12))


def _draw_sheep(canvas: ImageDraw.ImageDraw, center: NDArray, rng: np.random.Generator) -> None:
    angle = rng.uniform(0, 2 * np.pi)
    direction = np.array([np.cos(angle), np.sin(angle)])
    body_color = np.array(_BODY_COLOR) + rng.uniform(-25, 20)
    for offset in (-2.5, 0, 2.5):
        _draw_circle(canvas, center + offset * direction, 3.5, body_color)
    _draw_circle(canvas, center + 6.5 * direction, 1.5, np.array(_HEAD_COLOR))


def _draw_circle(
    canvas: ImageDraw.ImageDraw, center: NDArray, radius: float, color: NDArray
) -> None:
    # Pillow's coordinates are pixel indices, which are 0.5 less than continuous coordinates.
    canvas.circle(tuple(center - 0.5), radius, fill=tuple(color.astype(int).tolist()))
