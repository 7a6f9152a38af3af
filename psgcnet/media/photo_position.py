"""Where a photo was taken, and the ground that it shows, from its EXIF and XMP metadata."""

import math
import re
from typing import Any, NamedTuple

from PIL import ExifTags

from psgcnet.media.images import ImageFile, read_metadata

# Without metadata: the usual legal ceiling for drones in meters, and their widest common lens.
_DEFAULT_HEIGHT, _DEFAULT_FOCAL_LENGTH = 120, 24
_FULL_FRAME_DIAGONAL = 43.27  # mm


class PhotoPosition(NamedTuple):
    longitude: float
    latitude: float
    extent: tuple[float, float]  # the width and height on the ground in meters, looking down
    heading: float | None  # of the image's top edge, in degrees clockwise from north


def read_photo_position(image: ImageFile) -> PhotoPosition | None:
    """Return None if the photo has no valid GPS position."""
    gps_tags, camera_tags, xmp = read_metadata(image)
    gps = ExifTags.GPS
    try:
        longitude = _convert_to_degrees(gps_tags[gps.GPSLongitude], gps_tags[gps.GPSLongitudeRef])
        latitude = _convert_to_degrees(gps_tags[gps.GPSLatitude], gps_tags[gps.GPSLatitudeRef])
        focal_length = float(camera_tags.get(ExifTags.Base.FocalLengthIn35mmFilm, 0))
    except (KeyError, TypeError, ValueError):
        return None
    # A receiver without a fix writes zeros.
    if not (abs(longitude) <= 180 and abs(latitude) <= 90) or longitude == latitude == 0:
        return None

    height = _find_xmp_number(xmp, b"RelativeAltitude|AboveGroundAltitude")
    if height is None or height <= 0:
        height = _DEFAULT_HEIGHT
    if not 0 < focal_length < math.inf:
        focal_length = _DEFAULT_FOCAL_LENGTH
    pixel_size = height * _FULL_FRAME_DIAGONAL / focal_length / math.hypot(*image.size)
    extent = (image.size[0] * pixel_size, image.size[1] * pixel_size)
    return PhotoPosition(longitude, latitude, extent, _find_xmp_number(xmp, b"GimbalYawDegree"))


def _convert_to_degrees(value: Any, hemisphere: str) -> float:
    degrees, minutes, seconds = map(float, value)
    magnitude = degrees + minutes / 60 + seconds / 3600
    return -magnitude if hemisphere in ("S", "W") else magnitude


def _find_xmp_number(xmp: bytes, names: bytes) -> float | None:
    match = re.search(rb'(?:%s)(?:="|>)([-+]?\d{1,6}(?:\.\d+)?)["<]' % names, xmp)
    return float(match[1]) if match else None
