"""Converting annotations to the pixels of the EXIF-transposed image, and validating them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.records import ImageAnnotations, Points, Problem, Sample
from psgcnet.errors import InputError
from psgcnet.media.images import TRANSPOSING_ORIENTATIONS, ImageSource
from psgcnet.media.pixels import Size
from psgcnet.media.rasters import LONGITUDE_LATITUDE, Raster, get_georeferenced_raster

_MAX_OUT_OF_BOUNDS_FRACTION = 0.05
_BOUNDS_TOLERANCE_FRACTION = 0.02  # of the longer side
_MIN_BOUNDS_TOLERANCE_PIXELS = 2
_MIN_POINTS_FOR_EXTENT_CHECK = 30
_MAX_REGION_COORDINATE = 1e9

# The EXIF orientations that mirror the stored x axis and y axis, before any transposition.
_FLIP_X_ORIENTATIONS = (2, 3, 7, 8)
_FLIP_Y_ORIENTATIONS = (3, 4, 6, 7)


class ConvertedAnnotations(NamedTuple):
    points: Points  # clipped to the image
    is_valid: NDArray[np.bool_]  # (N,), false where non-finite or out of bounds
    regions: list[Points]  # the ignored polygons
    problems: list[Problem]
    bounds_error: Problem | None  # the one of `problems` that says that the labels do not fit


def convert_annotations_to_pixels(
    annotations: ImageAnnotations, label_path: Path, image: ImageSource
) -> ConvertedAnnotations:
    problems = []
    is_finite = np.asarray(np.isfinite(annotations.points).all(1))
    if not is_finite.all():
        problem = Problem(
            "error", label_path, "a coordinate is NaN or infinite", "fix or delete it"
        )
        problems.append(_locate_problem(problem, annotations, ~is_finite))

    points = np.zeros_like(annotations.points)
    finite_points = annotations.points[is_finite]
    regions = [vertices for vertices in annotations.ignored_regions if len(vertices) >= 3]
    if not all(np.abs(vertices).max() < _MAX_REGION_COORDINATE for vertices in regions):
        cause = "an ignored region has a coordinate that is NaN or far outside the image"
        raise InputError(cause, "fix or delete it", path=label_path)

    if annotations.crs is not None:
        points[is_finite] = _convert_from_map(finite_points, annotations.crs, image, label_path)
    elif annotations.units == "fractions":
        with np.errstate(over="ignore"):  # infinity is out of bounds
            points[is_finite] = finite_points * image.size
    elif (
        converted := _convert_from_gis(finite_points, annotations, image, label_path)
    ) is not None:
        points[is_finite] = converted
    elif image.orientation in range(2, 9) and not _is_exif_transposed(
        finite_points, annotations, image
    ):
        points[is_finite] = _apply_exif_orientation(finite_points, image)
        regions = [_apply_exif_orientation(vertices, image) for vertices in regions]
    else:
        points[is_finite] = finite_points

    is_outside = _find_out_of_bounds(points, image.size)
    bounds_error = None
    if problem_with_size := _check_declared_size(annotations, label_path, image):
        problems.append(problem_with_size)
    elif is_outside.any():
        problem = _diagnose_out_of_bounds(points, is_outside, image.size, label_path)
        problems.append(_locate_problem(problem, annotations, is_outside))
        bounds_error = problems[-1] if problem.severity == "error" else None
    return ConvertedAnnotations(
        points.clip(0, image.size), is_finite & ~is_outside, regions, problems, bounds_error
    )


def check_point_extent(samples: Sequence[Sample], dataset_path: Path) -> list[Problem]:
    """Detect labels made on downscaled images: their points fill only the top-left corner."""
    if sum(len(sample.points) for sample in samples) < _MIN_POINTS_FOR_EXTENT_CHECK:
        return []
    fractions = np.concatenate([sample.points / sample.image.size for sample in samples])
    min_xy, max_xy = fractions.min(0), fractions.max(0)

    # With many points in several images, a smaller empty border is already significant.
    has_many_points = len(fractions) >= 200 and len(samples) >= 3
    has_empty_border = max_xy.max() <= (0.8 if has_many_points else 0.52)
    starts_at_origin = (min_xy <= (1 - max_xy) / 3).all()
    has_similar_axes = max_xy.min() >= 0.7 * max_xy.max()
    if not (has_empty_border and starts_at_origin and has_similar_axes):
        return []
    cause = (
        f"all points lie in the top-left {max_xy[0]:.0%} by {max_xy[1]:.0%} of their images, as if "
        "the labels were made at another size"
    )
    remedy = "use the images that were labeled, or crop these"
    return [Problem("error", dataset_path, cause, remedy)]


def _check_declared_size(
    annotations: ImageAnnotations, label_path: Path, image: ImageSource
) -> Problem | None:
    if annotations.size is None or annotations.size in (image.size, _get_stored_size(image)):
        return None
    cause = (
        f"labels were made at another size, {_format_size(annotations.size)}, and "
        f"{annotations.image_name} is {_format_size(image.size)}"
    )
    return Problem("error", label_path, cause, "use the images that were labeled")


def _diagnose_out_of_bounds(
    points: Points, is_outside: NDArray[np.bool_], size: Size, label_path: Path
) -> Problem:
    outside_count = int(is_outside.sum())
    if outside_count > 1 and not _find_out_of_bounds(points[:, ::-1], size).any():
        cause = f"x and y appear to be swapped for a {_format_size(size)} image"
        return Problem("error", label_path, cause, "swap them")

    cause = f"{outside_count} of {len(points)} points are outside the {_format_size(size)} image"
    max_outside_count = max(_MAX_OUT_OF_BOUNDS_FRACTION * len(points), 1)
    if outside_count > max_outside_count or is_outside.all():
        remedy = "check whether the labels were made at another size"
        return Problem("error", label_path, cause, remedy)
    return Problem("warning", label_path, f"{cause}, and are ignored")


def _locate_problem(
    problem: Problem, annotations: ImageAnnotations, is_affected: NDArray[np.bool_]
) -> Problem:
    """Add the row of the first affected point, or its number if the format has no rows."""
    index = int(is_affected.argmax())
    if annotations.rows is not None:
        return replace(problem, row=int(annotations.rows[index]))
    return replace(problem, cause=f"point {index + 1} of {annotations.image_name}: {problem.cause}")


def _find_out_of_bounds(points: Points, size: Size) -> NDArray[np.bool_]:
    """Return an (N,) mask. The tolerance covers imprecise clicks and boxes that cross the edge."""
    tolerance = max(_BOUNDS_TOLERANCE_FRACTION * max(size), _MIN_BOUNDS_TOLERANCE_PIXELS)
    return np.asarray(((points < -tolerance) | (points > np.add(size, tolerance))).any(1))


def _convert_from_map(points: Points, crs: str, image: ImageSource, label_path: Path) -> Points:
    if not (isinstance(image, Raster) and image.crs) or image.transform.is_degenerate:
        cause = "has map coordinates, but its image is not georeferenced"
        raise InputError(cause, "use a GeoTIFF, or export pixels as CSV", path=label_path)
    # rasterio has no public name for the base class of GDAL's errors.
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import CRSError, RasterioError

    try:
        return image.to_pixels(points, crs)
    except (CPLE_BaseError, CRSError, RasterioError) as error:
        cause = f"its coordinates cannot be transformed from {crs} ({error})"
        raise InputError(cause, "save it with its CRS", path=label_path) from error


def _convert_from_gis(
    points: Points, annotations: ImageAnnotations, image: ImageSource, label_path: Path
) -> Points | None:
    """Convert undeclared units, if they fit the image as GIS coordinates and not as pixels."""

    def get_outside_fraction(pixels: Points) -> float:
        return float(_find_out_of_bounds(pixels, image.size).mean())

    if annotations.units != "undeclared" or not len(points):
        return None
    if get_outside_fraction(points) <= _MAX_OUT_OF_BOUNDS_FRACTION:
        return None
    candidates = []
    if raster := get_georeferenced_raster(image):
        for crs in (raster.crs, LONGITUDE_LATITUDE):
            with suppress(InputError):
                candidates.append(_convert_from_map(points, crs, raster, label_path))
    elif (points[:, 1] <= 0).mean() > 0.5:
        # QGIS places the stored pixels of an image without a georeference below the x axis.
        candidates.append(_apply_exif_orientation(points * [1, -1], image))
    candidates = [pixels for pixels in candidates if np.isfinite(pixels).all()]
    best = min(candidates, key=get_outside_fraction, default=None)
    if best is None or get_outside_fraction(best) >= min(get_outside_fraction(points), 0.5):
        return None
    return best


def _apply_exif_orientation(points: Points, image: ImageSource) -> Points:
    """Convert from the stored pixels to those of the EXIF-transposed image."""
    is_flipped = [
        image.orientation in _FLIP_X_ORIENTATIONS,
        image.orientation in _FLIP_Y_ORIENTATIONS,
    ]
    points = np.where(is_flipped, _get_stored_size(image) - points, points)
    return points[:, ::-1] if image.orientation in TRANSPOSING_ORIENTATIONS else points


def _is_exif_transposed(points: Points, annotations: ImageAnnotations, image: ImageSource) -> bool:
    """Decide by the declared size, else by the points out of bounds, else by the format."""
    stored_size = _get_stored_size(image)
    if annotations.size and stored_size != image.size:
        return annotations.size != stored_size
    outside_if_transposed = int(_find_out_of_bounds(points, image.size).sum())
    outside_if_stored = int(_find_out_of_bounds(points, stored_size).sum())
    if outside_if_transposed != outside_if_stored:
        return outside_if_transposed < outside_if_stored
    return annotations.is_exif_transposed


def _get_stored_size(image: ImageSource) -> Size:
    """Return the size before EXIF transposition."""
    return image.size[::-1] if image.orientation in TRANSPOSING_ORIENTATIONS else image.size


def _format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
