import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from psgcnet.inference.result import Result
from psgcnet.inference.zonal_counts import ZonalCounter

DENSITY = np.random.default_rng(0).random((6, 10), np.float32)
RESULT = Result(DENSITY[None], (8, 8), (0, 0, 77, 45))


@pytest.mark.parametrize(
    ("polygon", "expected"),
    [
        (shapely.box(8, 16, 20, 24), DENSITY[2, 1] + DENSITY[2, 2] / 2),
        (
            shapely.box(0, 0, 24, 24) - shapely.box(8, 8, 16, 16),
            DENSITY[:3, :3].sum() - DENSITY[1, 1],
        ),
        (shapely.Polygon([(8, 0), (8, 8), (16, 8)]), DENSITY[0, 1] / 2),
        (shapely.box(100, 0, 200, 50), 0),
        (shapely.Polygon([(0, 0), (8, 8), (8, 0), (0, 8)]), DENSITY[0, 0] / 2),
        (
            shapely.MultiPolygon([shapely.box(0, 0, 16, 8), shapely.box(8, 0, 24, 8)]),
            DENSITY[0, :3].sum(),
        ),
    ],
    ids=["rectangle", "hole", "triangle", "outside", "self_crossing", "overlapping"],
)
def test_cells_are_weighted_by_covered_fraction(polygon, expected):
    assert ZonalCounter(RESULT).count_polygons([polygon]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_concave_polygon_matches_cell_by_cell_intersection(seed):
    generator = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    polygon = shapely.Polygon(directions * generator.uniform(3, 60, (12, 1)) + (40, 20))

    left, top = np.meshgrid(np.arange(0, 77, 8), np.arange(0, 45, 8))
    cells = shapely.box(left, top, np.minimum(left + 8, 77), np.minimum(top + 8, 45))
    fractions = shapely.area(shapely.intersection(cells, polygon)) / shapely.area(cells)
    actual = ZonalCounter(RESULT).count_polygons([polygon])
    assert actual == pytest.approx((fractions * DENSITY).sum())


@given(st.floats(0, 77), st.floats(0, 45), st.sampled_from([0, 30]))
def test_partition_sums_to_count(x, y, margin):
    corners = shapely.box(-margin, -margin, 77 + margin, 45 + margin).exterior.coords
    triangles = [shapely.Polygon([corners[i], corners[i + 1], (x, y)]) for i in range(4)]
    assert ZonalCounter(RESULT).count_polygons(triangles) == pytest.approx(RESULT.count, rel=1e-6)
