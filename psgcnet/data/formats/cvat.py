"""The reader for the XML export "CVAT for images"."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from psgcnet.data.formats.fields import (
    convert_to_vertices,
    get_finite_number,
    get_image_size,
    get_numbers,
    get_value,
)
from psgcnet.data.formats.geometry import compute_center, merge_groups, reduce_box, reduce_polygon
from psgcnet.data.formats.masks import Mask
from psgcnet.data.records import ImageAnnotations, PointAnnotation, Points
from psgcnet.errors import InputError

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def read_cvat(path: Path, content: "Element") -> list[ImageAnnotations] | None:
    if content.tag != "annotations":
        return None
    if content.find("track") is not None:
        raise InputError("contains video tracks", "export it as 'CVAT for images'")

    records = []
    for image in content.iter("image"):
        shapes = [
            (None if shape.get("group_id", "0") == "0" else shape.get("group_id"), annotation)
            for shape in image
            for annotation in _reduce_shape(shape)
        ]
        record = ImageAnnotations.from_points(
            get_value(image.attrib, "name"),
            merge_groups(shapes),
            size=get_image_size(image.attrib, "width", "height"),
            split=image.get("subset"),
        )
        records.append(record)
    return records


def _reduce_shape(shape: "Element") -> list[PointAnnotation]:
    class_name = shape.get("label", "")
    match shape.tag:
        case "points":
            return [PointAnnotation(point, class_name) for point in _get_vertices(shape)]
        case "box":
            corners = get_numbers(shape.attrib, "xtl", "ytl", "xbr", "ybr")
            return [reduce_box(np.reshape(corners, (2, 2)), class_name)]
        case "ellipse":
            radius_x, radius_y = (
                get_finite_number(shape.attrib, key, default=0) for key in ("rx", "ry")
            )
            center = get_numbers(shape.attrib, "cx", "cy")
            return [PointAnnotation(center, class_name, area=abs(math.pi * radius_x * radius_y))]
        case "mask":
            left, top, width, height = get_numbers(shape.attrib, "left", "top", "width", "height")
            mask = Mask.from_counts(shape.get("rle", "0").split(","), width, height)
            box = PointAnnotation((left + width / 2, top + height / 2), class_name)
            return [mask.reduce(class_name, (left, top)) or box]
        case "polygon":
            return [reduce_polygon(_get_vertices(shape), class_name)]
        case "polyline":
            return [PointAnnotation(compute_center(_get_vertices(shape)), class_name)]
        case "skeleton":
            joints = [
                _get_vertices(joint)
                for joint in shape.iter("points")
                if joint.get("outside") != "1"
            ]
            if not joints:
                return []
            return [PointAnnotation(compute_center(np.concatenate(joints)), class_name)]
        case "tag":  # labels the whole image
            return []
        case _:
            cause = f"has the unsupported shape <{shape.tag}>"
            raise InputError(cause, "use points, boxes or polygons")


def _get_vertices(shape: "Element") -> Points:
    return convert_to_vertices(re.split("[,;]", get_value(shape.attrib, "points")), "points")
