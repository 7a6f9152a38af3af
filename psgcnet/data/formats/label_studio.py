"""The reader for Label Studio's JSON and JSON-MIN exports."""

import math
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import ArrayLike

from psgcnet.data.formats.fields import (
    convert_to_number,
    convert_to_vertices,
    create_value_error,
    get_finite_number,
    get_number,
    get_numbers,
    get_optional,
    get_records,
    get_required,
    has_keys,
    require_type,
)
from psgcnet.data.formats.geometry import compute_centroid
from psgcnet.data.formats.masks import decode_brush_mask
from psgcnet.data.records import ImageAnnotations, PointAnnotation
from psgcnet.errors import InputError
from psgcnet.media.images import is_image

_SHAPE_KEYS = {"x", "points", "rle"}
_GEOMETRY_KEYS = ("x", "y", "width", "height", "points", "rle")
# These results describe the image or another region.
_TYPES_WITHOUT_SHAPE = (
    "choices",
    "datetime",
    "labels",
    "number",
    "pairwise",
    "ranker",
    "rating",
    "relation",
    "taxonomy",
    "textarea",
)


def read_label_studio(path: Path, content: Any) -> list[ImageAnnotations] | None:
    """Read each task's latest annotation. A task without annotations is unlabeled."""
    tasks = content if isinstance(content, list) else [content]
    if tasks and has_keys(tasks[0], "data", "annotations"):
        tasks = [require_type(task, dict, "task") for task in tasks]
    elif all(has_keys(row, "id") for row in tasks) and any(map(_list_minimal_results, tasks)):
        tasks = _expand_minimal_export(tasks)
    else:
        return None
    return [record for record in map(_read_task, tasks) if record is not None]


def _expand_minimal_export(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Convert JSON-MIN, which has a row for each annotation, to the tasks of the full export."""
    tasks: dict[str, dict[str, Any]] = {}
    for row in rows:
        urls = (value for value in row.values() if isinstance(value, str))
        url = row.get("image") or next(
            (url for url in urls if is_image(Path(_get_path(url)))), None
        )
        task = tasks.setdefault(str(row["id"]), {"data": {"image": url}, "annotations": []})
        results = _list_minimal_results(row)
        if results or row.get("annotation_id"):
            task["annotations"].append({"result": results, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _list_minimal_results(row: dict[str, Any]) -> list[dict[str, Any]]:
    """JSON-MIN has no region IDs. Equal geometries under several tags are one region."""
    results = []
    for values in row.values():
        occurrences: Counter[str] = Counter()
        for value in values if isinstance(values, list) else []:
            if isinstance(value, dict) and (_SHAPE_KEYS | {"original_width"}) & value.keys():
                geometry = repr([value.get(key) for key in _GEOMETRY_KEYS])
                occurrences[geometry] += 1
                results.append(
                    value | {"id": f"{geometry} {occurrences[geometry]}", "value": value}
                )
    return results


def _read_task(task: dict[str, Any]) -> ImageAnnotations | None:
    submissions = [
        submission
        for submission in get_records(task, "annotations")
        if not submission.get("was_cancelled")
    ]
    if not submissions:
        return None
    latest = max(reversed(submissions), key=lambda item: get_optional(item, "updated_at", str))

    annotations = []
    child_classes = set()
    top_level_classes = set()
    for region in _get_regions(latest):
        class_name = _get_class(region["value"])
        if (point := _compute_point(region)) is not None:
            annotations.append(PointAnnotation(point, class_name))
        if region.get("parentID"):
            child_classes.add(class_name)
        else:
            top_level_classes.add(class_name)

    data = get_required(task, "data", dict)
    url = require_type(data.get("image") or next(iter(data.values()), None), str, "data.image")
    return ImageAnnotations.from_points(
        _get_path(url),
        annotations,
        units="fractions",
        part_classes=frozenset(child_classes - top_level_classes),
    )


def _get_regions(submission: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the results that have a shape. A shape, its class and its attributes share an ID."""
    regions_by_id: dict[Any, dict[str, Any]] = {}
    for index, result in enumerate(get_records(submission, "result")):
        value = get_optional(result, "value", dict)
        if not _SHAPE_KEYS & value.keys():
            if value and result.get("type") not in _TYPES_WITHOUT_SHAPE:
                cause = f"has an unsupported region with the keys {', '.join(value)}"
                raise InputError(cause, "use keypoints, rectangles, ellipses, polygons or brushes")
            continue
        region_id = result.get("id", index)
        if isinstance(region_id, dict | list):
            raise create_value_error("id", "a string or a number", region_id)
        previous = regions_by_id.get(region_id, {"value": {}})
        regions_by_id[region_id] = previous | result | {"value": previous["value"] | value}
    return list(regions_by_id.values())


def _get_class(value: dict[str, Any]) -> str:
    for key in value:
        if key.endswith("labels") and (class_names := get_optional(value, key, list)):
            return str(class_names[0])
    return ""


def _compute_point(region: dict[str, Any]) -> ArrayLike | None:
    """Return the region's center in fractions of the image size, or None for an erased mask."""
    value = region["value"]
    if "rle" in value:
        width, height = get_numbers(region, "original_width", "original_height")
        centroid = decode_brush_mask(get_required(value, "rle", list), width, height).reduce("")
        return None if centroid is None else np.divide(centroid.point, (width, height))
    if "points" in value:
        return compute_centroid(convert_to_vertices(value["points"], "points")) / 100

    x, y = get_number(value, "x"), get_number(value, "y")
    if "height" in value:  # a box, rotated around its top-left corner
        width, height = get_number(value, "width"), get_number(value, "height")
        angle = math.radians(get_finite_number(value, "rotation", default=0))
        aspect_ratio = _get_aspect_ratio(region)
        x += (width * math.cos(angle) - height * math.sin(angle) / aspect_ratio) / 2
        y += (width * math.sin(angle) * aspect_ratio + height * math.cos(angle)) / 2
    return x / 100, y / 100


def _get_aspect_ratio(region: dict[str, Any]) -> float:
    width = convert_to_number(region.get("original_width", 1), "original_width")
    height = convert_to_number(region.get("original_height", 1), "original_height")
    if height == 0 or width / height == 0:
        raise InputError(f"has the invalid original image size {width:g}x{height:g}")
    return width / height


def _get_path(url: str) -> str:
    # Local storage serves files as /data/local-files/?d=PATH.
    return unquote(url).split("?d=")[-1].split("?")[0]
