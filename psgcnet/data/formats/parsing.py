"""Parsing label files into plain values, with size limits and without executing their content."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from psgcnet.data.formats.limits import check_file_size
from psgcnet.data.formats.matlab import load_matlab
from psgcnet.data.formats.vector import load_layers
from psgcnet.errors import InputError


def parse(path: Path) -> Any:
    """Return the text, JSON value, XML root, MATLAB variables, array or layers, by the suffix."""
    check_file_size(path)
    return _PARSERS[path.suffix.lower()](path)


def read_text(path: Path) -> str:
    """Decode a Unicode file. Invalid bytes are replaced, which affects names but not numbers."""
    with _convert_parser_errors(path, "text"):
        content = path.read_bytes()
    return content.decode(json.detect_encoding(content), errors="replace")


def parse_yaml(path: Path) -> Any:
    import yaml

    text = read_text(path)
    with _convert_parser_errors(path, "YAML"):
        return yaml.safe_load(text)


def _parse_json(path: Path) -> Any:
    with _convert_parser_errors(path, "JSON"):
        return json.loads(path.read_bytes(), strict=False)


def _parse_xml(path: Path) -> Any:
    from defusedxml import ElementTree

    with _convert_parser_errors(path, "XML without entities"):
        return ElementTree.fromstring(path.read_bytes().lstrip())


def _parse_npy(path: Path) -> Any:
    # A memory map cannot hold pickled objects, and allocates nothing for a corrupt shape.
    with _convert_parser_errors(path, "an array of numbers"):
        return np.lib.format.open_memmap(path, mode="r")


@contextmanager
def _convert_parser_errors(path: Path, description: str) -> Iterator[None]:
    """Convert any exception to InputError. Wrap only the library call, so that bugs propagate.

    NumPy and PyYAML raise arbitrary built-in exceptions for corrupt input.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, RecursionError):
            details = "nested too deeply"
        else:
            details = " ".join(str(error)[:100].split())
        cause = f"cannot be read as {description} ({details})"
        raise InputError(cause, "save it again", path=path) from error


_PARSERS: dict[str, Callable[[Path], Any]] = {
    ".csv": read_text,
    ".tsv": read_text,
    ".txt": read_text,
    ".json": _parse_json,
    ".geojson": _parse_json,
    ".pnt": _parse_json,
    ".xml": _parse_xml,
    ".mat": load_matlab,
    ".shp": load_layers,
    ".gpkg": load_layers,
    ".npy": _parse_npy,
}
