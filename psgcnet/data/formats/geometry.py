"""Reducing a shape to the single point that represents it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psgcnet.data.records import PointAnnotation, Points
from psgcnet.errors import InputError


def compute_center(vertices: ArrayLike) -> NDArray[np.float64]:
    """Return the mean of flat or nested x, y pairs, such as two or four corners of a box."""
    return np.asarray(vertices, np.float64).reshape(-1, 2).mean(0)


def compute_centroid(vertices: ArrayLike) -> NDArray[np.float64]:
    """Return a polygon's center of area, which does not depend on the spacing of its vertices.

    If its signed areas mostly cancel, the polygon is degenerate or self-intersecting, and the
    centroid (shapely's too) can lie far outside it. The mean of the vertices is returned instead.
    """
    center = compute_center(vertices)
    starts = np.asarray(vertices, np.float64).reshape(-1, 2) - center
    ends = np.roll(starts, -1, axis=0)
    signed_areas = starts[:, 0] * ends[:, 1] - ends[:, 0] * starts[:, 1]
    total_area = signed_areas.sum()
    if abs(total_area) > 0.5 * np.abs(signed_areas).sum():
        return center + signed_areas @ (starts + ends) / (3 * total_area)
    return center


def compute_area(vertices: Points) -> float:
    starts = vertices - vertices[0]
    ends = np.roll(starts, -1, axis=0)
    return abs(float((starts[:, 0] * ends[:, 1] - ends[:, 0] * starts[:, 1]).sum())) / 2


def convert_box_to_polygon(left: float, top: float, width: float, height: float) -> Points:
    right, bottom = left + width, top + height
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float64)


def reduce_polygon(vertices: Points, class_name: str = "") -> PointAnnotation:
    return PointAnnotation(compute_centroid(vertices), class_name, area=compute_area(vertices))


def reduce_box(corners: Points, class_name: str = "") -> PointAnnotation:
    """`corners` has two opposite corners, or all four."""
    area = float(np.ptp(corners, axis=0).prod())
    return PointAnnotation(compute_center(corners), class_name, area=area)


def reduce_geometry(geometry: Any) -> list[ArrayLike]:
    """Return a point for each object of a shapely geometry. A MultiPolygon is one object."""
    import shapely

    if geometry is None or geometry.is_empty:
        return []
    if geometry.geom_type in ("Point", "MultiPoint"):
        return list(shapely.get_coordinates(geometry))
    if geometry.geom_type not in ("Polygon", "MultiPolygon"):
        cause = f"has the unsupported geometry type {geometry.geom_type!r}"
        raise InputError(cause, "use points or polygons")
    exteriors = [part.exterior for part in shapely.get_parts(geometry) if not part.is_empty]
    parts = [reduce_polygon(shapely.get_coordinates(exterior)) for exterior in exteriors]
    return [merge_shapes(parts).point]


def merge_shapes(shapes: Sequence[PointAnnotation]) -> PointAnnotation:
    """Return the center of area of one object's parts, with the class of the largest part."""
    areas = [shape.area for shape in shapes]
    points = np.array([shape.point for shape in shapes], np.float64)
    center = np.average(points, axis=0, weights=areas if sum(areas) > 0 else None)
    return max(shapes, key=lambda shape: shape.area)._replace(point=center)


def merge_groups(
    shapes: Iterable[tuple[Hashable | None, PointAnnotation]],
) -> list[PointAnnotation]:
    """Merge the shapes that have the same group key. A shape whose key is None is one object."""
    groups: dict[Hashable, list[PointAnnotation]] = {}
    for index, (key, shape) in enumerate(shapes):
        groups.setdefault(index if key is None else ("group", key), []).append(shape)
    return [merge_shapes(group) if len(group) > 1 else group[0] for group in groups.values()]
