"""The reader for CSV files from spreadsheets: one file per image, or one for all images."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from psgcnet.data.formats.geometry import reduce_geometry
from psgcnet.data.formats.rows import AnnotationBuilder
from psgcnet.data.records import ImageAnnotations
from psgcnet.errors import InputError

# The accepted titles of each column, as `_normalize_title` returns them.
_TITLES_BY_COLUMN = {
    "x": "x cx xcenter xcentre centerx centrex xcoord pointx posx",
    "y": "y cy ycenter ycentre centery centrey ycoord pointy posy",
    "xmin": "xmin x1 left bboxx bboxleft",
    "ymin": "ymin y1 top bboxy bboxtop",
    "xmax": "xmax x2 right",
    "ymax": "ymax y2 bottom",
    "width": "w width boxwidth bboxwidth",
    "height": "h height boxheight bboxheight",
    "wkt": "wkt geometry geom thegeom wktgeom",
    "image": "picture image images img photo file filename filepath path imagepath imagename "
    "imagefile imageid picturename",
    "label": "label labels labelname class classname category species",
    "split": "split subset",
}
_COLUMNS_BY_TITLE = {
    title: column for column, titles in _TITLES_BY_COLUMN.items() for title in titles.split()
}
_POINT_COLUMNS = ("x", "y")
_BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_SIZED_BOX_COLUMNS = ("xmin", "ymin", "width", "height")
_WKT_COLUMNS = ("wkt",)
_COORDINATE_COLUMNS = (_POINT_COLUMNS, _BOX_COLUMNS, _SIZED_BOX_COLUMNS, _WKT_COLUMNS)
_COORDINATE_TITLE_PATTERN = re.compile("x|left|wkt|geom", re.IGNORECASE)
_DELIMITERS = ",;\t| "
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 1.270 could be 1270
_MAX_HEADER_SEARCH_ROWS = 50
_MAX_HEADER_SEARCH_CHARACTERS = 100_000


class _Row(NamedTuple):
    number: int  # the line number, from 1
    cells: list[str]


class _Header(NamedTuple):
    row: _Row
    delimiter: str
    column_indices: dict[str, int]
    coordinate_columns: tuple[str, ...]  # one of _COORDINATE_COLUMNS

    def get_values(self, row: _Row) -> dict[str, str]:
        """Return the cell of each known column. A missing cell is empty."""
        return {
            column: row.cells[index] if index < len(row.cells) else ""
            for column, index in self.column_indices.items()
        }


def read_csv(path: Path, content: str) -> list[ImageAnnotations] | None:
    if not content.strip():
        warning = "an empty label file, such as this one, is read as an image with no objects"
        return [ImageAnnotations.from_points(path.stem, [], warning=warning)]
    header = _find_header(content)
    if header is None:
        return None
    decimal_separator = _infer_decimal_separator(_read_data_rows(content, header), header)

    builders_by_image: dict[str, AnnotationBuilder] = {}
    if "image" not in header.column_indices:
        builders_by_image[path.stem] = AnnotationBuilder()
    first_spellings: dict[str, str] = {}
    splits: dict[str, str] = {}
    for row in _read_data_rows(content, header):
        if any(row.cells[len(header.row.cells) :]):
            raise InputError(
                f"has more cells ({len(row.cells)}) than the header ({len(header.row.cells)})",
                "quote decimal commas, or delete the row",
                row=row.number,
            )
        values = header.get_values(row)
        image_name = values.get("image", path.stem)
        if not image_name:
            raise InputError("has no image name", "fill it in", row=row.number)
        image_name = first_spellings.setdefault(image_name.casefold(), image_name)

        # A row without coordinates declares an image with no objects.
        if image_name not in builders_by_image:
            builders_by_image[image_name] = AnnotationBuilder()
        if any(values[column] for column in header.coordinate_columns):
            for x, y in _parse_points(values, header, decimal_separator, row.number):
                builders_by_image[image_name].add_point(x, y, row.number, values.get("label", ""))

        split = values.get("split")
        if split and splits.setdefault(image_name, split) != split:
            cause = f"assigns {image_name} to both {splits[image_name]} and {split}"
            raise InputError(cause, "keep it in one split", row=row.number)

    is_from_dotdotgoose = header.row.cells == ["survey id", "image", "class", "x", "y"]
    return [
        builder.build(
            image_name,
            units="undeclared",
            split=splits.get(image_name),
            is_exif_transposed=not is_from_dotdotgoose,
        )
        for image_name, builder in builders_by_image.items()
    ]


def read_rows(content: str, delimiter: str) -> Iterator[_Row]:
    """Yield the rows that are neither empty nor comments."""
    lines = io.StringIO(content, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells):
                continue
            is_comment = cells[0].startswith("# ") and not any(cells[1:])
            if not is_comment:
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        cause = f"is not valid CSV ({error})"
        raise InputError(cause, "check its quotes", row=reader.line_num) from error


def _read_data_rows(content: str, header: _Header) -> Iterator[_Row]:
    """Skip titles above the header, repeated headers and totals."""
    for row in read_rows(content, header.delimiter):
        is_total = row.cells[0].lower() in ("total", "sum")
        if row.number > header.row.number and row.cells != header.row.cells and not is_total:
            yield row


def _find_header(content: str) -> _Header | None:
    head = content[:_MAX_HEADER_SEARCH_CHARACTERS]
    if not _COORDINATE_TITLE_PATTERN.search(head):  # spares the search in other text formats
        return None
    for delimiter in _DELIMITERS:
        rows = read_rows(head, delimiter)
        for row in islice(rows, _MAX_HEADER_SEARCH_ROWS):
            if header := _parse_header(row, delimiter):
                return header
    return None


def _parse_header(row: _Row, delimiter: str) -> _Header | None:
    """Return None unless `row` names the columns of a point, a box or a geometry."""
    titles = [_normalize_title(cell) for cell in row.cells]
    columns = [_COLUMNS_BY_TITLE.get(title) for title in titles]
    coordinate_columns = next(
        (names for names in _COORDINATE_COLUMNS if set(names) <= set(columns)), None
    )
    if coordinate_columns is None:
        return None
    if coordinate_columns == _WKT_COLUMNS and delimiter == " ":  # a word in a sentence
        return None

    for name in coordinate_columns:
        if columns.count(name) > 1:
            raise InputError(f"has two columns for {name}", "delete one", row=row.number)
    # ImageJ's results name the corner BX and BY.
    has_corner = "xmin" in columns or "bx" in titles
    if {"x", "y"} <= set(titles) and {"width", "height"} <= set(columns) and not has_corner:
        raise InputError(
            "next to a width and a height, x and y could be a corner or the center",
            "name them cx and cy for the center, or left and top for the corner",
            row=row.number,
        )
    column_indices = {column: columns.index(column) for column in columns if column}
    return _Header(row, delimiter, column_indices, coordinate_columns)


def _normalize_title(cell: str) -> str:
    """Convert to lowercase, and remove units and punctuation: "Center X (px)" is "centerx"."""
    return re.sub(r"\(.*\)|\[.*\]|px$|[\W_]", "", cell[:50].lower())


def _infer_decimal_separator(rows: Iterator[_Row], header: _Header) -> str | None:
    """Return "." or ",", or None if the separators in the coordinates could group thousands."""
    if header.coordinate_columns == _WKT_COLUMNS:
        return "."
    indices = [header.column_indices[column] for column in header.coordinate_columns]
    separators = set()
    has_integers = False
    for cell in (row.cells[index] for row in rows for index in indices if index < len(row.cells)):
        if "," in cell or "." in cell:
            separator = "," if cell.rfind(",") > cell.rfind(".") else "."
            if not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell):
                return separator
            separators.add(separator)
        elif cell:
            has_integers = True

    if separators and has_integers and ("," in separators or header.delimiter == ";"):
        return None
    return "," if "," in separators else "."


def _parse_points(
    values: dict[str, str], header: _Header, decimal_separator: str | None, row_number: int
) -> list[Any]:
    """Return a row's point, the center of its box, or the points of its geometry."""
    if header.coordinate_columns == _WKT_COLUMNS:
        return _parse_wkt(values["wkt"], row_number)
    numbers = [
        _parse_number(values[column], decimal_separator, column, row_number)
        for column in header.coordinate_columns
    ]
    if header.coordinate_columns == _POINT_COLUMNS:
        return [numbers]
    if not any(numbers):  # DeepForest's notation for an image with no objects
        return []
    if header.coordinate_columns == _SIZED_BOX_COLUMNS:
        left, top, width, height = numbers
        return [(left + width / 2, top + height / 2)]
    left, top, right, bottom = numbers
    return [((left + right) / 2, (top + bottom) / 2)]


