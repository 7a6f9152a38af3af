"""The size limits of a label file, which are checked before memory is allocated for its content."""

from functools import partial
from pathlib import Path

from psgcnet.errors import InputError

MAX_FILE_BYTES = 1 << 30
MAX_POINTS = 20_000_000  # per file

_REMEDY = "split it into several files"
_CHUNK_BYTES = 1 << 20
_MAX_HEADER_ENTRIES = 100  # lines, objects or tags that are not points

# Each point needs at least one of these bytes, so their counts bound the parser's allocations.
_LINES = ("lines", (b"\n", b"\r"))
_JSON_VALUES = ("objects or arrays", (b"{", b"["))
_ENTRY_MARKERS_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _LINES),
    **dict.fromkeys((".json", ".geojson", ".pnt"), _JSON_VALUES),
    ".xml": ("tags or vertices", (b"<", b";")),
}


def check_file_size(path: Path) -> None:
    byte_count = path.stat().st_size
    if byte_count > MAX_FILE_BYTES:
        cause = f"is over {MAX_FILE_BYTES >> 20} MB ({byte_count:,} bytes)"
        raise InputError(cause, _REMEDY, path=path)
    if byte_count <= MAX_POINTS or path.suffix.lower() not in _ENTRY_MARKERS_BY_SUFFIX:
        return

    description, markers = _ENTRY_MARKERS_BY_SUFFIX[path.suffix.lower()]
    counts = dict.fromkeys(markers, 0)
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            for marker in markers:
                counts[marker] += chunk.count(marker)
    entry_count = max(counts.values())
    if entry_count > MAX_POINTS + _MAX_HEADER_ENTRIES:
        cause = f"has over {MAX_POINTS:,} points ({entry_count:,} {description})"
        raise InputError(cause, _REMEDY, path=path)


def check_point_count(point_count: int, path: Path | None = None) -> None:
    if point_count > MAX_POINTS:
        raise InputError(f"has over {MAX_POINTS:,} points ({point_count:,})", _REMEDY, path=path)
