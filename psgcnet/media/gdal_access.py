"""Opening rasters with GDAL, such that no file can make it reach the network or run code.

GDAL opens overviews, masks and a mosaic's tiles with whichever driver recognizes them, and some
drivers connect to servers. So every file that a raster refers to is checked before it is read.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from psgcnet.errors import InputError, summarize_exception
from psgcnet.extras import import_optional
from psgcnet.media.sidecars import find_sidecars

DRIVERS_BY_SUFFIX = {
    ".tif": "GTiff",
    ".tiff": "GTiff",
    ".jp2": "JP2OpenJPEG",
    ".j2k": "JP2OpenJPEG",
    ".jpf": "JP2OpenJPEG",
    ".jpx": "JP2OpenJPEG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".png": "PNG",
    ".bmp": "BMP",
    ".webp": "WEBP",
}

_FORMAT_NAMES = {"GTiff": "TIFF", "JP2OpenJPEG": "JPEG 2000"}
_ERDAS_SIGNATURE = b"EHFA_HEADER_TAG"
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 256 << 20,
    # GDAL then looks for the names that `find_sidecars` does, and not in any mixed case.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "VRT_NUM_THREADS": "1",  # these options are thread-local
}
_WARNING_FILTER_LOCK = threading.Lock()


@contextmanager
def use_gdal(path: Path) -> Iterator[None]:
    """Enter a GDAL environment, and convert its I/O errors to InputError."""
    purpose = "JPEG 2000, a VRT, a georeferenced image, or a large, high-bit-depth or damaged TIFF"
    rasterio = import_optional("geo", purpose)
    try:
        with rasterio.Env(**_GDAL_OPTIONS):
            yield
    except rasterio.errors.RasterioIOError as error:
        driver = DRIVERS_BY_SUFFIX.get(path.suffix.lower())
        if driver is None:
            cause = f"cannot be read ({summarize_exception(error.__cause__ or error)})"
        else:
            cause = f"is truncated or not a {_FORMAT_NAMES.get(driver, driver)} file"
        raise InputError(cause, "copy it again", path=path) from error


def open_dataset(path: Path, driver: str | None = None) -> Any:
    """Open an image file, inside `use_gdal`. The default `driver` is that of the suffix."""
    _check_sidecars(path)
    dataset = open_unchecked(path.absolute(), driver or DRIVERS_BY_SUFFIX[path.suffix.lower()])
    if dataset.tags(ns="OVERVIEWS"):
        dataset.close()
        raise InputError(
            "its metadata or its .aux.xml file refers to an OVERVIEW_FILE, which could be remote",
            "remove that item",
            path=path,
        )
    return dataset


def open_unchecked(source: Path | str, driver: str) -> Any:
    import rasterio

    category = rasterio.errors.NotGeoreferencedWarning
    with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore", category=category):
        return rasterio.open(source, driver=driver)


def _check_sidecars(path: Path) -> None:
    from rasterio.errors import RasterioIOError

    for sidecar_path in find_sidecars(path, (".ovr", ".msk")):
        try:
            open_dataset(sidecar_path, "GTiff").close()
        except RasterioIOError as error:
            raise _create_sidecar_error(path, sidecar_path, "a TIFF") from error

    # GDAL opens an .aux file that starts with the signature. With the terminating zero, no driver
    # of a text format recognizes it.
    for base_path in (path, path.with_suffix("")):
        for sidecar_path in find_sidecars(base_path, [".aux"]):
            with sidecar_path.open("rb") as file:
                signature, terminator = file.read(len(_ERDAS_SIGNATURE)), file.read(1)
            if signature.upper() == _ERDAS_SIGNATURE and terminator != b"\0":
                raise _create_sidecar_error(path, sidecar_path, "an ERDAS file")


def _create_sidecar_error(path: Path, sidecar_path: Path, expected: str) -> InputError:
    cause = f"its sidecar file {sidecar_path.name} is not {expected}"
    return InputError(cause, "delete that file, or build it again", path=path)
