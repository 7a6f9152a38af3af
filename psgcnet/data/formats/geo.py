"""The GeoJSON reader."""

import re
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from psgcnet.data.formats.fields import (
    convert_to_point,
    convert_to_vertices,
    create_value_error,
    get_class_attribute,
    get_optional,
    get_records,
    get_required,
    get_value,
    has_keys,
    require_type,
)
from psgcnet.data.formats.geometry import compute_center, compute_centroid
from psgcnet.data.records import ImageAnnotations, PointAnnotation
from psgcnet.errors import InputError
from psgcnet.media.rasters import LONGITUDE_LATITUDE

_CRS_CODE_PATTERN = re.compile(r".*(?P<authority>EPSG|ESRI|OGC)\b.*?(?P<code>\w+)$", re.IGNORECASE)


def get_declared_crs(content: dict[str, Any]) -> str | None:
    """Return the "crs" member as AUTHORITY:CODE. The caller adds the path to an InputError."""
    properties = get_optional(get_optional(content, "crs", dict), "properties", dict)
    name = get_optional(properties, "name", str)
    if not name:
        return None
    # GDAL would open a path or fetch a URL in this member, so only a code is passed on.
    match = _CRS_CODE_PATTERN.search(name[:200])
    if match is not None:
        authority, code = match["authority"].upper(), match["code"]
        if authority != "EPSG" or (code.isdecimal() and len(code) < 10):
            return f"{authority}:{code}"
    raise InputError(f"has the unknown CRS {name[:60]!r}", "save it with an EPSG code")


def read_geojson(path: Path, content: Any) -> list[ImageAnnotations] | None:
    """Read the features of the raster with the same stem. The default CRS is longitude/latitude."""
    if has_keys(content, "features"):
        features = get_records(content, "features")
    elif has_keys(content, "type", "geometry") and content["type"] == "Feature":
        features = [content]
    else:
        return None
    annotations = []
    for feature in features:
        class_name = get_class_attribute(get_optional(feature, "properties", dict))
        if get_value(feature, "geometry") is not None:
            points = _get_geometry_points(get_required(feature, "geometry", dict))
            annotations += [PointAnnotation(point, class_name) for point in points]
    crs = get_declared_crs(content) or LONGITUDE_LATITUDE
    return [ImageAnnotations.from_points(path.stem, annotations, units=crs)]


def _get_geometry_points(geometry: dict[str, Any]) -> list[ArrayLike]:
    """Return one point per object. A MultiPoint is many objects, and a MultiPolygon is one."""
    geometry_type = get_required(geometry, "type", str)
    if geometry_type.lower() not in ("point", "multipoint", "polygon", "multipolygon"):
        cause = f"has the unsupported geometry type {geometry_type!r}"
        raise InputError(cause, "use points or polygons")

    coordinates = get_required(geometry, "coordinates", list)
    parts = coordinates if geometry_type.lower().startswith("multi") else [coordinates]
    if geometry_type.lower().endswith("point"):
        return [convert_to_point(_drop_altitude(position), "coordinates") for position in parts]
    centroids = [_compute_polygon_centroid(rings) for rings in parts]
    return [compute_center(convert_to_vertices(centroids, "coordinates"))]


def _compute_polygon_centroid(rings: object) -> ArrayLike:
    """Return the centroid of the exterior ring, ignoring holes."""
    if not (isinstance(rings, list) and rings):
        raise create_value_error("coordinates", "a list of rings", rings)
    exterior = [_drop_altitude(position) for position in require_type(rings[0], list, "ring")]
    return compute_centroid(convert_to_vertices(exterior, "ring"))


def _drop_altitude(position: object) -> list[Any]:
    return require_type(position, list, "position")[:2]
