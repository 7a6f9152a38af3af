"""The reader for COCO's JSON files."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from psgcnet.data.formats.fields import (
    convert_to_number,
    convert_to_point,
    convert_to_rows,
    convert_to_vertices,
    create_value_error,
    get_finite_number,
    get_image_size,
    get_optional,
    get_records,
    get_required,
    get_value,
    has_keys,
)
from psgcnet.data.formats.geometry import (
    compute_center,
    convert_box_to_polygon,
    merge_shapes,
    reduce_polygon,
)
from psgcnet.data.formats.masks import Mask, decode_coco_mask
from psgcnet.data.records import ImageAnnotations, PointAnnotation, Points
from psgcnet.errors import InputError

_SINGLE_MASK_WARNING = "each 'iscrowd' mask is read as one object, because CVAT marks masks so"


def read_coco(path: Path, content: Any) -> list[ImageAnnotations] | None:
    if not has_keys(content, "images", "annotations"):
        return None
    categories = get_records(content, "categories") if "categories" in content else []
    class_names = {str(get_value(item, "id")): get_value(item, "name") for item in categories}
    images = get_records(content, "images")
    annotations = get_records(content, "annotations")
    points_by_image: dict[str, list[PointAnnotation]] = {
        str(get_value(image, "id")): [] for image in images
    }
    if len(points_by_image) < len(images):
        raise InputError("several entries of 'images' have the same id", "make the ids unique")
    regions_by_image: dict[str, list[Points]] = defaultdict(list)
    warnings_by_image = {}
    is_from_cvat = _is_from_cvat(path, annotations)

    for annotation in annotations:
        image_id = str(get_value(annotation, "image_id"))
        if image_id not in points_by_image:
            cause = f"an annotation has the image_id {image_id}, which is not in 'images'"
            raise InputError(cause, "add that image")
        if is_from_cvat and _is_crowd_mask(annotation):
            warnings_by_image[image_id] = _SINGLE_MASK_WARNING
            point = _compute_segmentation_centroid(annotation)
        elif _is_flagged(annotation, "iscrowd") or _is_flagged(annotation, "ignore"):
            regions_by_image[image_id] += _get_outlines(annotation)
            continue
        else:
            point = _compute_point(annotation)
        if point is not None:
            category_id = str(annotation.get("category_id", ""))
            class_name = class_names.get(category_id, category_id)
            points_by_image[image_id].append(PointAnnotation(point, class_name))

    return [
        ImageAnnotations.from_points(
            get_required(image, "file_name", str),
            points_by_image[str(image["id"])],
            size=get_image_size(image, "width", "height"),
            warning=warnings_by_image.get(str(image["id"])),
            ignored_regions=regions_by_image[str(image["id"])],
        )
        for image in images
    ]


def _is_from_cvat(path: Path, annotations: list[dict[str, Any]]) -> bool:
    """CVAT adds attributes and names its default subset. No dataset consists only of crowds."""
    return (
        path.stem.endswith("_default")
        or any(has_keys(annotation.get("attributes"), "occluded") for annotation in annotations)
        or all(map(_is_crowd_mask, annotations))
    )


def _is_flagged(annotation: dict[str, Any], key: str) -> bool:
    return bool(int(get_finite_number(annotation, key, default=0)))


def _is_crowd_mask(annotation: dict[str, Any]) -> bool:
    return _is_flagged(annotation, "iscrowd") and has_keys(annotation.get("segmentation"), "counts")


def _compute_point(annotation: dict[str, Any]) -> ArrayLike | None:
    """Return the center of the labeled keypoints, else of the box, else of the segmentation."""
    keypoints = convert_to_rows(get_optional(annotation, "keypoints", list), 3, "keypoints")
    labeled_keypoints = keypoints[keypoints[:, 2] > 0, :2]
    if len(labeled_keypoints):
        return compute_center(labeled_keypoints)

    box = _get_box(annotation)
    if any(box):
        x, y, width, height = box
        # Next to unlabeled keypoints, a box of size zero is only a placeholder.
        if width or height or not len(keypoints):
            return x + width / 2, y + height / 2
    if annotation.get("segmentation"):
        return _compute_segmentation_centroid(annotation)
    if box or len(keypoints):
        return None
    raise InputError("an annotation has no 'bbox', 'keypoints' or 'segmentation'")


def _compute_segmentation_centroid(annotation: dict[str, Any]) -> ArrayLike | None:
    if mask := _get_mask(annotation):
        centroid = mask.reduce("")
        return None if centroid is None else centroid.point
    return merge_shapes([reduce_polygon(polygon) for polygon in _get_polygons(annotation)]).point


def _get_outlines(annotation: dict[str, Any]) -> list[Points]:
    if mask := _get_mask(annotation):
        return mask.trace_outlines()
    if annotation.get("segmentation"):
        return _get_polygons(annotation)
    if box := _get_box(annotation):
        return [convert_box_to_polygon(*box)]
    raise InputError("a crowd has no 'bbox' or 'segmentation'")


def _get_box(annotation: dict[str, Any]) -> list[float]:
    box = get_optional(annotation, "bbox", list)
    if len(box) not in (0, 4):
        raise create_value_error("bbox", "[x, y, width, height]", box)
    return [convert_to_number(value, "bbox[]") for value in box]


def _get_mask(annotation: dict[str, Any]) -> Mask | None:
    segmentation: Any = annotation.get("segmentation")
    if not has_keys(segmentation, "counts"):
        return None
    height, width = convert_to_point(get_value(segmentation, "size"), "size")
    return decode_coco_mask(segmentation["counts"], width, height)


def _get_polygons(annotation: dict[str, Any]) -> list[Points]:
    polygons = get_required(annotation, "segmentation", list)
    return [convert_to_vertices(polygon, "segmentation") for polygon in polygons]
