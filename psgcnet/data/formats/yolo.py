"""The reader for YOLO's boxes, polygons, oriented boxes and keypoints."""

from pathlib import Path
from typing import Any

import numpy as np

from psgcnet.data.formats.geometry import compute_centroid
from psgcnet.data.formats.rows import NUMBER, AnnotationBuilder, LineSyntax, match_rows
from psgcnet.data.formats.yolo_config import read_yolo_config
from psgcnet.data.records import ImageAnnotations
from psgcnet.errors import InputError

_FRACTION = r"-?(?:0(?:\.[0-9]*)?|1(?:\.0[0-9]*)?|\.[0-9]+|[0-9](?:\.[0-9]*)?[eE]-[0-9]+)"
_SYNTAX = LineSyntax(rf"[0-9]+(?: {_FRACTION}){{4}}(?: {NUMBER})*", "class cx cy w h")
_BOX_LENGTH = 4
_MIN_POLYGON_LENGTH = 6
_MAX_FRACTION = 1.1
_PREDICTION_WARNING = "rows have a confidence, so they may be predictions that nobody has reviewed"


def read_yolo(path: Path, content: str) -> list[ImageAnnotations] | None:
    """Read a shape per row, perhaps with a confidence and a track ID. Repeated rows count once."""
    rows = match_rows(content, _SYNTAX)
    if rows is None:
        return None
    config = read_yolo_config(path.parent)
    builder = AnnotationBuilder()
    seen_rows = set()
    repeated_row_count = 0
    warning = None
    for row, (class_id, *fields) in rows:
        values = list(map(float, fields))
        row_hash = hash((class_id, *values))
        if row_hash in seen_rows:
            repeated_row_count += 1
            continue
        seen_rows.add(row_hash)

        keypoint_shape = config.keypoint_shape or _infer_keypoint_shape(values)
        shape_length = _get_shape_length(fields, keypoint_shape, row)
        if len(fields) > shape_length and not fields[shape_length].isdecimal():
            warning = _PREDICTION_WARNING
        if any(values[:shape_length]):  # a box of zeros is a placeholder
            x, y = _compute_point(values[:shape_length], keypoint_shape, row)
            builder.add_point(x, y, row, config.class_names.get(class_id, class_id))
    return [
        builder.build(
            path.stem, units="fractions", warning=warning, repeated_row_count=repeated_row_count
        )
    ]


def _infer_keypoint_shape(values: list[float]) -> tuple[int, int] | None:
    """Without `kpt_shape`, only the visibility flags distinguish keypoints from vertices."""
    count, remainder = divmod(len(values) - _BOX_LENGTH, 3)
    flags = set(values[_BOX_LENGTH + 2 :: 3])
    if remainder or not count or not flags <= {0, 1, 2}:
        return None
    return (count, 3) if 2 in flags or len(values) % 2 else None


def _get_shape_length(fields: list[str], keypoint_shape: tuple[int, int] | None, row: int) -> int:
    """Return the number of values before the optional confidence and track ID."""
    length = len(fields)
    if length == _BOX_LENGTH:
        return length
    if keypoint_shape is not None:
        expected = _BOX_LENGTH + keypoint_shape[0] * keypoint_shape[1]
        if not expected <= length <= expected + 2:
            cause = f"has {length} values, and kpt_shape {list(keypoint_shape)} implies {expected}"
            raise InputError(cause, "fix the row or kpt_shape", row=row)
        return expected
    if length % 2:
        return length - 1
    # A track ID of 1 is also a valid coordinate, but a polygon is rarely a triangle.
    min_track_id = 1 if length == _MIN_POLYGON_LENGTH else 2
    has_track_id = fields[-1].isdecimal() and float(fields[-1]) >= min_track_id
    return length - 2 if has_track_id else length


def _compute_point(values: list[float], keypoint_shape: tuple[int, int] | None, row: int) -> Any:
    """Return a box's center, a polygon's centroid, or the mean of the labeled keypoints."""
    if len(values) == _BOX_LENGTH:
        return values[:2]
    if keypoint_shape is None:
        if max(values) > _MAX_FRACTION:
            cause = f"has the coordinate {max(values):g}, which is not a fraction of the image size"
            raise InputError(cause, "fix the row, or add kpt_shape to data.yaml", row=row)
        return compute_centroid(values)

    keypoints = np.reshape(values[_BOX_LENGTH:], keypoint_shape)
    is_labeled = (keypoints >= 0).all(1) & keypoints[:, :2].any(1) & keypoints[:, 2:].all(1)
    return keypoints[is_labeled, :2].mean(0) if is_labeled.any() else values[:2]
