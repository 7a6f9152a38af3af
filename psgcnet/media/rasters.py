"""Georeferenced, large or high-bit-depth images and VRT mosaics, read in windows with rasterio."""

import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from psgcnet.errors import InputError, summarize_exception
from psgcnet.media.gdal_access import open_dataset, open_unchecked, use_gdal
from psgcnet.media.pixels import (
    Patch,
    RegionReader,
    Size,
    convert_to_rgb,
    estimate_white_level,
    select_white_level,
)
from psgcnet.media.raster_bands import has_palette, read_bands
from psgcnet.media.sidecars import find_projection_files, warn_of_missing_crs

LONGITUDE_LATITUDE = "OGC:CRS84"
MAX_RASTER_PIXELS = 50_000_000_000
VRT_SUFFIX = ".vrt"

_MAX_IN_MEMORY_PIXELS = 16_000_000
_STATISTICS_SIDE = 1024  # of the grid of pixels from which the white level is estimated
_OPEN_FILE_BYTES = 16 << 20  # the memory that caches charge for an open file, so few stay open
_EARTH_CENTERED_CRS = "EPSG:4978"
_PLACEHOLDER_TRANSFORMS = ((1, 0, 0, 0, 1, 0), (1, 0, 0, 0, -1, 0))  # they map pixels to pixels


