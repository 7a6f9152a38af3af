"""Directory traversal and file name comparison."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

_IGNORED_PREFIXES = (".", "~$")
_IGNORED_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")

_CAMERA_RAW_SUFFIXES = ".3fr .arw .cr2 .cr3 .crw .dng .erf .fff .gpr .iiq .mos .mrw .nef .nrw .orf"
_CAMERA_RAW_SUFFIXES += " .pef .raf .raw .rw2 .rwl .sr2 .srf .srw .x3f"
_UNSUPPORTED_SUFFIXES = frozenset(
    f"{_CAMERA_RAW_SUFFIXES}"
    " .apng .exr .gif .insp .jxl .jxr .pbm .pcx .pgm .pnm .ppm .psb .psd .tga .xcf"  # images
    " .bil .bip .bsq .ecw .img .mbtiles .nitf .ntf .sid"  # rasters
    " .czi .lif .nd2 .ndpi .svs .dcm"  # microscopy and medicine
    " .264 .265 .braw .dav .dv .flv .h264 .h265 .hevc .insv .mjpeg .mjpg .mxf .ogv .r3d .rm"
    " .rmvb .y4m".split()
)


def is_unsupported_media(path: Path) -> bool:
    """Return whether the suffix is that of an image or video format that has no reader here."""
    return path.suffix.lower() in _UNSUPPORTED_SUFFIXES


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory` in natural order, skipping hidden and system files."""
    visited = set()
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            directory_names.clear()
            continue
        visited.add(real_path)
        directory_names[:] = _filter_and_sort(directory_names)
        parent_path = Path(parent)
        yield from (parent_path / name for name in _filter_and_sort(file_names))


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores letter case and Unicode normalization form."""
    return unicodedata.normalize("NFC", name).casefold()


def _filter_and_sort(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if not _is_ignored_file(name)), key=_get_natural_key)


def _is_ignored_file(name: str) -> bool:
    return name.startswith(_IGNORED_PREFIXES) or name in _IGNORED_NAMES


def _get_natural_key(name: str) -> list[str | int]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
