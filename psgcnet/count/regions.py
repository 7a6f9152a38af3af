"""Named regions from a GeoJSON file, a shapefile or a GeoPackage, and their counts in an image."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from psgcnet.data.formats.geo import get_declared_crs
from psgcnet.data.formats.parsing import parse
from psgcnet.errors import InputError, MissingFileError
from psgcnet.hashing import hash_bytes
from psgcnet.inference.result import Result
from psgcnet.inference.zonal_counts import ClassZonalCounter, merge_polygons
from psgcnet.media import vector_files
from psgcnet.media.images import ImageSource
from psgcnet.media.map_geometry import convert_to_pixels, infer_crs
from psgcnet.media.rasters import LONGITUDE_LATITUDE, get_georeferenced_raster

if TYPE_CHECKING:
    from shapely import Geometry, MultiPolygon

_GEOJSON_SUFFIXES = (".geojson", ".json")
_NAME_PROPERTIES = ("name", "label", "id")
_SQUARE_METERS_PER_HECTARE = 10_000
_MIN_AREA_PIXELS = 1e-6


class Feature(NamedTuple):
    geometry: Any  # shapely's, or None
    properties: dict[str, Any]


@dataclass(frozen=True)
class Regions:
    path: Path
    digest: str  # of the names, the geometry and the CRS
    polygons: dict[str, "MultiPolygon"]  # the union of the features that have each name
    crs: str | None  # as the file declares it

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise MissingFileError("no such file", "check `regions`", path=path)
        if path.suffix.lower() in _GEOJSON_SUFFIXES:
            features, crs = _read_geojson(path)
        elif path.suffix.lower() in vector_files.SUFFIXES:
            features, crs = _read_polygon_layer(path)
        else:
            suffixes = ", ".join(_GEOJSON_SUFFIXES + vector_files.SUFFIXES)
            raise InputError("is not a file of regions", f"use one of {suffixes}", path=path)
        if not features:
            raise _create_format_error(path, "it has no features")

        geometries: dict[str, list[Geometry]] = {}
        for number, feature in enumerate(features, 1):
            name = _get_feature_name(feature) or f"region {number}"
            geometries.setdefault(name, []).append(_repair_polygon(feature.geometry, number, path))
        polygons = {name: merge_polygons(parts) for name, parts in geometries.items()}
        content = (crs, [(name, polygon.wkb_hex) for name, polygon in polygons.items()])
        return cls(path, hash_bytes(repr(content).encode()), polygons, crs)

    def compute_counts(
        self, result: Result, image: ImageSource, area: "Geometry | None" = None
    ) -> dict[str, dict[str, Any]]:
        """Return each region's `count`, and `per_hectare` if the image is georeferenced.

        Several classes add `classes`. `area` limits the regions to some pixels of the image.
        A region that has no area in the image gets only {"outside": True}.
        """
        import shapely

        zonal_counter = ClassZonalCounter(result)
        if area is None:
            area = shapely.box(*result.box)
        resolution = image.ground_resolution
        counts: dict[str, dict[str, Any]] = {}
        for name, polygon in self.convert_to_pixels(image).items():
            clipped = polygon.intersection(area)
            if clipped.area <= _MIN_AREA_PIXELS:
                counts[name] = {"outside": True}
                continue
            class_counts = zonal_counter.count_polygons([clipped])
            count = sum(class_counts.values())
            counts[name] = {"count": count}
            if len(class_counts) > 1:
                counts[name]["classes"] = class_counts
            if resolution is not None:
                hectares = clipped.area * resolution[0] * resolution[1] / _SQUARE_METERS_PER_HECTARE
                counts[name]["per_hectare"] = count / hectares
        return counts

    def convert_to_pixels(self, image: ImageSource) -> dict[str, "MultiPolygon"]:
        geometries = zip(self.polygons, self._transform_polygons(image), strict=True)
        return {name: merge_polygons([geometry]) for name, geometry in geometries}

    def _transform_polygons(self, image: ImageSource) -> list["Geometry"]:
        polygons = list(self.polygons.values())
        raster = get_georeferenced_raster(image)
        try:
            crs = self.crs or infer_crs(polygons, image.size, raster)
            if crs is None:
                return polygons
            if raster is not None:
                return convert_to_pixels(polygons, crs, raster)
        except InputError as error:
            raise InputError(error.cause, error.remedy, path=error.path or self.path) from error
        units = "longitude and latitude" if crs == LONGITUDE_LATITUDE else "map coordinates"
        raise InputError(
            f"is not georeferenced, but {self.path} is in {units}", "give the regions in pixels"
        )


def _get_feature_name(feature: Feature) -> str:
    values_by_key = {key.lower(): value for key, value in feature.properties.items()}
    names = (values_by_key.get(key) for key in _NAME_PROPERTIES)
    return next((str(name).strip() for name in names if name is not None), "")


def _repair_polygon(geometry: Any, number: int, path: Path) -> "MultiPolygon":
    import shapely

    geometry_type = None if geometry is None else geometry.geom_type
    if geometry_type not in ("Polygon", "MultiPolygon"):
        raise _create_format_error(path, f"feature {number} has the type {geometry_type}")
    if not np.isfinite(shapely.get_coordinates(geometry)).all():
        raise _create_format_error(path, f"feature {number} has non-finite coordinates")
    polygon = merge_polygons([shapely.force_2d(geometry)])
    if polygon.is_empty:
        raise _create_format_error(path, f"feature {number} has no area")
    return polygon


def _read_polygon_layer(path: Path) -> tuple[list[Feature], str | None]:
    candidates = [
        layer
        for layer in vector_files.list_layers(path)
        if "Polygon" in layer.geometry_type or "Unknown" in layer.geometry_type
    ]
    if len(candidates) != 1:
        cause = f"has {len(candidates)} layers of polygons"
        if candidates:
            cause += f" ({', '.join(layer.name for layer in candidates)})"
        raise InputError(cause, "export one layer of polygons to its own file", path=path)
    layer = vector_files.read_layer(path, candidates[0])
    columns = {name: column.tolist() for name, column in layer.attributes.items()}
    features = [
        Feature(geometry, {name: _restore_value(values[index]) for name, values in columns.items()})
        for index, geometry in enumerate(layer.geometries)
    ]
    return features, layer.crs


def _restore_value(value: object) -> object:
    """pyogrio converts an integer column that has nulls to floats with NaN."""
    if not isinstance(value, float):
        return value
    if math.isnan(value):
        return None
    return int(value) if value.is_integer() else value


def _read_geojson(path: Path) -> tuple[list[Feature], str | None]:
    content = parse(path)
    records = content.get("features", [content]) if isinstance(content, dict) else None
    if not isinstance(records, list):
        raise _create_format_error(path, "it has no features")
    features = [
        _convert_to_feature(record, number, path) for number, record in enumerate(records, 1)
    ]
    try:
        return features, get_declared_crs(content)
    except InputError as error:
        raise InputError(error.cause, error.remedy, path=path) from error


def _convert_to_feature(record: Any, number: int, path: Path) -> Feature:
    """Convert a GeoJSON feature, or a bare geometry."""
    import shapely

    content = record.get("geometry", record) if isinstance(record, dict) else None
    geometry_type = content.get("type") if isinstance(content, dict) else None
    if str(geometry_type).lower() not in ("polygon", "multipolygon"):
        raise _create_format_error(path, f"feature {number} has the type {geometry_type}")
    try:
        with np.errstate(invalid="ignore"):
            geometry = shapely.geometry.shape(content)
    except (shapely.errors.ShapelyError, LookupError, TypeError, ValueError) as error:
        raise _create_format_error(path, f"feature {number}: {error}") from error

    properties = {"id": record.get("id")}
    if isinstance(record.get("properties"), dict):
        properties |= {
            key: value for key, value in record["properties"].items() if value is not None
        }
    return Feature(geometry, properties)


def _create_format_error(path: Path, cause: str) -> InputError:
    expected = "GeoJSON polygons" if path.suffix.lower() in _GEOJSON_SUFFIXES else "polygons"
    return InputError(f"not {expected} ({cause})", "export the regions again", path=path)
