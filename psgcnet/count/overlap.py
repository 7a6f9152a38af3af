"""Finding the inputs that show the same ground, which a total must count once."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from psgcnet.count.task import Task
from psgcnet.errors import PsgcnetError
from psgcnet.inference.zonal_counts import merge_polygons
from psgcnet.media.images import ImageFile, open_image
from psgcnet.media.map_geometry import convert_to_pixels, wrap_longitudes
from psgcnet.media.photo_position import PhotoPosition, read_photo_position
from psgcnet.media.rasters import LONGITUDE_LATITUDE, Raster, get_georeferenced_raster

if TYPE_CHECKING:
    from shapely import Geometry

PHOTO_OVERLAP_REMEDY = (
    "stitch the photos into an orthomosaic, for example with OpenDroneMap, and count that"
)

_MASK_SIDE = 2048  # the maximum resolution of a raster's outline
_MIN_MASK_PATCH = 64  # pixels of that mask; smaller holes and islands are noise
_EDGE_TOLERANCE = 0.25  # pixels; adjacent tiles do not overlap
_METERS_PER_DEGREE = 111_320


def mark_overlaps(tasks: Sequence[Task]) -> list[Task]:
    """Set `unique_area` and `overlapping_photo`. The first raster that shows a place counts it."""
    if len(tasks) < 2:
        return list(tasks)
    rasters, positions = {}, {}
    for index, task in enumerate(tasks):
        if task.has_frames:
            continue
        with suppress(PsgcnetError, OSError):  # counting reports it
            image = open_image(task.path)
            if raster := get_georeferenced_raster(image):
                rasters[index] = raster
            elif isinstance(image, ImageFile) and (position := read_photo_position(image)):
                positions[index] = position

    marked = list(tasks)
    if len(rasters) > 1:
        for index, area in _find_unique_areas(rasters).items():
            marked[index] = replace(tasks[index], unique_area=area)
    if len(positions) > 1:
        for index, other_index in _find_overlapping_photos(positions).items():
            marked[index] = replace(tasks[index], overlapping_photo=tasks[other_index].name)
    return marked


def read_valid_area(raster: Raster) -> "Geometry":
    """Return the area in pixels, without nodata and without a pure black or white border."""
    import rasterio.features
    import shapely

    scale = min(_MASK_SIDE / max(raster.size), 1)
    reader = raster.decode(scale)
    rgb, valid = reader.read_window(0, 0, *reader.decoded_size)
    mask = rgb.any(2) & (rgb != 255).any(2)
    if valid is not None:
        mask &= valid
    values = mask.astype(np.uint8)
    if values.size > _MIN_MASK_PATCH:
        values = rasterio.features.sieve(values, _MIN_MASK_PATCH)
    transform = rasterio.Affine.scale(*np.divide(raster.size, reader.decoded_size))
    shapes = rasterio.features.shapes(values, values > 0, transform=transform)
    return merge_polygons(shapely.geometry.shape(shape) for shape, _ in shapes)


def _find_unique_areas(rasters: Mapping[int, Raster]) -> dict[int, "Geometry"]:
    """Return the pixels that no earlier raster shows, for the rasters that lose some."""
    import shapely

    @cache
    def get_map_area(index: int) -> "Geometry":
        raster = rasters[index]
        try:
            area = read_valid_area(raster)
        except (PsgcnetError, OSError):  # it will not be counted either
            return shapely.Polygon()
        return shapely.transform(area, partial(raster.to_map, crs=raster.crs))

    indices = list(rasters)
    outlines = [_compute_outline(raster) for raster in rasters.values()]
    for outline in outlines:
        outline[:, 0] = wrap_longitudes(outline[:, 0], outlines[0][0, 0])
    tree = shapely.STRtree([shapely.multipoints(outline).convex_hull for outline in outlines])

    areas = {}
    for position, (index, raster) in enumerate(rasters.items()):
        whole = area = shapely.box(0, 0, *raster.size)
        neighbors = np.sort(tree.query(tree.geometries[position], "intersects"))
        for other_index in (indices[other] for other in neighbors[neighbors < position]):
            crs = rasters[other_index].crs
            covered = convert_to_pixels([get_map_area(other_index)], crs, raster)
            area = area.difference(merge_polygons(covered))
            if area.area < 1:
                break
        if area.area < whole.area - 1:
            areas[index] = merge_polygons([area] if area.area >= 1 else [])
    return areas


def _compute_outline(raster: Raster) -> np.ndarray:
    import shapely

    box = shapely.box(0, 0, *raster.size).buffer(-_EDGE_TOLERANCE)
    pixels = shapely.get_coordinates(box.segmentize(max(raster.size) / 4))
    return raster.to_map(pixels, LONGITUDE_LATITUDE)


def _find_overlapping_photos(positions: Mapping[int, PhotoPosition]) -> dict[int, int]:
    """Return one overlapping photo for each photo that has any."""
    import shapely

    indices = list(positions)
    origin = positions[indices[0]].longitude
    tree = shapely.STRtree([_estimate_footprint(item, origin) for item in positions.values()])
    pairs = {}
    for position, footprint in enumerate(tree.geometries):
        others = (other for other in tree.query(footprint) if other != position)
        for other in others:
            if footprint.intersects(tree.geometries[other]):
                pairs[indices[position]] = indices[other]
                break
    return pairs


def _estimate_footprint(position: PhotoPosition, origin_longitude: float) -> "Geometry":
    """Return a polygon in degrees. Without a heading, it covers every possible one."""
    import shapely
    from shapely import affinity

    width, height = position.extent
    if position.heading is None:
        footprint = shapely.Point(0, 0).buffer(math.hypot(width, height) / 2)
    else:
        rectangle = shapely.box(-width / 2, -height / 2, width / 2, height / 2)
        footprint = affinity.rotate(rectangle, -position.heading)
    meters = _METERS_PER_DEGREE * np.array([math.cos(math.radians(position.latitude)), 1])
    center = (wrap_longitudes(position.longitude, origin_longitude), position.latitude)
    return shapely.transform(footprint, lambda vertices: vertices / meters + center)
