"""Reading the color bands of a rasterio dataset, and which of its pixels are valid."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_COLOR_NAMES = ("red", "green", "blue")
_FLOAT_NODATA_TOLERANCE = 1e-6  # relative; files store nodata as rounded text


def has_palette(dataset: Any) -> bool:
    return bool(dataset.colorinterp[0].name == "palette")


def read_bands(
    dataset: Any, window: Any, shape: tuple[int, int], resampling: str = "average"
) -> tuple[NDArray, NDArray[np.bool_] | None]:
    """Return the (H, W, 1 or 3) values of `window`, and its validity mask if there is one.

    GDAL's own mask has one source only, and is an alpha band only in 2 or 4 integer bands. Here a
    pixel must be valid in all of them: alpha bands, nodata, a mask band and the palette.
    """
    from rasterio.enums import MaskFlags, Resampling

    names = [band.name for band in dataset.colorinterp]
    bands = _select_color_bands(names)
    method = Resampling.nearest if has_palette(dataset) else Resampling[resampling]
    values = dataset.read(bands, window=window, out_shape=shape, resampling=method)
    values = np.moveaxis(values, 0, 2)

    masks = [
        dataset.read(band, window=window, out_shape=shape) > 0
        for band, name in enumerate(names, 1)
        if name == "alpha" and band not in bands
    ]
    if dataset.mask_flag_enums[bands[0] - 1] == [MaskFlags.per_dataset]:
        masks.append(dataset.read_masks(bands[0], window=window, out_shape=shape) > 0)
    nodata_values = [dataset.nodatavals[band - 1] for band in bands]
    if None not in nodata_values:
        masks.append(~_is_nodata(values, nodata_values))
    if values.dtype.kind == "f":
        masks.append(np.isfinite(values).all(2))
    if has_palette(dataset):
        palette = np.array(list(dataset.colormap(1).values()), np.uint8)
        rgba = palette.take(values[..., 0], axis=0, mode="clip")
        values = rgba[..., :3]
        masks.append(rgba[..., 3] > 0)
    return values, np.logical_and.reduce(masks) if masks else None


def _select_color_bands(names: list[str]) -> list[int]:
    """Return the bands tagged red, green and blue; else the first three; else the first."""
    if set(_COLOR_NAMES) <= set(names):
        return [names.index(name) + 1 for name in _COLOR_NAMES]
    bands = [band for band, name in enumerate(names, 1) if name != "alpha"] or [1]
    return bands[:3] if len(bands) >= 3 else bands[:1]


def _is_nodata(values: NDArray, nodata_values: list[float]) -> NDArray[np.bool_]:
    """Return where every band has its nodata value."""
    is_nodata = np.ones(values.shape[:2], bool)
    for band, nodata in zip(np.moveaxis(values, 2, 0), nodata_values, strict=True):
        if values.dtype.kind == "f":
            is_nodata &= np.isclose(band, np.float64(nodata), _FLOAT_NODATA_TOLERANCE, atol=0)
        else:
            is_nodata &= band == (int(nodata) if nodata.is_integer() else nodata)
    return is_nodata
