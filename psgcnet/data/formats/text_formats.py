"""Readers for one text file per image, with one object per line, in pixels."""

import re
from pathlib import Path

from psgcnet.data.formats.geometry import compute_center, convert_box_to_polygon
from psgcnet.data.formats.rows import NUMBER, AnnotationBuilder, LineSyntax, match_rows
from psgcnet.data.records import ImageAnnotations

_DOTA_SYNTAX = LineSyntax(rf"(?:{NUMBER} ){{8}}[^\W\d]\S*(?: \S+)?", "8 corner values, class")
_CARPK_SYNTAX = LineSyntax(r"(?:-?[0-9]+ ){4}[0-9]+", "x1 y1 x2 y2 class")
_JHU_SYNTAX = LineSyntax(r"(?:-?[0-9]+ ){4}[0-3] [01]", "x y w h occlusion blur")
_XY_SYNTAX = LineSyntax(rf"{NUMBER} {NUMBER}", "x y")
_VISDRONE_DET_SYNTAX = LineSyntax(
    rf"(?:{NUMBER} ){{4}}[01] [0-9]{{1,2}} -?[0-9] -?[0-9]",
    "left,top,width,height,score,class,truncation,occlusion",
)
_VISDRONE_STEM_PATTERN = re.compile(r"(?P<flight>\d{7})_\d{5}_d_\d{7}")
_VISDRONE_CLASSES = {
    "1": "pedestrian",
    "2": "people",
    "3": "bicycle",
    "4": "car",
    "5": "van",
    "6": "truck",
    "7": "tricycle",
    "8": "awning-tricycle",
    "9": "bus",
    "10": "motor",
    "11": "others",
}


def read_dota(path: Path, content: str) -> list[ImageAnnotations] | None:
    return _read_corner_rows(path, content, _DOTA_SYNTAX, value_count=8)


def read_carpk(path: Path, content: str) -> list[ImageAnnotations] | None:
    return _read_corner_rows(path, content, _CARPK_SYNTAX, value_count=4)


def read_jhu(path: Path, content: str) -> list[ImageAnnotations] | None:
    return _read_point_rows(path, content, _JHU_SYNTAX)


def read_xy(path: Path, content: str) -> list[ImageAnnotations] | None:
    return _read_point_rows(path, content, _XY_SYNTAX)


def read_visdrone_det(path: Path, content: str) -> list[ImageAnnotations] | None:
    rows = match_rows(content, _VISDRONE_DET_SYNTAX)
    if rows is None:
        return None
    builder = AnnotationBuilder()
    for row, fields in rows:
        add_visdrone_box(builder, row, fields)
    match = _VISDRONE_STEM_PATTERN.fullmatch(path.stem)
    return [builder.build(path.stem, video=match["flight"] if match else None)]


def add_visdrone_box(builder: AnnotationBuilder, row: int, fields: list[str]) -> None:
    """`fields` starts with left, top, width, height, score and class. A zero means ignored."""
    score, class_id = fields[4:6]
    class_name = _VISDRONE_CLASSES.get(class_id, class_id)
    add_box(builder, row, fields[:4], class_name, is_ignored="0" in (score, class_id))


def add_box(
    builder: AnnotationBuilder, row: int, box: list[str], class_name: str, *, is_ignored: bool
) -> None:
    left, top, width, height = map(float, box)
    if is_ignored:
        builder.ignored_regions.append(convert_box_to_polygon(left, top, width, height))
    elif left or top or width or height:
        builder.add_point(left + width / 2, top + height / 2, row, class_name)


def _read_corner_rows(
    path: Path, content: str, syntax: LineSyntax, *, value_count: int
) -> list[ImageAnnotations] | None:
    """Read rows of `value_count` corner coordinates and a class."""
    rows = match_rows(content, syntax)
    if rows is None:
        return None
    builder = AnnotationBuilder()
    for row, fields in rows:
        x, y = compute_center(fields[:value_count])
        builder.add_point(x, y, row, fields[value_count])
    return [builder.build(path.stem)]


def _read_point_rows(path: Path, content: str, syntax: LineSyntax) -> list[ImageAnnotations] | None:
    """Read rows that start with x and y."""
    rows = match_rows(content, syntax)
    if rows is None:
        return None
    builder = AnnotationBuilder()
    for row, fields in rows:
        builder.add_point(float(fields[0]), float(fields[1]), row)
    return [builder.build(path.stem, fallback_name=re.sub("(?i)^GT_", "", path.stem))]
