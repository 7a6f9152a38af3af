"""Masks as runs of pixels: the encodings of each tool, their centroids and their outlines.

No mask is expanded to pixels, so memory does not depend on the size that a file declares.
"""

import base64
import io
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from psgcnet.data.formats.fields import convert_to_rows, create_value_error
from psgcnet.data.records import PointAnnotation, Points
from psgcnet.errors import InputError

_MAX_SIDE = 1 << 20
_MAX_COUNT_BITS = 60


class Mask(NamedTuple):
    """Runs of foreground pixels, as index ranges in the flattened image."""

    starts: NDArray[np.float64]
    stops: NDArray[np.float64]
    line_length: float  # the width, or the height if `is_column_major`
    is_column_major: bool = False

    @classmethod
    def from_counts(cls, counts: Any, width: float, height: float) -> Self:
        """`counts` has the lengths of alternating runs of background and foreground."""
        _check_size(width, height)
        lengths = convert_to_rows(counts, 1, "counts")[:, 0]
        if not ((lengths >= 0) & (lengths % 1 == 0)).all() or lengths.sum() > width * height:
            raise create_value_error("counts", f"run lengths in {width:g}x{height:g}", counts)
        edges = lengths.cumsum()
        return cls(edges[:-1:2], edges[1::2], width)

    def reduce(self, class_name: str, offset: Any = (0, 0)) -> PointAnnotation | None:
        """Return the centroid plus `offset`, or None if the mask is empty."""
        lines, starts, stops = self._split_runs()
        lengths = stops - starts
        if not lengths.sum():
            return None
        centers = np.stack([(starts + stops) / 2, lines + 0.5], 1)
        centroid = np.average(centers, axis=0, weights=lengths)
        if self.is_column_major:
            centroid = centroid[::-1]
        return PointAnnotation(centroid + offset, class_name, area=float(lengths.sum()))

    def trace_outlines(self) -> list[Points]:
        """Return the exterior of each connected part."""
        import shapely

        lines, starts, stops = self._split_runs()
        union = shapely.union_all(shapely.box(starts, lines, stops, lines + 1))
        exteriors = shapely.get_exterior_ring(shapely.get_parts(union.simplify(0)))
        outlines = [shapely.get_coordinates(exterior) for exterior in exteriors]
        return [outline[:, ::-1] if self.is_column_major else outline for outline in outlines]

    def _split_runs(self) -> tuple[NDArray, NDArray, NDArray]:
        """Split the runs at the ends of lines. Return each part's line, start and stop."""
        is_nonempty = self.stops > self.starts
        starts, stops = self.starts[is_nonempty], self.stops[is_nonempty]
        first_lines = starts // self.line_length
        line_counts = ((stops - 1) // self.line_length - first_lines + 1).astype(int)
        runs = np.repeat(np.arange(len(starts)), line_counts)
        first_parts = line_counts.cumsum() - line_counts
        lines = first_lines[runs] + np.arange(len(runs)) - first_parts[runs]
        offsets = lines * self.line_length
        return (
            lines,
            np.maximum(starts[runs] - offsets, 0),
            np.minimum(stops[runs] - offsets, self.line_length),
        )


def decode_coco_mask(counts: Any, width: float, height: float) -> Mask:
    """Decode a column-major list of run lengths, or its compressed string."""
    lengths = _decompress_coco_counts(counts) if isinstance(counts, str) else counts
    return Mask.from_counts(lengths, height, width)._replace(is_column_major=True)


def decode_brush_mask(encoded: list[Any], width: float, height: float) -> Mask:
    """Decode Label Studio's bit stream of RGBA values. The foreground has a non-zero alpha."""
    _check_size(width, height)
    if not all(isinstance(byte, int) and 0 <= byte < 256 for byte in encoded):
        raise create_value_error("rle", "a list of bytes", encoded)
    stream = io.StringIO("".join(f"{byte:08b}" for byte in encoded))

    def read_integer(bit_count: int) -> int:
        bits = stream.read(bit_count)
        if len(bits) < bit_count:
            raise InputError("a brush mask is truncated")
        return int(bits, 2)

    value_count = read_integer(32)
    if value_count != 4 * width * height:
        raise InputError(f"a brush mask has {value_count} values for {width:g}x{height:g} pixels")
    value_bits = read_integer(5) + 1
    length_bits = [read_integer(4) + 1 for _ in range(4)]

    runs = []
    position = 0
    while position < value_count:
        is_repeated = read_integer(1)
        stop = min(position + read_integer(length_bits[read_integer(2)]) + 1, value_count)
        if not is_repeated:
            runs += [
                (index, index + 1) for index in range(position, stop) if read_integer(value_bits)
            ]
        elif read_integer(value_bits):
            runs.append((position, stop))
        position = stop
    # The alpha of pixel i is value 4i + 3, so a run has the pixels start // 4 to stop // 4.
    starts, stops = np.array(runs, np.float64).reshape(-1, 2).T // 4
    return Mask(starts, stops, width)


def decode_png_mask(encoded: str) -> Mask:
    """Decode a PNG file in base64."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as image:
            pixels = np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise create_value_error("mask", "a PNG file in base64", encoded) from error
    edges = np.flatnonzero(np.diff(pixels.ravel(), prepend=False, append=False)).astype(np.float64)
    return Mask(edges[::2], edges[1::2], pixels.shape[1])


def _decompress_coco_counts(text: str) -> list[int]:
    """Each character has 5 bits of a signed number, and a continuation bit."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > _MAX_COUNT_BITS:
            raise create_value_error("counts", "compressed run lengths", text)
        value |= (code & 31) << shift
        shift += 5
        if code & 32:
            continue
        if code & 16:
            value -= 1 << shift
        # From the fourth on, a number is the difference from the previous run of the same kind.
        counts.append(value + counts[-2] if len(counts) > 2 else value)
        value = shift = 0
    return counts


def _check_size(width: float, height: float) -> None:
    if not all(1 <= side <= _MAX_SIDE and side % 1 == 0 for side in (width, height)):
        raise InputError(f"a mask has the invalid size {width:g}x{height:g}")
