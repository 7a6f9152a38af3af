"""Finding the coordinate system of polygons, and converting them to an image's pixels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from psgcnet.errors import InputError
from psgcnet.media.gdal_access import use_gdal
from psgcnet.media.pixels import Size
from psgcnet.media.rasters import LONGITUDE_LATITUDE, Raster

# A polygon that is narrower, in units that could be degrees, is not in pixels.
_MIN_PIXEL_EXTENT = 4
_FOOTPRINT_MARGIN = 0.1  # of the raster's size
_SEGMENTS_PER_SIDE = 32  # a straight edge in one CRS is curved in another


def infer_crs(geometries: Sequence[Any], size: Size, raster: Raster | None) -> Any:
    """Return the CRS of geometries that declare none, or None for pixels.

    Only medians and "any" are used, so a distant polygon does not change how the others are read.
    """
    import shapely

    bounds = shapely.bounds(geometries)
    extents = (bounds[:, 2:] - bounds[:, :2]).max(1)
    could_be_degrees = np.median(np.abs(bounds) / (180, 90, 180, 90), axis=0).max() <= 1
    if could_be_degrees and np.median(extents) < _MIN_PIXEL_EXTENT:
        return LONGITUDE_LATITUDE
    if raster is None:
        return None

    image_box = shapely.box(0, 0, *size)
    hits_as_pixels = shapely.intersects(geometries, image_box)
    footprint = shapely.transform(image_box, partial(raster.to_map, crs=raster.crs))
    if not could_be_degrees:
        # Where both readings reach the image, the one that is centered on it is right.
        centers = (bounds[:, :2] + bounds[:, 2:]) / 2
        map_distance = np.abs(centers - footprint.centroid.coords[0]).max(1).min()
        pixel_distance = np.abs(centers - image_box.centroid.coords[0]).max(1).min()
        if hits_as_pixels.any() and not shapely.intersects(geometries, footprint).any():
            return None
        return raster.crs if map_distance < pixel_distance else None
    if not hits_as_pixels.any():
        is_near_origin = raster.crs.is_projected and shapely.intersects(geometries, footprint).any()
        return raster.crs if is_near_origin else LONGITUDE_LATITUDE
    if (shapely.get_coordinates(geometries) % 1).any():
        raise InputError(
            "its coordinates could be pixels, or longitude and latitude",
            "declare its CRS, or round pixel coordinates to integers",
        )
    return None


def convert_to_pixels(geometries: Sequence[Any], crs: Any, raster: Raster) -> list[Any]:
    """Convert the part of each valid geometry that is near `raster`. The result may be empty.

    The rest is removed first, because a projection is undefined or wraps around far from its zone.
    """
    import shapely
    from rasterio.crs import CRS
    from rasterio.errors import CRSError

    with use_gdal(raster.path):
        try:
            crs = CRS.from_user_input(crs)
        except CRSError as error:
            raise InputError(f"has the unknown CRS {crs}", "save it with an EPSG code") from error
        if not (crs.is_geographic or crs.is_projected):
            raise InputError("its CRS has no position on the earth", "save it with an EPSG code")
        footprint = _compute_footprint(raster, crs)
    if footprint is None:
        return [shapely.Polygon()] * len(geometries)

    nearby = shapely.intersection(geometries, footprint)
    if crs.is_geographic:
        for offset in (-360, 360):
            shifted = shapely.transform(geometries, partial(np.add, (offset, 0)))
            nearby = shapely.union(nearby, shapely.intersection(shifted, footprint))
    nearby = shapely.segmentize(nearby, footprint.length / (4 * _SEGMENTS_PER_SIDE))
    if shapely.is_empty(nearby).all():
        return list(nearby)
    return list(shapely.transform(nearby, partial(raster.to_pixels, crs=crs)))


def _compute_footprint(raster: Raster, crs: Any) -> Any:
    """Return a polygon in `crs` that contains the raster, or None if `crs` does not reach it."""
    import shapely
    from rasterio._err import CPLE_BaseError

    margins = np.multiply(raster.size, _FOOTPRINT_MARGIN)
    outline = shapely.box(*-margins, *(margins + raster.size))
    pixels = shapely.get_coordinates(outline.segmentize(max(raster.size) / _SEGMENTS_PER_SIDE))
    try:
        vertices = raster.to_map(pixels, crs)
    except CPLE_BaseError:
        return None
    if not np.isfinite(vertices).all():
        return None
    if crs.is_geographic:  # across the antimeridian, longitudes continue past 180
        vertices[:, 0] = np.unwrap(vertices[:, 0], period=360)
    return shapely.multipoints(vertices).convex_hull


def wrap_longitudes[Value: (float, np.ndarray)](longitudes: Value, origin: float) -> Value:
    """Return longitudes within 180 degrees of `origin`, continuous across the antimeridian."""
    return (longitudes - origin + 180) % 360 + origin - 180
