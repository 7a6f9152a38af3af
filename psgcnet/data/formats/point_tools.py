"""Readers for the formats that have only points: DotDotGoose, ImageJ's Cell Counter and NWPU."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from psgcnet.data.formats.fields import (
    convert_to_point,
    get_child_texts,
    get_numbers,
    get_optional,
    get_records,
    get_value,
    has_keys,
)
from psgcnet.data.records import ImageAnnotations, PointAnnotation
from psgcnet.errors import InputError

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def read_dotdotgoose(path: Path, content: Any) -> list[ImageAnnotations] | None:
    """DotDotGoose lists every image that was opened, so an image without classes is unlabeled."""
    if not (has_keys(content, "points") and isinstance(content["points"], dict)):
        return None
    records = []
    for image_name in content["points"]:
        if points_by_class := get_optional(content["points"], image_name, dict):
            annotations = [
                PointAnnotation(_get_point(point), class_name)
                for class_name in points_by_class
                for point in get_records(points_by_class, class_name)
            ]
            record = ImageAnnotations.from_points(image_name, annotations, is_exif_transposed=False)
            records.append(record)
    return records


def read_cell_counter(path: Path, content: "Element") -> list[ImageAnnotations] | None:
    """A marker's class is the name of its counter, or else the counter's number."""
    if content.tag != "CellCounter_Marker_File":
        return None
    annotations = []
    slices = set()
    for counter in content.iter("Marker_Type"):
        class_name = counter.findtext("Name") or counter.findtext("Type", "")
        for marker in map(get_child_texts, counter.iter("Marker")):
            annotations.append(
                PointAnnotation(get_numbers(marker, "MarkerX", "MarkerY"), class_name)
            )
            slices.add(marker.get("MarkerZ"))
    if len(slices) > 1:
        cause = f"has markers in {len(slices)} slices of a stack"
        raise InputError(cause, "label each slice as a separate image")

    stem = path.stem.removeprefix("CellCounter_")
    image_name = content.findtext("Image_Properties/Image_Filename") or stem
    return [
        ImageAnnotations.from_points(
            image_name, annotations, is_exif_transposed=False, fallback_name=stem
        )
    ]


def read_nwpu(path: Path, content: Any) -> list[ImageAnnotations] | None:
    if not (has_keys(content, "points") and isinstance(content["points"], list)):
        return None
    annotations = [PointAnnotation(_get_point(point)) for point in content["points"]]
    return [ImageAnnotations.from_points(path.stem, annotations)]


def _get_point(point: Any) -> ArrayLike:
    """Convert {"x": x, "y": y} or [x, y]."""
    if isinstance(point, dict):
        point = [get_value(point, "x"), get_value(point, "y")]
    return convert_to_point(point, "points[]")
