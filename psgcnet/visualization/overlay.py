"""An image with its density map blended over it as a heat map."""

import numpy as np
from PIL import Image, ImageColor

from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.visualization.drawing import PREVIEW_SIDE, draw_caption, draw_preview

_COLOR_STOPS = np.array([[40, 0, 160], [220, 30, 90], [255, 150, 0], [255, 255, 120]])
_PALETTE = np.stack(
    [np.interp(np.linspace(0, 3, 256), range(4), channel) for channel in _COLOR_STOPS.T], axis=1
).astype(np.uint8)
_OPACITY_TABLE = np.clip(2 * np.arange(256) - 50, 0, 200).tolist()
_SATURATION_QUANTILE = 0.999
_MIN_SATURATION_DENSITY = 0.05  # objects per cell, so that noise in an empty image is not amplified


def draw_overlay(
    request: CountRequest, result: Result, max_side: int = PREVIEW_SIDE
) -> Image.Image:
    """Return an overlay of at most `max_side` pixels. Its caption is the count.

    With several classes, the color is that of the densest class.
    """
    image = draw_preview(request.decode, result.box, max_side)
    row_count, column_count = result.density.shape
    density = result.resized((min(column_count, image.width), min(row_count, image.height)))
    saturation = max(float(np.quantile(density, _SATURATION_QUANTILE)), _MIN_SATURATION_DENSITY)
    intensity = np.sqrt((density / saturation).clip(0, 1))
    heat_map = Image.fromarray((intensity * 255).astype(np.uint8))
    heat_map = heat_map.resize(image.size, Image.Resampling.BICUBIC)

    opacity = heat_map.point(_OPACITY_TABLE)
    has_classes = len(result.class_names) > 1
    if has_classes:
        heat_map = Image.fromarray(result.class_density.argmax(0).astype(np.uint8))
        heat_map = heat_map.resize(image.size, Image.Resampling.NEAREST)
        colors = _list_class_colors(len(result.class_names))
        heat_map.putpalette([channel for color in colors for channel in color])
    else:
        heat_map.putpalette(_PALETTE.tobytes())
    image.paste(heat_map.convert("RGB"), mask=opacity)
    draw_caption(image, f"{result.count:,.1f}")
    if has_classes:
        for index, (name, count) in enumerate(result.class_counts.items()):
            draw_caption(image, f"{name} {count:,.1f}", line=index + 1, color=colors[index])
    return image


def _list_class_colors(class_count: int) -> list[tuple[int, ...]]:
    hues = np.linspace(0, 360, class_count, endpoint=False)
    return [ImageColor.getrgb(f"hsl({hue:.0f}, 100%, 60%)") for hue in hues]
