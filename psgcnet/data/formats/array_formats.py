"""Readers for the public datasets that store their points in MATLAB and NumPy files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.formats.limits import check_point_count
from psgcnet.data.records import ImageAnnotations
from psgcnet.errors import InputError

_DRONECROWD_FRAME_PATTERN = re.compile(r"img(?P<sequence>\d{3})\d{3}")


def read_shanghaitech(path: Path, content: dict[str, Any]) -> list[ImageAnnotations] | None:
    """Read image_info{1}.location. DroneCrowd's per-frame files have the same structure."""
    if "image_info" not in content:
        return None
    struct_array = _get_first_element(content["image_info"], "image_info")
    struct = _get_first_element(struct_array, "image_info{1}")
    if not (isinstance(struct, np.void) and struct.dtype.names):
        raise InputError(f"'image_info{{1}}' must be a struct, got {_describe(struct_array)}")
    points = struct[struct.dtype.names[0]]

    image_name = re.sub("(?i)^GT_", "", path.stem)
    frame = _DRONECROWD_FRAME_PATTERN.fullmatch(image_name)
    if frame is None:
        return _create_records(image_name, points)
    if "val_data" in path.parts:
        warning = "DroneCrowd's val_data is sampled from its test set, so it is not used"
        return _create_records(image_name, points, split="unused", warning=warning)
    return _create_records(image_name, points, video=frame["sequence"])


def read_ucf(path: Path, content: dict[str, Any]) -> list[ImageAnnotations] | None:
    if "annPoints" not in content:
        return None
    return _create_records(re.sub("(?i)_ann$", "", path.stem), content["annPoints"])


def read_rsoc(path: Path, content: dict[str, Any]) -> list[ImageAnnotations] | None:
    if "center" not in content:
        return None
    points = _get_first_element(content["center"], "center")
    return _create_records(re.sub("(?i)^GT_", "", path.stem), points)


def read_dronecrowd(path: Path, content: dict[str, Any]) -> list[ImageAnnotations] | None:
    """Read one sequence. The columns are the frame index (from 0), the track ID and a box."""
    if "anno" not in content:
        return None
    rows = _get_numeric_columns(content["anno"], 6)
    if not len(rows):
        raise InputError("'anno' has no rows")
    if not np.isfinite(rows[:, 0]).all():
        raise InputError("'anno' has a frame index that is NaN or infinite")
    if not path.stem.strip().isdecimal():
        cause = f"its name must be the sequence number, got {path.stem!r}"
        raise InputError(cause, "rename it, as in 00011.mat")

    rows = rows[rows[:, 0].argsort(kind="stable")]
    frame_indices, first_rows = np.unique(rows[:, 0], return_index=True)
    centers = (rows[:, 2:4] + rows[:, 4:6]) / 2
    video = f"{int(path.stem):03d}"
    return [
        ImageAnnotations(f"img{video}{int(frame_index) + 1:03d}", points, video=video)
        for frame_index, points in zip(
            frame_indices, np.split(centers, first_rows[1:]), strict=True
        )
    ]


def read_npy(path: Path, content: NDArray) -> list[ImageAnnotations] | None:
    """Read N x 2 or N x 3 values. The third column, a neighbor distance, is ignored."""
    if content.size and (content.ndim != 2 or content.shape[1] not in (2, 3)):
        return None
    return _create_records(path.stem, content)


def _create_records(image_name: str, array: object, **fields: Any) -> list[ImageAnnotations]:
    points = _get_numeric_columns(array, 2)
    return [ImageAnnotations(image_name, points, is_exif_transposed=False, **fields)]


def _get_numeric_columns(array: object, column_count: int) -> NDArray[np.float64]:
    """Return the first `column_count` columns of a numeric matrix, which may be empty."""
    if isinstance(array, np.ndarray):
        if not array.size:
            return np.empty((0, column_count))
        if array.ndim == 2 and array.shape[1] >= column_count and array.dtype.kind in "fiu":
            check_point_count(len(array))
            return np.array(array[:, :column_count], np.float64)
    raise InputError(f"points must be N x {column_count} numbers, got {_describe(array)}")


def _get_first_element(array: object, name: str) -> object:
    """Return the first element of a MATLAB cell array or struct array."""
    if not (isinstance(array, np.ndarray) and array.ndim == 2 and array.size):
        raise InputError(f"{name!r} must be a cell or struct array, got {_describe(array)}")
    return array[0, 0]


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {value.shape}"
    return type(value).__name__
