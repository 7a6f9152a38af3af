"""Reading the layers of a shapefile or a GeoPackage, with pyogrio."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from psgcnet.errors import InputError, summarize_exception
from psgcnet.extras import import_optional

# GDAL selects its driver by content, and some drivers open other files and URLs.
_SIGNATURES_BY_SUFFIX = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3\0"}
SUFFIXES = tuple(_SIGNATURES_BY_SUFFIX)

_UNDEFINED_CRS_PREFIXES = ("LOCAL_CS", "ENGCRS", 'GEOGCS["Undefined', 'GEOGCRS["Undefined')
_REMEDY = "export it again; a shapefile needs its .shx and .dbf files"


class LayerInfo(NamedTuple):
    name: str
    geometry_type: str
    feature_count: int


class Layer(NamedTuple):
    name: str
    crs: str | None  # AUTHORITY:CODE or WKT
    geometries: Any  # (N,) shapely geometries; None for a record that GDAL cannot read
    attributes: dict[str, Any]  # (N,) arrays by column name


def list_layers(path: Path) -> list[LayerInfo]:
    """Describe the layers that have geometries. Call this before `read_layer`."""
    pyogrio = import_optional("geo", "a shapefile or a GeoPackage", "pyogrio")
    signature = _SIGNATURES_BY_SUFFIX[path.suffix.lower()]
    with path.open("rb") as file:
        if file.read(len(signature)) != signature:
            raise InputError(f"is not a {path.suffix.lower()} file", _REMEDY, path=path)
    source = path.absolute()
    with _convert_gdal_errors(path):
        return [
            LayerInfo(str(name), kind, pyogrio.read_info(source, layer=name)["features"])
            for name, kind in pyogrio.list_layers(source)
            if kind
        ]


def read_layer(path: Path, layer: LayerInfo) -> Layer:
    import pyogrio
    import shapely

    with _convert_gdal_errors(path):
        metadata, _, encoded, columns = pyogrio.raw.read(path.absolute(), layer.name, force_2d=True)
        geometries = shapely.from_wkb(encoded, on_invalid="fix")
    crs = metadata["crs"]
    if crs and crs.startswith(_UNDEFINED_CRS_PREFIXES):
        crs = None
    return Layer(layer.name, crs, geometries, dict(zip(metadata["fields"], columns, strict=True)))


@contextmanager
def _convert_gdal_errors(path: Path) -> Iterator[None]:
    """Wrap only library calls, which raise arbitrary exceptions for corrupt input."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = f"cannot be read ({summarize_exception(error)})"
        raise InputError(cause, _REMEDY, path=path) from error
