"""VRT mosaics, restricted to local image files.

A VRT can also name URLs, Python functions and raw files. GDAL never reads the user's text: it gets
a copy that has only known elements, and in which each tile has an absolute path and a driver.
"""

from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, tostring

from defusedxml import DefusedXmlException, ElementTree

from psgcnet.errors import InputError
from psgcnet.media.gdal_access import DRIVERS_BY_SUFFIX, open_dataset, use_gdal
from psgcnet.urls import is_url, redact_credentials

_SOURCE_ELEMENTS = ("SimpleSource", "ComplexSource", "AveragedSource")
_ALLOWED_ELEMENTS = {
    *_SOURCE_ELEMENTS,
    *("SRS", "GeoTransform", "VRTRasterBand", "MaskBand"),
    *("ColorInterp", "ColorTable", "Entry", "NoDataValue", "HideNoDataValue"),
    *("SourceFilename", "SourceBand", "SourceProperties", "SrcRect", "DstRect"),
    *("NODATA", "UseMaskBand", "ColorTableComponent", "LUT", "ScaleOffset", "ScaleRatio"),
    *("Exponent", "SrcMin", "SrcMax", "DstMin", "DstMax", "Clip"),
}
# These do not change the pixels, and are removed.
_IGNORED_ELEMENTS = {
    *("Metadata", "Description", "Histograms", "CategoryNames", "GDALRasterAttributeTable"),
    *("UnitType", "Offset", "Scale", "GCPList", "Overview", "OverviewList", "OpenOptions"),
}
# GDAL reads an attribute like a child element of the same name, so the others are removed.
_ALLOWED_ATTRIBUTES = {
    *("rasterXSize", "rasterYSize", "dataAxisToSRSAxisMapping", "dataType", "band", "resampling"),
    *("RasterXSize", "RasterYSize", "DataType", "BlockXSize", "BlockYSize"),
    *("xOff", "yOff", "xSize", "ySize", "c1", "c2", "c3", "c4", "relativeToVRT"),
}
_REMEDY = "build it with gdalbuildvrt from local images, or convert it with gdal_translate"


class Mosaic(NamedTuple):
    xml: str  # safe to pass to GDAL
    tile_paths: tuple[Path, ...]


def read_vrt(path: Path) -> Mosaic:
    try:
        root = ElementTree.parse(path).getroot()
    except (ParseError, DefusedXmlException) as error:
        raise InputError(f"is not a VRT file ({error})", "copy it again", path=path) from error
    if root.tag != "VRTDataset":
        raise InputError(f"is a <{root.tag}>, not a <VRTDataset>", _REMEDY, path=path)

    for element in root.iter():
        _restrict_element(element, path)
    tile_paths: dict[Path, None] = {}  # an ordered set
    for element in root.iter("SourceFilename"):
        tile_path = _resolve_tile_path(element, path)
        tile_paths[tile_path] = None
        element.attrib.clear()
        element.text = f"vrt://{tile_path}?if={DRIVERS_BY_SUFFIX[tile_path.suffix.lower()]}"
    for tile_path in tile_paths:
        with use_gdal(tile_path):
            open_dataset(tile_path).close()
    return Mosaic(tostring(root, encoding="unicode"), tuple(tile_paths))


def _restrict_element(element: Element, path: Path) -> None:
    subclass = element.get("subClass", "VRTSourcedRasterBand")
    if subclass != "VRTSourcedRasterBand":
        raise InputError(f"has the unsupported subClass {subclass}", _REMEDY, path=path)
    element.attrib = {key: value for key, value in element.items() if key in _ALLOWED_ATTRIBUTES}
    element[:] = [child for child in element if child.tag not in _IGNORED_ELEMENTS]
    for child in element:
        if child.tag not in _ALLOWED_ELEMENTS:
            raise InputError(f"has the unsupported element <{child.tag}>", _REMEDY, path=path)


def _resolve_tile_path(element: Element, path: Path) -> Path:
    name = (element.text or "").strip()
    tile_path = Path(name)
    if element.get("relativeToVRT") == "1":
        tile_path = path.resolve().parent / tile_path
    tile_path = tile_path.absolute()

    # Two leading separators start a Windows network path, and "?" would start GDAL's options.
    is_remote = is_url(name) or name.replace("\\", "/").startswith(("//", "/vsi"))
    if is_remote or "?" in str(tile_path) or tile_path.suffix.lower() not in DRIVERS_BY_SUFFIX:
        cause = f"its tile {redact_credentials(name)} is not a local image file"
        raise InputError(cause, _REMEDY, path=path)
    if not tile_path.is_file():
        raise InputError(f"its tile {tile_path} does not exist", "restore that file", path=path)
    return tile_path