@dataclass(frozen=True)
class Raster:
    """An `ImageSource` with an optional coordinate reference system (CRS)."""

    path: Path
    size: Size
    is_high_bit_depth: bool
    crs: Any  # None unless the file has both a CRS and a transform
    transform: Any  # affine, from pixels to map coordinates
    format: str = "TIFF"  # otherwise the name of GDAL's driver
    vrt_xml: str | None = field(default=None, repr=False)
    orientation = 1

    @classmethod
    def open(cls, path: Path) -> Self:
        vrt_xml = None
        if path.suffix.lower() == VRT_SUFFIX:
            from psgcnet.media.vrt import read_vrt

            vrt_xml = read_vrt(path).xml
        with use_gdal(path), _open_dataset(path, vrt_xml) as dataset:
            size = (dataset.width, dataset.height)
            if size[0] * size[1] > MAX_RASTER_PIXELS:
                raise InputError(
                    f"has over {MAX_RASTER_PIXELS:,} pixels ({size[0]}x{size[1]})",
                    "split it into several files",
                    path=path,
                )
            dtype = dataset.dtypes[0]
            if dtype.startswith("complex"):
                raise InputError(f"has the data type {dtype}", "save its amplitude", path=path)
            is_high_bit_depth = dtype != "uint8" and not has_palette(dataset)
            crs = _read_crs(dataset, path)
            format = "TIFF" if dataset.driver == "GTiff" else dataset.driver
            return cls(path, size, is_high_bit_depth, crs, dataset.transform, format, vrt_xml)

    @cached_property
    def ground_resolution(self) -> tuple[float, float] | None:
        """Measured on the ellipsoid at the center, so it is independent of the projection."""
        if not self.crs or not (self.crs.is_geographic or self.crs.is_projected):
            return None
        # rasterio has no public name for the base class of GDAL's errors.
        from rasterio._err import CPLE_BaseError
        from rasterio.warp import transform

        x, y = np.divide(self.size, 2)[:, None] + [[0, 1, 0], [0, 0, 1]]
        map_x, map_y = _apply_affine(self.transform, x, y)
        positions = np.full((3, 3), np.nan)
        with use_gdal(self.path), suppress(CPLE_BaseError):
            positions = np.array(
                transform(self.crs, _EARTH_CENTERED_CRS, map_x, map_y, [0, 0, 0])
            ).T
        if not np.isfinite(positions).all():
            cause = f"its center ({map_x[0]:.8g}, {map_y[0]:.8g}) is not on the earth in its CRS"
            raise InputError(cause, "assign it the correct CRS", path=self.path)
        step_x, step_y = np.linalg.norm(positions[1:] - positions[0], axis=1).tolist()
        return step_x, step_y

    @cached_property
    def white_level(self) -> float | None:
        if not self.is_high_bit_depth:
            return None
        shape = (min(self.size[1], _STATISTICS_SIDE), min(self.size[0], _STATISTICS_SIDE))
        with use_gdal(self.path), _open_dataset(self.path, self.vrt_xml) as dataset:
            return estimate_white_level(*read_bands(dataset, None, shape, resampling="nearest"))

    def to_pixels(self, points: NDArray[np.float64], crs: str) -> NDArray[np.float64]:
        """Convert (N, 2) map coordinates in `crs` to pixels."""
        from rasterio.warp import transform

        with use_gdal(self.path):
            x, y = np.array(transform(crs, self.crs, *points.T))
        return np.stack(_apply_affine(~self.transform, x, y), 1)

    def to_map(self, points: NDArray[np.float64], crs: Any) -> NDArray[np.float64]:
        """Convert (N, 2) pixels to map coordinates in `crs`."""
        from rasterio.warp import transform

        return np.transpose(transform(self.crs, crs, *_apply_affine(self.transform, *points.T)))

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        from rasterio.windows import Window

        decimation = max(int(1 / scale), 1)
        decoded_size = (-(-self.size[0] // decimation), -(-self.size[1] // decimation))
        step_x, step_y = np.divide(self.size, decoded_size)
        if self.white_level is not None:
            white_level = select_white_level(self.white_level, white_level)

        # The dataset stays open, so that GDAL's cache serves strips that several windows share.
        with use_gdal(self.path):
            dataset = _open_dataset(self.path, self.vrt_xml)
        lock = threading.Lock()

        def read_window(left: int, top: int, right: int, bottom: int) -> Patch:
            width, height = right - left, bottom - top
            window = Window(left * step_x, top * step_y, width * step_x, height * step_y)
            with lock, use_gdal(self.path):
                values, valid = read_bands(dataset, window, (height, width))
            return Patch(convert_to_rgb(values, white_level), valid)

        if decoded_size[0] * decoded_size[1] <= _MAX_IN_MEMORY_PIXELS:
            with closing(dataset):
                return RegionReader.from_patch(read_window(0, 0, *decoded_size), self.size)
        return RegionReader(self.size, decoded_size, read_window, _OPEN_FILE_BYTES)

    def verify(self) -> None:
        width, height = self.size
        with use_gdal(self.path), _open_dataset(self.path, self.vrt_xml) as dataset:
            dataset.read(window=((height - 1, height), (width - 1, width)))


def get_georeferenced_raster(image: object) -> Raster | None:
    """Return `image` if it has a position on the earth."""
    return image if isinstance(image, Raster) and image.ground_resolution else None


def _apply_affine(affine: Any, x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    return affine.a * x + affine.b * y + affine.c, affine.d * x + affine.e * y + affine.f


def _open_dataset(path: Path, vrt_xml: str | None) -> Any:
    return open_dataset(path) if vrt_xml is None else open_unchecked(vrt_xml, "VRT")


def _read_crs(dataset: Any, path: Path) -> Any:
    """Return the CRS from the file, its .aux.xml or its .prj; or None if it has no transform."""
    from rasterio.crs import CRS
    from rasterio.errors import CRSError

    if dataset.transform.is_degenerate or dataset.transform[:6] in _PLACEHOLDER_TRANSFORMS:
        return None
    if dataset.crs:
        return dataset.crs
    for projection_path in find_projection_files(path):
        try:
            return CRS.from_wkt(projection_path.read_text("utf-8-sig", "replace"))
        except CRSError as error:
            cause = f"{projection_path.name} is not a CRS in WKT ({summarize_exception(error)})"
            raise InputError(cause, "export that file again, or delete it", path=path) from error
    warn_of_missing_crs(path.parent)
    return None
