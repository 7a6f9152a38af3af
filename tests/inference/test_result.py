import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from psgcnet.inference.result import Result

DENSITIES = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=12),
    elements=st.floats(0, 4, width=32),
)


@given(DENSITIES, st.tuples(st.integers(1, 99), st.integers(1, 99)))
def test_resized_density_preserves_sum(density, size):
    height, width = density.shape
    resized = Result(density[None], (8, 8), (0, 0, 8 * width - 3, 8 * height - 5)).resized(size)
    assert resized.shape == size[::-1]
    assert resized.sum() == pytest.approx(density.sum(), rel=1e-4, abs=1e-6)


def test_resized_density_distributes_mass_by_overlap():
    # The box truncates the second column to 4 pixels.
    result = Result(np.array([[[4, 3], [0, 0]]], np.float32), (8, 8), (0, 0, 12, 16))
    np.testing.assert_allclose(result.resized((3, 2)), [[2, 2, 3], [0, 0, 0]])


def test_points_are_in_image_pixels_and_inside_box():
    density = np.zeros((6, 10), np.float32)
    density[1, 2] = 1
    density[5, 9] = 1
    result = Result(density[None], (8, 16), (100, 200, 174, 296))
    assert result.points.tolist() == [[120, 224], [174, 288]]
