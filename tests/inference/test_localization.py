import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from psgcnet.inference import localization
from psgcnet.inference.localization import find_points

DENSITIES = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=12),
    elements=st.floats(0, 4, width=32),
)


@given(DENSITIES)
def test_point_count_equals_rounded_density_sum(density):
    points = find_points(density)
    assert len(points) == round(float(density.sum(dtype=float)))
    assert ((points > 0) & (points < density.shape[::-1])).all()


def test_peak_with_two_objects_is_bisected_along_its_longer_axis():
    density = np.zeros((9, 9), np.float32)
    density[4, 3:5] = 1
    assert sorted(find_points(density).tolist()) == [[3.5, 4.5], [4.5, 4.5]]


def test_peaks_on_band_boundaries_give_one_point_each(monkeypatch):
    density = np.zeros((600, 9), np.float32)
    density[1::6, 3] = 0.5
    density[2::6, 3] = 0.5  # rows 127 and 128 are one peak in two bands
    expected = [[3.5, y] for y in range(2, 600, 6)]
    assert find_points(density).tolist() == expected
    monkeypatch.setattr(localization, "_BAND_CELLS", 1)
    assert find_points(density).tolist() == expected
