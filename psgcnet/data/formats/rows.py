"""Matching the rows of line-based label files, and collecting their points in compact arrays."""

import re
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from psgcnet.data.records import ImageAnnotations, Points
from psgcnet.errors import InputError

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"

_LINE_PATTERN = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|\Z)")
_IGNORED_LINE_PREFIXES = ("#", "imagesource:", "gsd:")  # comments, and DOTA's header

type Row = tuple[int, list[str]]  # the line number and the fields


class LineSyntax(NamedTuple):
    pattern: str  # matches the fields joined by single spaces
    description: str


class AnnotationBuilder:
    """Collects one image's points, at about 32 bytes each."""

    def __init__(self) -> None:
        self.ignored_regions: list[Points] = []
        self._coordinates = array("d")
        self._rows = array("q")
        self._class_indices = array("q")
        self._indices_by_class: dict[str, int] = {}

    def add_point(self, x: float, y: float, row: int, class_name: str = "") -> None:
        self._coordinates.extend((x, y))
        self._rows.append(row)
        indices = self._indices_by_class
        self._class_indices.append(indices.setdefault(class_name, len(indices)))

    def build(self, image_name: str, **fields: Any) -> ImageAnnotations:
        names = list(self._indices_by_class)
        return ImageAnnotations(
            image_name,
            np.array(self._coordinates).reshape(-1, 2),
            class_names=np.array(names)[np.array(self._class_indices)] if any(names) else None,
            rows=np.array(self._rows) if self._rows else None,
            ignored_regions=self.ignored_regions,
            **fields,
        )


def match_rows(content: str, syntax: LineSyntax) -> Iterator[Row] | None:
    """Return None if the first row does not match `syntax`. A later mismatch raises InputError."""
    pattern = re.compile(syntax.pattern)
    rows = _split_rows(content)
    first_row = next(rows, None)
    if first_row is None:
        return rows
    if not pattern.fullmatch(" ".join(first_row[1])):
        return None

    def validate_rows() -> Iterator[Row]:
        for row, fields in rows:
            line = " ".join(fields)
            if not pattern.fullmatch(line):
                expected = f"expected '{syntax.description}' as in the previous rows"
                raise InputError(f"{expected}, got {line[:60]!r}", "fix or delete the row", row=row)
            yield row, fields

    return chain([first_row], validate_rows())


def _split_rows(content: str) -> Iterator[Row]:
    for row, match in enumerate(_LINE_PATTERN.finditer(content), 1):
        fields = match[1].replace(",", " ").split()
        if fields and not fields[0].startswith(_IGNORED_LINE_PREFIXES):
            yield row, fields
