"""Opening image files, PIL images and arrays, for both training and inference."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from psgcnet.errors import InputError, MissingFileError, ParameterError, summarize_exception
from psgcnet.extras import import_optional
from psgcnet.media import pillow_pixels
from psgcnet.media.gdal_access import DRIVERS_BY_SUFFIX
from psgcnet.media.pillow_pixels import HIGH_BIT_DEPTH_MODES, Samples, convert_to_patch
from psgcnet.media.pixels import Patch, RegionReader, Size
from psgcnet.media.rasters import VRT_SUFFIX, Raster
from psgcnet.media.sidecars import has_raster_sidecars, list_sidecars
from psgcnet.media.tiff_pages import read_tiff_layout

TIFF_SUFFIXES = (".tif", ".tiff")
_GDAL_ONLY_SUFFIXES = (".jp2", ".j2k", ".jpf", ".jpx", VRT_SUFFIX)
MOSAIC_SUFFIXES = (*TIFF_SUFFIXES, *_GDAL_ONLY_SUFFIXES)  # the formats with random access
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp"),
    *(".avif", ".heic", ".heif", ".hif"),
    *MOSAIC_SUFFIXES,
}
MAX_DECODED_PIXELS = 500_000_000
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

Source = str | os.PathLike[str] | Image.Image | NDArray[np.uint8]

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "AVIF")
_MULTI_FRAME_FORMATS = ("PNG", "WEBP", "AVIF", "HEIF")  # an MPO's other frames are previews
# The AVIF and HEIF decoders raise RuntimeError and EOFError.
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, RuntimeError, EOFError)
_GEOTIFF_TAGS = {33550, 34264, 34735, 42113}  # pixel scale, transform, CRS, nodata
_ALPHA_SAMPLE_TYPES = {1, 2}  # in the ExtraSamples tag: premultiplied, straight
_COLOR_16_BIT_MODE = "RGB;16"  # not one of Pillow's
_MAX_PLAIN_TIFF_PIXELS = 64_000_000
_END_MARKERS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # JPEG, PNG


class ImageSource(Protocol):
    """An image whose header has been read, and whose pixels are decoded on demand."""

    @property
    def size(self) -> Size:
        """Width and height after EXIF transposition."""

    @property
    def orientation(self) -> int:
        """The EXIF orientation of the stored pixels."""

    @property
    def ground_resolution(self) -> tuple[float, float] | None:
        """The ground sample distance (GSD) along x and y, in meters per pixel."""

    @property
    def white_level(self) -> float | None:
        """The value that maps to 255; None for 8-bit data."""

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        """Decode with enough resolution for `scale`. `white_level` is that of the model."""

    def verify(self) -> None:
        """Raise InputError if the file is truncated, reading as little of it as possible."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def list_skipped_parts(image: ImageSource) -> list[str]:
    """Name the pages or frames of a file that `decode` omits, such as "pages 2 to 5"."""
    if not isinstance(image, ImageFile | Raster):
        return []
    if image.format == "TIFF":
        unit, count = "page", read_tiff_layout(image.path).page_count
    elif isinstance(image, ImageFile) and image.format in _MULTI_FRAME_FORMATS:
        with _open_with_pillow(image.path) as opened:
            unit, count = "frame", getattr(opened, "n_frames", 1)
    else:
        return []
    if count == 1:
        return []
    return [f"{unit} 2" if count == 2 else f"{unit}s 2 to {count}"]


def read_metadata(image: "ImageFile") -> tuple[dict[int, Any], dict[int, Any], bytes]:
    """Return the EXIF tags of the GPS receiver and of the camera, and the XMP packet."""
    with _open_with_pillow(image.path) as opened:
        exif = Image.Image.getexif(opened)
        xmp = opened.info.get("xmp") or b""
        return exif.get_ifd(ExifTags.IFD.GPSInfo), exif.get_ifd(ExifTags.IFD.Exif), xmp


