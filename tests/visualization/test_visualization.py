from pathlib import Path

import numpy as np
from PIL import Image

from psgcnet.data.records import Sample
from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.media import rasters
from psgcnet.media.images import open_image
from psgcnet.visualization import entropy
from psgcnet.visualization.drawing import draw_sample
from psgcnet.visualization.overlay import draw_overlay
from psgcnet.visualization.plots import plot_training_curves

GRAY = np.full((240, 320, 3), 128, np.uint8)


def create_sample(points, box=(0, 0, 320, 240)):
    points = np.array(points, float)
    return Sample(path=Path("a"), name="a", image=open_image(GRAY), points=points, box=box)


def test_overlay_colors_only_cells_with_density():
    density = np.zeros((30, 40), np.float32)
    density[20, 30] = 1
    overlay = draw_overlay(CountRequest(GRAY), Result(density[None], (8, 8), (0, 0, 320, 240)))
    rows, columns = np.nonzero((np.asarray(overlay) != GRAY).any(axis=2)[40:])  # below the caption
    np.testing.assert_allclose([columns.mean(), rows.mean() + 40], [244, 164], atol=1)


def test_overlay_of_windowed_mosaic_reads_decimated_pixels(write_raster, monkeypatch):
    monkeypatch.setattr(rasters, "_MAX_IN_MEMORY_PIXELS", 10_000)
    request = CountRequest(write_raster("mosaic.tif", GRAY))
    assert request.decode(1).patch is None

    read_bands = rasters.read_bands
    shapes = []

    def record_shape(dataset, window, shape):
        shapes.append(shape)
        return read_bands(dataset, window, shape)

    monkeypatch.setattr(rasters, "read_bands", record_shape)
    result = Result(np.zeros((1, 30, 40), np.float32), (8, 8), (0, 0, 320, 240))
    assert draw_overlay(request, result, max_side=80).size == (80, 60)
    assert shapes == [(60, 80)]


def test_sample_points_are_drawn_relative_to_its_box():
    image = draw_sample(create_sample([[200, 140]], box=(100, 40, 300, 240)), max_side=100)
    rows, columns = np.nonzero((np.asarray(image) == (255, 255, 0)).all(axis=2))
    assert image.size == (100, 100)
    assert (columns.mean(), rows.mean()) == (50, 50)


def test_entropy_is_highest_between_points_and_independent_of_band_size(monkeypatch):
    sample = create_sample([[100, 60], [100, 180]])
    expected = np.asarray(entropy.draw_entropy_map(sample, 8, None).convert("L"), int)
    assert expected[:, 100].argmax() in (119, 120)

    monkeypatch.setattr(entropy, "_MAX_PAIRS_PER_BAND", 320 * 3 * 7)
    actual = np.asarray(entropy.draw_entropy_map(sample, 8, None).convert("L"), int)
    np.testing.assert_allclose(actual, expected, atol=2)


def test_training_curves_accept_rows_without_validation_metrics(tmp_path):
    rows = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0, "val_mae": 1.0}]
    plot_training_curves(tmp_path / "curves.png", rows)
    with Image.open(tmp_path / "curves.png") as image:
        is_first_series_color = (np.asarray(image.convert("RGB")) == (31, 119, 180)).all(axis=2)
    assert is_first_series_color[:, :400].sum() > 300
