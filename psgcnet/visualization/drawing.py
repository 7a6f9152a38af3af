"""Previews of images, with captions and point annotations."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from psgcnet.atomic import atomic_write
from psgcnet.media.pixels import Box, RegionReader

if TYPE_CHECKING:
    from psgcnet.data.records import Sample

PREVIEW_SIDE = 2048
THUMBNAIL_SIDE = 480


def draw_preview(
    decode: Callable[[float], RegionReader], box: Box, max_side: int = PREVIEW_SIDE
) -> Image.Image:
    """Return `box` of decode(scale), at most `max_side` pixels long. Invalid pixels are black."""
    extent = np.subtract(box[2:], box[:2])
    scale = min(max_side / extent.max(), 1.0)
    width, height = np.maximum(np.round(extent * scale), 1).astype(int).tolist()
    rgb, valid = decode(scale).read(box, (width, height))
    if valid is not None:
        rgb = np.where(valid[..., None], rgb, 0)
    return Image.fromarray(rgb)


def draw_sample(sample: "Sample", max_side: int = PREVIEW_SIDE) -> Image.Image:
    """Return the sample's image with a circle around each annotated point."""
    image = draw_preview(sample.image.decode, sample.box, max_side)
    draw_points(image, sample.box, sample.points, "yellow")
    draw_caption(image, f"{len(sample.points):,}")
    return image


def draw_points(image: Image.Image, box: Box, points: NDArray[np.float64], color: str) -> None:
    """Circle `points` in place, on the preview of `box`."""
    left, top, right, _ = box
    scale = image.width / (right - left)
    radius = max(3, max(image.size) // 250)
    draw = ImageDraw.Draw(image)
    for x, y in (points - (left, top)) * scale:
        draw.circle((x, y), radius + 1, outline="black", width=4)
        draw.circle((x, y), radius, outline=color, width=2)


def draw_caption(
    image: Image.Image, text: str, *, line: int = 0, color: str | tuple[int, ...] = "white"
) -> None:
    """Draw `text` in place, on a `line` that counts from the top-left corner."""
    font_size = max(12, max(image.size) // 40)
    ImageDraw.Draw(image).text(
        (font_size / 2, font_size * (1 / 3 + 1.2 * line)),
        text,
        fill=color,
        font=ImageFont.load_default(font_size),
        stroke_width=font_size // 8,
        stroke_fill="black",
    )


def encode_thumbnail(image: Image.Image) -> bytes:
    """Return `image` as a JPEG of at most THUMBNAIL_SIDE pixels."""
    thumbnail = image.copy()
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=70)
    return buffer.getvalue()


def save_image(image: Image.Image, path: Path) -> None:
    with atomic_write(path) as temporary_path:
        image.save(temporary_path, quality=90)
