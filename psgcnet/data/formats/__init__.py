"""The registry of label formats.

A reader takes a path and its parsed content. It returns None if the file has another format, and
raises InputError if the file is malformed. `read_annotations` adds the path to that error.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psgcnet.data.formats import (
    array_formats,
    coco,
    csv_format,
    cvat,
    geo,
    label_studio,
    labelme,
    point_tools,
    sequence_formats,
    text_formats,
    vector,
    via,
    voc,
    yolo,
)
from psgcnet.data.formats.limits import check_point_count
from psgcnet.data.formats.parsing import parse
from psgcnet.data.records import ImageAnnotations
from psgcnet.errors import InputError

_MAX_CAUSE_LENGTH = 200


class Format(NamedTuple):
    read: Callable[[Path, Any], list[ImageAnnotations] | None]
    suffixes: tuple[str, ...]
    supersedes: str | None = None  # the format of the lossy conversions that ship beside it


# Of several formats with the same labels, the first is read.
FORMATS = {
    "shanghaitech": Format(array_formats.read_shanghaitech, (".mat",)),
    "ucf": Format(array_formats.read_ucf, (".mat",)),
    "rsoc": Format(array_formats.read_rsoc, (".mat",)),
    "dronecrowd": Format(array_formats.read_dronecrowd, (".mat",)),
    "npy": Format(array_formats.read_npy, (".npy",)),
    "dota": Format(text_formats.read_dota, (".txt",), supersedes="yolo"),
    "yolo": Format(yolo.read_yolo, (".txt",)),
    "carpk": Format(text_formats.read_carpk, (".txt",)),
    "jhu": Format(text_formats.read_jhu, (".txt",)),
    "visdrone": Format(sequence_formats.read_visdrone, (".txt",)),
    "csv": Format(csv_format.read_csv, (".csv", ".tsv", ".txt")),
    "labelme": Format(labelme.read_labelme, (".json",)),
    "cvat": Format(cvat.read_cvat, (".xml",)),
    "labelstudio": Format(label_studio.read_label_studio, (".json",)),
    "dotdotgoose": Format(point_tools.read_dotdotgoose, (".pnt",)),
    "coco": Format(coco.read_coco, (".json",)),
    "nwpu": Format(point_tools.read_nwpu, (".json",)),
    "geojson": Format(geo.read_geojson, (".geojson", ".json")),
    "visdrone-det": Format(text_formats.read_visdrone_det, (".txt",), supersedes="yolo"),
    "mot": Format(sequence_formats.read_mot, (".txt",)),
    "xy": Format(text_formats.read_xy, (".txt",)),
    "voc": Format(voc.read_voc, (".xml",)),
    "via": Format(via.read_via, (".json", ".csv")),
    "imagej": Format(point_tools.read_cell_counter, (".xml",)),
    "shapefile": Format(vector.read_layers, (".shp",)),
    "geopackage": Format(vector.read_layers, (".gpkg",)),
}


def read_annotations(path: Path, format: str | None = None) -> dict[str, list[ImageAnnotations]]:
    """Return a file's annotations by format name, trying only `format` if it is given.

    A file with points matches at most one format. A file without points can match several.
    """
    candidates = [
        name
        for name, entry in FORMATS.items()
        if path.suffix.lower() in entry.suffixes and format in (None, name)
    ]
    if not candidates:
        return {}

    content = parse(path)
    records_by_format = {}
    for name in candidates:
        records = _run_reader(name, path, content)
        if records is None:
            continue
        records_by_format[name] = records
        point_count = sum(len(record.points) for record in records)
        check_point_count(point_count, path)
        if point_count or any(record.ignored_regions for record in records):
            break
    return records_by_format


def _run_reader(format: str, path: Path, content: Any) -> list[ImageAnnotations] | None:
    try:
        # Validation reports non-finite coordinates later, with their row.
        with np.errstate(all="ignore"):
            return FORMATS[format].read(path, content)
    except InputError as error:
        remedy = error.remedy or f"fix it, or export it again as {format}"
        cause = " ".join(error.cause[:_MAX_CAUSE_LENGTH].splitlines())  # it may quote the file
        raise InputError(cause, remedy, path=path, row=error.row) from error
