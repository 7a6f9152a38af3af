"""Writers for the predicted points of an image, in formats that the dataset reader accepts."""

import csv
import io
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psgcnet.count.writers import escape_formula
from psgcnet.extras import import_optional
from psgcnet.inference.result import Result
from psgcnet.media.images import ImageSource
from psgcnet.media.rasters import LONGITUDE_LATITUDE, get_georeferenced_raster
from psgcnet.model.metadata import UNNAMED_CLASS


class ImagePoints(NamedTuple):
    image_path: Path
    image: ImageSource
    result: Result


class PointFormat(NamedTuple):
    suffix: str
    write: Callable[[Path, ImagePoints], None]
    requires_georeference: bool = False


def get_point_columns(class_names: Sequence[str]) -> list[str]:
    return ["x", "y", "label"] if _are_named(class_names) else ["x", "y"]


def format_point_rows(result: Result) -> list[list[str]]:
    """Return the cells for `get_point_columns`."""
    rows = [[f"{x:.1f}", f"{y:.1f}"] for x, y in result.points.tolist()]
    if _are_named(result.class_names):
        for row, label in zip(rows, result.point_classes, strict=True):
            row.append(escape_formula(label))
    return rows


def _are_named(class_names: Sequence[str]) -> bool:
    return list(class_names) != [UNNAMED_CLASS]


def _write_csv(path: Path, prediction: ImagePoints) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(get_point_columns(prediction.result.class_names))
        writer.writerows(format_point_rows(prediction.result))


def _write_labelme(path: Path, prediction: ImagePoints) -> None:
    result = prediction.result
    shapes: list[dict[str, Any]] = [
        {"label": label, "shape_type": "point", "group_id": None, "flags": {}, "points": [point]}
        for point, label in zip(result.points.round(1).tolist(), result.point_classes, strict=True)
    ]
    content: dict[str, Any] = {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": os.path.relpath(prediction.image_path, path.parent),
        "imageData": None,
        "imageWidth": prediction.image.size[0],
        "imageHeight": prediction.image.size[1],
    }
    path.write_text(json.dumps(content))


def _write_geojson(path: Path, prediction: ImagePoints) -> None:
    raster = get_georeferenced_raster(prediction.image)
    assert raster is not None
    result = prediction.result
    coordinates = raster.to_map(result.points, LONGITUDE_LATITUDE).round(8).tolist()
    features = [
        {
            "type": "Feature",
            "properties": {"label": label} if _are_named(result.class_names) else {},
            "geometry": {"type": "Point", "coordinates": point},
        }
        for point, label in zip(coordinates, result.point_classes, strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def _write_geopackage(path: Path, prediction: ImagePoints) -> None:
    """Encode in memory, so that a full disk raises OSError, and SQLite leaves no journal file."""
    import shapely

    pyogrio = import_optional("geo", '`points="gpkg"`', "pyogrio")
    raster = get_georeferenced_raster(prediction.image)
    assert raster is not None
    result = prediction.result
    coordinates = raster.to_map(result.points, raster.crs)
    labels = np.full(len(coordinates), None)
    if _are_named(result.class_names):
        labels[:] = result.point_classes
    buffer = io.BytesIO()
    pyogrio.raw.write(
        buffer,
        shapely.to_wkb(shapely.points(coordinates)),
        field_data=[labels],
        fields=["label"],
        layer=prediction.image_path.stem,
        driver="GPKG",
        geometry_type="Point",
        crs=raster.crs.to_wkt(),
    )
    path.write_bytes(buffer.getvalue())


POINT_FORMATS = {
    "csv": PointFormat(".csv", _write_csv),
    "labelme": PointFormat(".json", _write_labelme),
    "geojson": PointFormat(".geojson", _write_geojson, requires_georeference=True),
    "gpkg": PointFormat(".gpkg", _write_geopackage, requires_georeference=True),
}
