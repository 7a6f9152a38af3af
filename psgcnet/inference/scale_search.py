"""Searching for a scale that brings an out-of-domain image into the model's domain.

Across domains the smallest distance does not identify the right scale, so a scale is adopted only
if it passes the domain check.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from psgcnet.media.pixels import Box

_OCTAVES = (-3, -2, -1, 1)
_MIN_SEARCH_DISTANCE = 1.1  # nearer images are mostly false alarms, which a search only slows
_REFINEMENTS = (0.5, 0.25)  # octaves on either side of the best candidate
_MAX_REFINED_DISTANCE = 1.5  # in units of the threshold; a worse candidate is not refined
_WINDOW_PIXELS = 1024 * 768  # after resizing
_MIN_SIDE = 128  # a smaller image has too few features for a reliable embedding
_FRAMES_PER_SEARCH = 100

# Takes (window, factor) pairs, and returns their domain distances.
type DistanceFunction = Callable[[Sequence[tuple[Box, float]]], Sequence[float]]


@dataclass
class ScaleCache:
    """Shares the outcome of a search among the consecutive frames of one video."""

    factor: float | None = None
    remaining_uses: int = 0

    def get_factor(self, search: Callable[[], float | None]) -> float | None:
        if self.remaining_uses == 0:
            self.factor, self.remaining_uses = search(), _FRAMES_PER_SEARCH
        self.remaining_uses -= 1
        return self.factor


def search_scale_factor(
    box: Box, scale: float, distance: float, compute_distances: DistanceFunction
) -> float | None:
    """Return the factor on `scale` that fits the domain best, or None if none fits.

    `distance` is that of the whole `box` at `scale`.
    """
    if distance < _MIN_SEARCH_DISTANCE:
        return None
    short_side = min(box[2] - box[0], box[3] - box[1])
    distances = {0.0: distance}

    def evaluate(octaves: Sequence[float]) -> float:
        octaves = [octave for octave in octaves if short_side * scale * 2**octave >= _MIN_SIDE]
        windows = [(_get_center_window(box, scale * 2**octave), 2**octave) for octave in octaves]
        distances.update(zip(octaves, compute_distances(windows), strict=True))
        return min(distances, key=distances.__getitem__)

    best = evaluate(_OCTAVES)
    if best == _OCTAVES[-1]:  # enlarged windows cost the most, so the next octave needs a reason
        best = evaluate([best + 1])
    for step in _REFINEMENTS:
        if best == 0 or distances[best] > _MAX_REFINED_DISTANCE:
            return None
        best = evaluate((best - step, best + step))
    if distances[best] > 1 or abs(best) < 0.5:
        return None
    # Resampling blurs, and too little resolution costs more accuracy than too much.
    larger = best + _REFINEMENTS[-1]
    return 2**larger if best < 0 and distances.get(larger, math.inf) <= 1 else 2**best


def _get_center_window(box: Box, scale: float) -> Box:
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    fraction = min(math.sqrt(_WINDOW_PIXELS / (width * height)) / scale, 1)
    margin_x, margin_y = width * (1 - fraction) / 2, height * (1 - fraction) / 2
    return left + margin_x, top + margin_y, right - margin_x, bottom - margin_y