def _parse_wkt(cell: str, row_number: int) -> list[Any]:
    import shapely

    try:
        geometry = shapely.from_wkt(cell)
    except (shapely.errors.ShapelyError, NotImplementedError) as error:
        cause = f"has {cell[:40]!r} for the geometry, which is not a WKT point or polygon"
        raise InputError(cause, "fix or delete the row", row=row_number) from error
    if geometry.bounds == (0, 0, 0, 0) and geometry.geom_type == "Polygon":  # an empty box
        return []
    try:
        return reduce_geometry(geometry)
    except InputError as error:
        raise InputError(error.cause, error.remedy, row=row_number) from error


def _parse_number(cell: str, decimal_separator: str | None, column: str, row_number: int) -> float:
    if decimal_separator is None and _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell):
        raise InputError(
            f"has {cell!r} for {column}, whose separator could mark thousands or decimals",
            "save the numbers without digit grouping, or all with decimals",
            row=row_number,
        )
    if cell.isdecimal():
        return float(cell)
    group_separator = r"[.\s']" if decimal_separator == "," else r"[,\s']"
    ungrouped = re.sub(rf"(?<=\d){group_separator}(?=\d{{3}}(?!\d))", "", cell)
    try:
        return float(ungrouped.replace(",", "."))
    except ValueError as error:
        cause = f"has {cell[:20]!r} for {column}, which is not a number"
        raise InputError(cause, "fix or delete the row", row=row_number) from error
