"""The reader for Pascal VOC's XML files."""

from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from psgcnet.data.formats.fields import get_child_texts, get_image_size, get_numbers
from psgcnet.data.formats.geometry import compute_center
from psgcnet.data.records import ImageAnnotations, PointAnnotation
from psgcnet.errors import InputError

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def read_voc(path: Path, content: "Element") -> list[ImageAnnotations] | None:
    """Read every object, also a difficult one, but not its parts."""
    if content.tag != "annotation":
        return None
    annotations = [
        PointAnnotation(point, element.findtext("name", ""))
        for element in content.iter("object")
        if (point := _compute_point(element)) is not None
    ]
    # The file is named after its image. If both were renamed, <filename> is stale.
    declared_name = PureWindowsPath(content.findtext("filename", "").strip())
    return [
        ImageAnnotations.from_points(
            declared_name.name if declared_name.stem == path.stem else path.stem,
            annotations,
            size=get_image_size(get_child_texts(content.find("size")), "width", "height"),
            fallback_name=declared_name.name,
        )
    ]


def _compute_point(element: "Element") -> ArrayLike | None:
    """Return None for a box of zeros, which is a placeholder."""
    if box := get_child_texts(element.find("bndbox")):
        corners = get_numbers(box, "xmin", "ymin", "xmax", "ymax")
        return compute_center(corners) if any(corners) else None
    if rotated_box := get_child_texts(element.find("robndbox")):  # from roLabelImg
        return get_numbers(rotated_box, "cx", "cy")
    raise InputError("has an <object> without a <bndbox>", "give each object a box")
