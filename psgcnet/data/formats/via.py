"""The reader for the VGG Image Annotator (VIA) 1 and 2: projects, and JSON and CSV exports."""

import json
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from psgcnet.data.formats.csv_format import read_rows
from psgcnet.data.formats.fields import (
    convert_to_vertices,
    create_value_error,
    get_class_attribute,
    get_numbers,
    get_optional,
    get_required,
    has_keys,
    require_type,
)
from psgcnet.data.formats.geometry import compute_center, compute_centroid
from psgcnet.data.records import ImageAnnotations, PointAnnotation
from psgcnet.errors import InputError

_CSV_REGION_COLUMNS = {
    "shape_attributes": "region_shape_attributes",
    "region_attributes": "region_attributes",
}


def read_via(path: Path, content: Any) -> list[ImageAnnotations] | None:
    """VIA lists every image of a project, so an image without regions is unlabeled."""
    if isinstance(content, str):
        content = _convert_csv_export(content)
    elif has_keys(content, "_via_img_metadata"):
        content = content["_via_img_metadata"]
    entries = list(content.values()) if isinstance(content, dict) else content
    if not (isinstance(entries, list) and entries and has_keys(entries[0], "filename", "regions")):
        return None

    records = []
    for entry in entries:
        regions = require_type(entry, dict, "image").get("regions")
        if isinstance(regions, dict):  # VIA 1
            regions = list(regions.values())
        annotations = [
            _reduce_region(require_type(region, dict, "regions[]"))
            for region in require_type(regions, list, "regions")
        ]
        if annotations:
            image_name = get_required(entry, "filename", str)
            records.append(ImageAnnotations.from_points(image_name, annotations))
    return records


def _convert_csv_export(content: str) -> dict[str, Any] | None:
    """Return the JSON export. The CSV file has a row for each region, with JSON in its cells."""
    if "region_shape_attributes" not in content[:200]:
        return None
    rows = read_rows(content, ",")
    header = next(rows, None)
    if header is None:
        return None
    entries: dict[str, Any] = {}
    for row in rows:
        cells = dict(zip(header.cells, row.cells, strict=False))
        try:
            region = {key: json.loads(cells[column]) for key, column in _CSV_REGION_COLUMNS.items()}
        except (KeyError, ValueError, RecursionError) as error:
            raise InputError("has no valid JSON for the region", row=row.number) from error
        entry = entries.setdefault(row.cells[0], {"filename": row.cells[0], "regions": []})
        if region["shape_attributes"]:
            entry["regions"].append(region)
    return entries


def _reduce_region(region: dict[str, Any]) -> PointAnnotation:
    point = _compute_point(get_required(region, "shape_attributes", dict))
    return PointAnnotation(point, _get_class(get_optional(region, "region_attributes", dict)))


def _compute_point(shape: dict[str, Any]) -> ArrayLike:
    match name := get_required(shape, "name", str):
        case "point" | "circle" | "ellipse":
            return get_numbers(shape, "cx", "cy")
        case "rect":
            x, y, width, height = get_numbers(shape, "x", "y", "width", "height")
            return x + width / 2, y + height / 2
        case "polygon" | "polyline":
            x_values = get_required(shape, "all_points_x", list)
            y_values = get_required(shape, "all_points_y", list)
            if len(x_values) != len(y_values):
                raise create_value_error("all_points_y", f"{len(x_values)} numbers", y_values)
            vertices = convert_to_vertices(list(zip(x_values, y_values, strict=True)), "all_points")
            return compute_centroid(vertices) if name == "polygon" else compute_center(vertices)
        case _:
            raise InputError(f"has the unsupported shape {name[:40]!r}", "use points or boxes")


def _get_class(attributes: dict[str, Any]) -> str:
    """Users name the attributes. The class is in one with a usual name, or in the only one."""
    values = {}
    for key, value in attributes.items():
        if isinstance(value, dict):  # checkboxes
            value = next((option for option, is_checked in value.items() if is_checked), "")
        values[key] = value
    if len(values) == 1:
        return str(next(iter(values.values())) or "")
    return get_class_attribute(values) or get_class_attribute({"label": values.get("type")})