def list_dependencies(path: Path) -> list[Path]:
    """Return the other files that the image at `path` is read from: sidecars and a VRT's tiles."""
    if path.suffix.lower() != VRT_SUFFIX:
        return list_sidecars(path)
    from psgcnet.media.vrt import read_vrt

    tile_paths = read_vrt(path).tile_paths
    return [*tile_paths, *(sidecar for tile in tile_paths for sidecar in list_sidecars(tile))]


def open_image(source: Source | ImageSource) -> ImageSource:
    """Open a file, a PIL image or an H x W x 3 uint8 RGB array. An open image passes through."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3 or not source.size:
            raise ParameterError(
                f"an array must be H x W x 3 uint8 RGB, got {source.dtype} of shape {source.shape}"
            )
        return _ArrayImage(source)
    if isinstance(source, Image.Image):
        return _PillowImage(ImageOps.exif_transpose(source))
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, bytes) or not hasattr(source, "decode"):
            raise TypeError(f"expected a path, a PIL image or an array, got {type(source)}")
        return source

    path = Path(source)
    if not path.is_file():
        raise MissingFileError("no such file", "check the path", path=path)
    if _requires_gdal(path):
        return Raster.open(path)
    with _open_with_pillow(path) as image:
        width, height = image.size
        # The base method reads only the header. PNG's override would decode the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        # Pillow's TIFF plugin already reports the transposed size.
        if orientation in TRANSPOSING_ORIENTATIONS and image.format != "TIFF":
            width, height = height, width
        mode = _COLOR_16_BIT_MODE if pillow_pixels.is_16_bit_color_png(image) else image.mode
        return ImageFile(path, (width, height), orientation, image.format, mode)


@dataclass(frozen=True)
class ImageFile:
    """An image file that is decoded whole."""

    path: Path
    size: Size
    orientation: int
    format: str | None  # Pillow's names
    mode: str
    ground_resolution = None

    @property
    def is_plain_jpeg(self) -> bool:
        """Whether a bare JPEG decoder gives the final RGB pixels."""
        return self.format in ("JPEG", "MPO") and self.mode == "RGB" and self.orientation == 1

    @property
    def is_high_bit_depth(self) -> bool:
        return self.mode in (*HIGH_BIT_DEPTH_MODES, _COLOR_16_BIT_MODE)

    @cached_property
    def white_level(self) -> float | None:
        return self._read_samples().estimate_white_level() if self.is_high_bit_depth else None

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        if self.is_high_bit_depth:
            patch = self._read_samples().convert_to_patch(white_level)
            return RegionReader.from_patch(patch, self.size)
        if self.is_plain_jpeg and scale > 0.5:
            # simplejpeg gives Pillow's pixels without holding the GIL, so it scales over cores.
            # It rejects every irregular file; Pillow then decides whether that one is readable.
            with suppress(ValueError, OSError):
                rgb = simplejpeg.decode_jpeg(self.path.read_bytes())
                return RegionReader.from_patch(Patch(rgb), self.size)
        with _open_with_pillow(self.path) as image:
            if scale <= 0.5:  # libjpeg can decode at 1/2, 1/4 or 1/8 of the size
                image.draft(None, (int(image.width * scale) + 1, int(image.height * scale) + 1))
            if self.orientation != 1:
                ImageOps.exif_transpose(image, in_place=True)
            return RegionReader.from_patch(convert_to_patch(image, white_level), self.size)

    def verify(self) -> None:
        with self.path.open("rb") as file:
            file.seek(max(self.path.stat().st_size - 8, 0))
            has_end_marker = file.read().endswith(_END_MARKERS)
        if not has_end_marker:
            self.decode(1 / 8)

    def _read_samples(self) -> Samples:
        with _open_with_pillow(self.path) as image:
            if self.mode == _COLOR_16_BIT_MODE:
                with Image.open(self.path, formats=["PNG"]) as second_image:
                    return pillow_pixels.read_16_bit_png_samples(
                        image, second_image, self.orientation
                    )
            if self.orientation != 1:
                ImageOps.exif_transpose(image, in_place=True)
            return pillow_pixels.read_gray_samples(image)


class InMemoryImage:
    """Base of the image sources that have no file, and so no file metadata."""

    orientation = 1
    ground_resolution = None
    white_level = None

    def verify(self) -> None:
        """There is no file that could be truncated."""


@dataclass(frozen=True)
class _ArrayImage(InMemoryImage):
    rgb: NDArray[np.uint8]

    @property
    def size(self) -> Size:
        return self.rgb.shape[1], self.rgb.shape[0]

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        return RegionReader.from_patch(Patch(self.rgb), self.size)


@dataclass(frozen=True)
class _PillowImage(InMemoryImage):
    image: Image.Image

    @property
    def size(self) -> Size:
        return self.image.size

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        return RegionReader.from_patch(convert_to_patch(self.image, white_level), self.size)


class _PillowLimitSuspension:
    """Disables Pillow's global pixel limit while any thread is inside, then restores it.

    That limit is below the size of survey cameras' images. MAX_DECODED_PIXELS replaces it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._saved_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                self._saved_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._depth += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                Image.MAX_IMAGE_PIXELS = self._saved_limit


