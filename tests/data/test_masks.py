"""Property tests of the mask decoders, against dense arrays."""

import base64
import io
from itertools import groupby

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from psgcnet.data.dataset import read_dataset
from psgcnet.data.formats.masks import Mask, decode_brush_mask, decode_coco_mask, decode_png_mask
from psgcnet.errors import InputError

MASKS = arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12))).filter(np.any)


def count_runs(pixels):
    counts = [len(list(run)) for _, run in groupby(pixels.ravel())]
    return [0, *counts] if pixels.flat[0] else counts


def compress_counts(counts):
    text = ""
    for index, count in enumerate(counts):
        value = count - counts[index - 2] if index > 2 else count
        while not -16 <= value < 16:
            text += chr(48 + 32 + value % 32)
            value >>= 5
        text += chr(48 + value % 32)
    return text


def encode_brush(pixels, *, is_literal=False):
    """The header has 8-bit values, and 16 bits for each of the four kinds of run length."""
    values = (pixels[..., None] * [9, 0, 0, 255] + [1, 0, 0, 0]).ravel()
    bits = f"{len(values):032b}{7:05b}" + "1111" * 4
    if is_literal:
        bits += f"000{len(values) - 1:016b}" + "".join(f"{value:08b}" for value in values)
    else:
        bits += "".join(
            f"111{len(list(run)) - 1:016b}{value:08b}" for value, run in groupby(values)
        )
    return np.packbits([bit == "1" for bit in bits]).tolist()


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


@settings(max_examples=50)
@given(MASKS)
def test_every_encoding_gives_centroid_and_area(pixels):
    height, width = pixels.shape
    expected = np.argwhere(pixels).mean(0)[::-1] + 0.5
    for mask in [
        Mask.from_counts(count_runs(pixels), width, height),
        decode_coco_mask(count_runs(pixels.T), width, height),
        decode_coco_mask(compress_counts(count_runs(pixels.T)), width, height),
        decode_brush_mask(encode_brush(pixels), width, height),
        decode_brush_mask(encode_brush(pixels, is_literal=True), width, height),
        decode_png_mask(encode_png(pixels)),
    ]:
        annotation = mask.reduce("")
        np.testing.assert_allclose(annotation.point, expected)
        assert annotation.area == pixels.sum()


@settings(max_examples=30)
@given(MASKS)
def test_outlines_cover_every_foreground_pixel(pixels):
    outlines = decode_coco_mask(count_runs(pixels.T), *pixels.shape[::-1]).trace_outlines()
    centers = np.argwhere(pixels)[:, ::-1] + 0.5
    covered = [shapely.contains_xy(shapely.Polygon(outline), centers) for outline in outlines]
    assert np.any(covered, axis=0).all()


def test_truncated_brush_mask_is_rejected():
    with pytest.raises(InputError, match="truncated"):
        decode_brush_mask(encode_brush(np.eye(4, dtype=bool))[:-5], 4, 4)


@pytest.mark.parametrize("tool", ["labelme", "labelstudio"])
def test_mask_is_object_at_its_centroid(write_files, tool):
    pixels = np.zeros((10, 20), bool)
    pixels[2:4, 10:16] = True
    if tool == "labelme":
        shape = {"shape_type": "mask", "points": [[5, 1], [19, 9]]}
        content = {"shapes": [shape | {"mask": encode_png(pixels[1:, 5:])}]}
    else:
        result = {
            "value": {"rle": encode_brush(pixels)},
            "original_width": 20,
            "original_height": 10,
        }
        content = [{"data": {"image": "a.png"}, "annotations": [{"result": [result]}]}]
    (sample,) = read_dataset(write_files({"a.png": (20, 10), "a.json": content})).samples
    np.testing.assert_allclose(sample.points, [[13, 3]])
