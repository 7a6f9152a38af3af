import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import psgcnet
from psgcnet.count.matching import count_matches
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.inference.counter import Counter
from psgcnet.inference.tiling import plan_tiles
from psgcnet.model.metadata import Architecture, Metadata, Preprocessing


def replace_metadata(counter, **metadata):
    runner = copy.copy(counter.runner)
    runner.metadata = replace(runner.metadata, **metadata)
    return Counter(runner)


def test_file_pil_image_and_array_give_the_same_count(onnx_counter, synthetic_sample, tmp_path):
    rgb, points = synthetic_sample
    Image.fromarray(rgb).save(tmp_path / "a.png")
    results = [
        onnx_counter(source) for source in (rgb, Image.fromarray(rgb), str(tmp_path / "a.png"))
    ]
    assert len({result.count for result in results}) == 1
    assert results[0].count == pytest.approx(len(points), rel=0.1)
    assert results[0].density.shape == (30, 40)
    assert results[0].density.sum() == pytest.approx(results[0].count)


def test_points_land_on_the_objects(onnx_counter, synthetic_sample):
    from scipy.spatial import KDTree

    actual, true = onnx_counter(synthetic_sample[0]).points, synthetic_sample[1]
    assert count_matches(actual, true, 4) >= len(true) - 2
    offsets = actual[KDTree(actual).query(true)[1]] - true
    assert np.abs(np.median(offsets, 0)).max() < 1


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (129, 17)])
def test_any_size_counts_as_in_pytorch(onnx_counter, v1_model_directory, size):
    rgb = generate_synthetic_image((320, 320), 1, 90)[0][: size[1], : size[0]]
    actual, expected = onnx_counter(rgb), psgcnet.load(v1_model_directory / "sheep.pth", "cpu")(rgb)
    np.testing.assert_allclose(actual.density, expected.density, atol=5e-3)


def test_tiles_agree_with_the_whole_image_without_seams(onnx_counter):
    rgb = generate_synthetic_image((1100, 700), 2, 500)[0]
    untiled, tiled = (
        onnx_counter(rgb),
        replace_metadata(onnx_counter, export={"max_size": (512, 512)})(rgb),
    )
    assert tiled.count == pytest.approx(untiled.count, rel=0.002)
    assert np.abs(tiled.density - untiled.density).max() < 0.02 * untiled.density.max()


@given(st.integers(1, 9000), st.sampled_from([None, 128, 256, 400, 1024]), st.integers(64, 2500))
def test_each_pixel_is_counted_once(length, context, limit):
    metadata = Metadata(Architecture(context=context), export={"max_size": (limit, limit)})
    spans = [tile.x for tile in plan_tiles((0, 0, length, 1), (1, 1), metadata).tiles]
    assert [0, *(s.core_stop for s in spans)] == [*(s.core_start for s in spans), length]
    assert all(s.start <= s.core_start < s.core_stop <= s.stop <= s.start + limit for s in spans)
    assert all(s.core_start % 8 == 0 and s.start % 16 == 0 for s in spans)


def test_image_below_an_engines_range_is_padded(onnx_counter, synthetic_sample):
    padded = replace_metadata(onnx_counter, export={"min_size": (512, 512)})(synthetic_sample[0])
    assert padded.density.shape == (30, 40)
    assert padded.count == pytest.approx(onnx_counter(synthetic_sample[0]).count, rel=0.03)


def test_model_scale_is_applied_by_default(onnx_counter, synthetic_sample):
    large = Image.fromarray(synthetic_sample[0]).resize((960, 720))
    result = replace_metadata(onnx_counter, preprocessing=Preprocessing(scale=1 / 3))(large)
    assert result.count == pytest.approx(onnx_counter(synthetic_sample[0]).count, rel=0.03)
    assert count_matches(result.points, 3 * synthetic_sample[1], 12) >= 28


@pytest.mark.parametrize(
    ("size", "georeference"),
    [
        ((640, 480), {"step": 0.25}),
        ((640, 480), {"step": 0.25, "crs": "EPSG:32611+5703"}),
        ((640, 240), {"crs": "EPSG:4326", "origin": (10, 60), "step": 4.485e-6}),
    ],
)
def test_a_raster_is_resampled_to_the_models_resolution(
    onnx_counter, synthetic_sample, write_raster, size, georeference
):
    path = write_raster(
        "a.tif", np.array(Image.fromarray(synthetic_sample[0]).resize(size)), **georeference
    )
    result = replace_metadata(onnx_counter, preprocessing=Preprocessing(ground_resolution=0.5))(
        path
    )
    assert result.count == pytest.approx(onnx_counter(synthetic_sample[0]).count, rel=0.04)
    assert count_matches(result.points * (320, 240) / size, synthetic_sample[1], 4) >= 28


@pytest.mark.parametrize("value", [0, 128, 255])
def test_blank_areas_count_nothing(onnx_counter, synthetic_sample, value):
    frame = np.full((500, 900, 3), value, np.uint8)
    assert onnx_counter(frame).count == 0
    frame[:240, :320] = synthetic_sample[0]
    result = onnx_counter(frame)
    assert result.density[:, 48:].sum() == 0 and result.density[:30, :40].all()


def test_transparent_pixels_and_nodata_count_nothing(onnx_counter, synthetic_sample, write_raster):
    rgba = np.dstack([synthetic_sample[0], np.full((240, 320), 255, np.uint8)])
    rgba[:, 160:, 3] = 0
    nodata = write_raster("a.tif", synthetic_sample[0] * (rgba[..., 3:] > 0), nodata=0)
    for result in (onnx_counter(Image.fromarray(rgba)), onnx_counter(nodata)):
        assert result.density[:, 20:].sum() == 0
        assert result.count == pytest.approx((synthetic_sample[1][:, 0] < 160).sum(), abs=2)