_PILLOW_LIMIT_SUSPENSION = _PillowLimitSuspension()


def _requires_gdal(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _GDAL_ONLY_SUFFIXES or (suffix in TIFF_SUFFIXES and not _is_plain_tiff(path)):
        return True
    return suffix in DRIVERS_BY_SUFFIX and has_raster_sidecars(path)


def _is_plain_tiff(path: Path) -> bool:
    """Return whether Pillow reads this TIFF without loss, so that rasterio is not required."""
    try:
        with _PILLOW_LIMIT_SUSPENSION, Image.open(path, formats=["TIFF"]) as image:
            tags = image.getexif()
            bit_depth = np.max(tags.get(ExifTags.Base.BitsPerSample, 1))
            band_count = tags.get(ExifTags.Base.SamplesPerPixel, 1)
            extra_samples = np.ravel(tags.get(ExifTags.Base.ExtraSamples, ())).tolist()
            return bool(
                image.width * image.height <= _MAX_PLAIN_TIFF_PIXELS
                and _GEOTIFF_TAGS.isdisjoint(tags)
                and (bit_depth <= 8 or image.mode in HIGH_BIT_DEPTH_MODES)
                and (band_count < 3 or len(image.getbands()) >= 3)
                and (_ALPHA_SAMPLE_TYPES.isdisjoint(extra_samples) or image.has_transparency_data)
                and not read_tiff_layout(path).has_mask
            )
    except (OSError, SyntaxError, ValueError):
        return False


def _identify_image(path: Path) -> Image.Image:
    try:
        return Image.open(path, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        with path.open("rb") as file:
            if file.read(8)[4:] != b"ftyp":
                raise
    # Registering the plugin would change Image.open for the whole process.
    return import_optional("heif", "a HEIC image").HeifImageFile(path)


@contextmanager
def _open_with_pillow(path: Path) -> Iterator[Image.Image]:
    try:
        with _PILLOW_LIMIT_SUSPENSION, _identify_image(path) as image:
            width, height = image.size
            if width * height <= MAX_DECODED_PIXELS:
                yield image
                return
    except _PILLOW_ERRORS as error:
        is_unidentified = isinstance(error, Image.UnidentifiedImageError)
        cause = "not an image" if is_unidentified else summarize_exception(error)
        raise InputError(
            f"cannot be read ({cause})", "copy it again, or save it as JPEG, PNG or TIFF", path=path
        ) from error
    raise InputError(
        f"has over {MAX_DECODED_PIXELS:,} pixels ({width}x{height})",
        "save it as a TIFF, which is read in windows",
        path=path,
    )
