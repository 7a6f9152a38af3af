"""The files of a window: its image, its view for the labeling page, and its points."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from psgcnet.atomic import atomic_write
from psgcnet.count.writers import encode_geotiff, escape_formula
from psgcnet.data.annotation_validation import convert_annotations_to_pixels
from psgcnet.data.formats import read_annotations
from psgcnet.errors import InputError
from psgcnet.media.files import normalize_name
from psgcnet.media.images import open_image
from psgcnet.media.pixels import Box, Patch, RegionReader, Size
from psgcnet.media.rasters import Raster
from psgcnet.output_directory import RECORD_DIRECTORY_NAME

WINDOW_SIDE = 320  # in the network's pixels

_MARGIN_FRACTION = 0.15  # of a window's size; it shows the objects that its edges cut
_MAX_VIEW_SIDE = 1280


class LabeledPoint(NamedTuple):
    x: float  # input pixels from the window's corner
    y: float
    label: str


def get_view_path(directory: Path, name: str) -> Path:
    return directory / RECORD_DIRECTORY_NAME / "views" / f"{name}.png"


def compute_view_box(box: Box, image_size: Size) -> Box:
    """Return the window with its margin, in pixels from the window's corner."""
    left, top, right, bottom = box
    margin = math.ceil(_MARGIN_FRACTION * max(right - left, bottom - top))
    return (
        -min(margin, left),
        -min(margin, top),
        min(right + margin, image_size[0]) - left,
        min(bottom + margin, image_size[1]) - top,
    )


def read_view(reader: RegionReader, box: Box) -> Patch:
    """Read the window with its margin, at no more than a screen's resolution."""
    view_box = np.add(compute_view_box(box, reader.size), np.tile(box[:2], 2))
    size = view_box[2:] - view_box[:2]
    size = np.ceil(size * min(_MAX_VIEW_SIDE / size.max(), 1)).astype(int)
    return reader.read(tuple(view_box.tolist()), tuple(size.tolist()))


def read_window(reader: RegionReader, box: Box) -> Patch:
    return reader.read(box, (int(box[2] - box[0]), int(box[3] - box[1])))


def save_png(path: Path, patch: Patch) -> None:
    with atomic_write(path) as temporary_path:
        Image.fromarray(_add_alpha(patch)).save(temporary_path, compress_level=1)


def save_geotiff(path: Path, patch: Patch, raster: Raster, box: Box) -> None:
    import rasterio

    transform = raster.transform @ rasterio.Affine.translation(*box[:2])
    with atomic_write(path) as temporary_path:
        bands = _add_alpha(patch).transpose(2, 0, 1)
        temporary_path.write_bytes(encode_geotiff(bands, raster.crs, transform))


def write_points(path: Path, points: Sequence[LabeledPoint]) -> None:
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(LabeledPoint._fields)
        writer.writerows((f"{x:.2f}", f"{y:.2f}", escape_formula(label)) for x, y, label in points)


def read_points(path: Path, image_path: Path, classes: Sequence[str]) -> list[LabeledPoint]:
    """Read a window's CSV file as a dataset's, except that no point may be dropped.

    Each label is returned as one of `classes`. A single class has all points.
    """
    spellings = {normalize_name(name): name for name in classes}

    def find_class(label: str) -> str:
        if len(classes) > 1 and normalize_name(label) not in spellings:
            remedy = f"fill the label column with one of {', '.join(classes)}"
            raise InputError(f"has a point with the label {label!r}", remedy, path=path)
        return spellings.get(normalize_name(label), classes[0])

    records = read_annotations(path, "csv").get("csv")
    if records is None:
        raise InputError("has no header with x and y", "add these column names", path=path)
    if len(records) > 1:
        raise InputError("has the points of several images", "keep only its own", path=path)
    points: list[LabeledPoint] = []
    for record in records:
        converted = convert_annotations_to_pixels(record, path, open_image(image_path))
        for problem in converted.problems:
            cause = problem.cause.removesuffix(", and are ignored")
            remedy = f"give x and y in pixels from the top-left corner of {image_path.name}"
            raise InputError(cause, remedy, path=path, row=problem.row)
        labels = map(find_class, record.get_class_names().tolist())
        points += map(LabeledPoint, *converted.points.T.tolist(), labels)
    return points


def _add_alpha(patch: Patch) -> NDArray[np.uint8]:
    if patch.valid is None:
        return patch.rgb
    return np.dstack([patch.rgb, np.where(patch.valid, 255, 0).astype(np.uint8)])
