"""The files beside an image that hold its georeference, its mask or its overviews."""

import logging
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

# GDAL also writes .aux.xml files that hold only statistics.
_RELEVANT_AUX_ELEMENTS = (b"<SRS", b"<WKT", b"<NoDataValue")

logger = logging.getLogger(__name__)


def find_sidecars(base_path: Path, suffixes: Iterable[str]) -> list[Path]:
    """Return the existing files named `base_path` plus a suffix, in lower or upper case."""
    names = (f"{base_path}{variant}" for suffix in suffixes for variant in (suffix, suffix.upper()))
    return [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113 (faster)


def find_world_files(path: Path) -> list[Path]:
    """For a.jpg, look for a.jgw, a.jpgw and a.wld."""
    suffix = path.suffix.lower()
    return find_sidecars(
        path.with_suffix(""), (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    )


def find_projection_files(path: Path) -> list[Path]:
    return find_sidecars(path.with_suffix(""), [".prj"])


def list_sidecars(path: Path) -> list[Path]:
    """Return the sidecar files that can change the count of the image at `path`."""
    return [
        *find_sidecars(path, (".aux.xml", ".msk", ".ovr")),
        *find_world_files(path),
        *find_projection_files(path),
    ]


def has_raster_sidecars(path: Path) -> bool:
    """Return whether sidecar files give the image a CRS, a nodata value or a mask."""
    for aux_path in find_sidecars(path, [".aux.xml"]):
        content = aux_path.read_bytes()
        if any(element in content for element in _RELEVANT_AUX_ELEMENTS):
            return True
    if find_sidecars(path, [".msk"]):
        return True
    if not find_world_files(path):
        return False
    if find_projection_files(path):
        return True
    warn_of_missing_crs(path.parent)
    return False


@cache  # once for each directory, because tiles come in thousands
def warn_of_missing_crs(directory: Path) -> None:
    logger.warning(
        "%s: an image has map coordinates but no CRS, so its ground resolution is unknown; "
        "put the CRS in a .prj file with the image's name",
        directory,
    )
