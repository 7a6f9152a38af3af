"""Readers for one text file per video. `data/sequences.py` pairs their frames with images."""

from collections import defaultdict
from pathlib import Path

from psgcnet.data.formats.parsing import read_text
from psgcnet.data.formats.rows import NUMBER, AnnotationBuilder, LineSyntax, match_rows
from psgcnet.data.formats.text_formats import add_box, add_visdrone_box
from psgcnet.data.records import ImageAnnotations

_FRAME = "[0-9]{1,9}"
_TRACK_BOX = rf"{_FRAME} -?[0-9]+(?: {NUMBER}){{4}}"
_POINT_SYNTAX = LineSyntax(rf"{_FRAME} {NUMBER} {NUMBER}", "frame,x,y")
_VISDRONE_TRACK_SYNTAX = LineSyntax(
    rf"{_TRACK_BOX} [01] [0-9]{{1,2}} -?[0-9] -?[0-9]",
    "frame,id,left,top,width,height,score,class,truncation,occlusion",
)
_MOT_SYNTAX = LineSyntax(rf"{_TRACK_BOX}(?: {NUMBER}){{3,4}}", "frame,id,left,top,width,height,...")
_MOT_FIELD_COUNT_WITH_CLASS = 9  # with 10 fields, the last three are world coordinates


def read_visdrone(path: Path, content: str) -> list[ImageAnnotations] | None:
    """Read a sequence of VisDrone-CC, named by its number, or of VisDrone-MOT, named uav..."""
    is_crowd_sequence = path.stem.isdecimal()
    if not (is_crowd_sequence or path.stem.startswith("uav")):
        return None
    builders: dict[int, AnnotationBuilder] = defaultdict(AnnotationBuilder)
    if (rows := match_rows(content, _POINT_SYNTAX)) is not None:
        for row, (frame, x, y) in rows:
            builders[int(frame)].add_point(float(x), float(y), row)
    elif (rows := match_rows(content, _VISDRONE_TRACK_SYNTAX)) is not None:
        for row, fields in rows:
            builder = builders[int(fields[0])]
            if is_crowd_sequence and fields[7] == "1":  # its point rows have no class either
                add_box(builder, row, fields[2:6], "", is_ignored=fields[6] == "0")
            else:
                add_visdrone_box(builder, row, fields[2:])
    else:
        return None
    return _build_frames(builders, path.stem, video=path.stem)


def read_mot(path: Path, content: str) -> list[ImageAnnotations] | None:
    """Read SEQUENCE/gt/gt.txt for the frames in SEQUENCE/img1, or SEQUENCE.txt for SEQUENCE."""
    rows = match_rows(content, _MOT_SYNTAX)
    if rows is None or path.name == "det.txt":  # a detector's predictions
        return None
    class_names = {}
    if (path.parent / "labels.txt").is_file():
        lines = read_text(path.parent / "labels.txt").splitlines()
        class_names = {str(class_id): name.strip() for class_id, name in enumerate(lines, 1)}

    builders: dict[int, AnnotationBuilder] = defaultdict(AnnotationBuilder)
    for row, fields in rows:
        has_class = len(fields) == _MOT_FIELD_COUNT_WITH_CLASS and fields[7] != "-1"
        class_name = class_names.get(fields[7], fields[7]) if has_class else ""
        is_ignored = float(fields[6]) == 0
        add_box(builders[int(fields[0])], row, fields[2:6], class_name, is_ignored=is_ignored)

    if path.stem == "gt":
        sequence = path.resolve().parent.parent.name
        return _build_frames(builders, f"{sequence}/img1", video=sequence)
    sequence = path.stem.removesuffix("_gt")
    return _build_frames(builders, sequence, video=sequence)


def _build_frames(
    builders: dict[int, AnnotationBuilder], directory: str, *, video: str
) -> list[ImageAnnotations]:
    return [
        builder.build(directory, frame=frame, video=video) for frame, builder in builders.items()
    ]
