"""Writers for density maps and CSV tables."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgcnet.atomic import atomic_write
from psgcnet.inference.result import Result
from psgcnet.media.images import ImageSource
from psgcnet.media.rasters import get_georeferenced_raster

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def save_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def get_density_suffix(image: ImageSource) -> str:
    return ".density.tif" if get_georeferenced_raster(image) else ".density.npy"


def get_saved_density(result: Result) -> NDArray[np.float32]:
    """Return (rows, columns) for one class, and (classes, rows, columns) for several."""
    return result.density if len(result.class_names) == 1 else result.class_density


def save_density(path: Path, image: ImageSource, result: Result) -> None:
    """Write a GeoTIFF for a georeferenced image, and a NumPy array for any other."""
    raster = get_georeferenced_raster(image)
    if raster is None:
        np.save(path, get_saved_density(result))
    else:
        import rasterio

        transform = raster.transform @ rasterio.Affine.scale(*result.cell)
        bands, names = result.class_density, result.class_names
        path.write_bytes(encode_geotiff(bands, raster.crs, transform, names))


def encode_geotiff(
    bands: NDArray, crs: Any, transform: Any, names: Sequence[str] | None = None
) -> bytes:
    """Encode (bands, H, W) in memory, because GDAL reports a full disk only in its log."""
    import rasterio

    band_count, height, width = bands.shape
    with rasterio.MemoryFile() as memory_file:
        with memory_file.open(
            driver="GTiff",
            width=width,
            height=height,
            count=band_count,
            dtype=bands.dtype,
            crs=crs,
            transform=transform,
            compress="deflate",
            tiled=True,
        ) as dataset:
            dataset.write(bands)
            if names:
                dataset.descriptions = names
        return bytes(memory_file.getbuffer())


@contextmanager
def write_csv_rows(
    path: Path, columns: Sequence[str]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Write the header, and yield write_row(record), which writes the record's `columns`.

    The file is line-buffered, so that it can be followed. Excel needs the byte order mark.
    """
    with path.open("w", buffering=1, encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)

        def write_row(record: Mapping[str, Any]) -> None:
            writer.writerow(_format_cell(record.get(column)) for column in columns)

        yield write_row


def escape_formula(text: str) -> str:
    """Prefix text that a spreadsheet would evaluate with an apostrophe."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    return round(value, 3) if isinstance(value, float) else value
