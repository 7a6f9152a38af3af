"""The reader for LabelMe's JSON files."""

import math
from pathlib import Path, PureWindowsPath
from typing import Any

from psgcnet.data.formats.fields import (
    convert_to_point,
    convert_to_vertices,
    get_image_size,
    get_optional,
    get_records,
    get_required,
    has_keys,
)
from psgcnet.data.formats.geometry import compute_center, merge_groups, reduce_box, reduce_polygon
from psgcnet.data.formats.masks import decode_png_mask
from psgcnet.data.records import ImageAnnotations, PointAnnotation
from psgcnet.errors import InputError


def read_labelme(path: Path, content: Any) -> list[ImageAnnotations] | None:
    if not has_keys(content, "shapes"):
        return None
    shapes = [
        (None if shape.get("group_id") is None else str(shape["group_id"]), annotation)
        for shape in get_records(content, "shapes")
        for annotation in _reduce_shape(shape)
    ]
    # LabelMe names its file after the image. If both were renamed, imagePath is stale.
    image_path = PureWindowsPath(get_optional(content, "imagePath", str))
    is_current = path.stem in (image_path.stem, image_path.name)
    image_name = image_path.as_posix() if is_current else path.stem
    size = get_image_size(content, "imageWidth", "imageHeight")
    return [ImageAnnotations.from_points(image_name, _merge_instances(shapes), size=size)]


def _merge_instances(shapes: list[tuple[str | None, PointAnnotation]]) -> list[PointAnnotation]:
    """An instance is a class and a group ID. Keypoints, whose classes name parts, join by ID."""
    classes_by_group = {group: shape.class_name for group, shape in shapes if shape.area}
    keyed_shapes = []
    for group, shape in shapes:
        class_name = shape.class_name if shape.area else classes_by_group.get(group)
        keyed_shapes.append((None if group is None else (group, class_name), shape))
    return merge_groups(keyed_shapes)


def _reduce_shape(shape: dict[str, Any]) -> list[PointAnnotation]:
    shape_type = get_optional(shape, "shape_type", str) or "polygon"
    class_name = str(shape.get("label") or "")
    points = get_required(shape, "points", list)
    if shape_type in ("point", "points"):
        return [
            PointAnnotation(convert_to_point(point, "points[]"), class_name) for point in points
        ]

    vertices = convert_to_vertices(points, "points")
    match shape_type:
        case "polygon":
            return [reduce_polygon(vertices, class_name)]
        case "rectangle" | "oriented_rectangle" | "rotation":
            return [reduce_box(vertices, class_name)]
        case "circle":  # the center, then a point on the circumference
            area = math.pi * float(((vertices[-1] - vertices[0]) ** 2).sum())
            return [PointAnnotation(vertices[0], class_name, area=area)]
        case "line" | "linestrip":
            return [PointAnnotation(compute_center(vertices), class_name)]
        case "mask":  # the corners of the box that the mask covers
            mask = decode_png_mask(get_required(shape, "mask", str))
            return [mask.reduce(class_name, vertices.min(0)) or reduce_box(vertices, class_name)]
        case _:
            cause = f"has the unsupported shape_type {shape_type[:40]!r}"
            raise InputError(cause, "use points, rectangles or polygons")
