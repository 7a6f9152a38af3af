"""Zonal counts: the exact integral of a density map over polygons."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from psgcnet.inference.result import Result

if TYPE_CHECKING:
    from shapely import Geometry, LinearRing, MultiPolygon


def merge_polygons(geometries: Iterable["Geometry"]) -> "MultiPolygon":
    """Return the area inside any of `geometries`, with each lobe of a self-crossing ring."""
    import shapely

    parts = shapely.get_parts(list(geometries))
    polygons = parts[shapely.get_dimensions(parts) == 2]
    valid_polygons = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.union_all(valid_polygons))
    return shapely.MultiPolygon(list(parts))


class ZonalCounter:
    """Integrates one result's density, taken as uniform within each cell.

    The integral follows the boundary (Green's theorem), so its cost grows with the perimeter and
    not with the area. A shared edge cancels, so polygons that partition an image sum to its count.
    """

    def __init__(self, result: Result) -> None:
        self._density = result.density
        self._row_prefix_sums = result.density.cumsum(axis=1, dtype=np.float64)
        self._x_edges, self._y_edges = result.compute_cell_edges()

    def count_polygons(self, polygons: Iterable["Geometry"]) -> float:
        """Return the count in the union of `polygons`, which are in pixels."""
        count = 0.0
        for polygon in merge_polygons(polygons).geoms:
            count += self._integrate_ring(polygon.exterior)
            count -= sum(map(self._integrate_ring, polygon.interiors))
        return count

    def _integrate_ring(self, ring: "LinearRing") -> float:
        vertices = np.asarray(ring.coords)
        return abs(sum(map(self._integrate_edge, vertices[:-1], vertices[1:])))

    def _integrate_edge(self, start: NDArray[np.float64], stop: NDArray[np.float64]) -> float:
        """Return the mass to the left of an edge, signed by its vertical direction."""
        x_edges, y_edges = self._x_edges, self._y_edges

        # Split the edge at every grid line, so that each segment lies in one cell.
        x_crossings = _find_crossings(x_edges, start[0], stop[0])
        y_crossings = _find_crossings(y_edges, start[1], stop[1])
        fractions = np.sort(np.concatenate([[0, 1], x_crossings, y_crossings]))
        x, y = (start + np.outer(fractions, stop - start)).T
        x = x.clip(x_edges[0], x_edges[-1])
        y = y.clip(y_edges[0], y_edges[-1])

        middle_x = (x[1:] + x[:-1]) / 2
        middle_y = (y[1:] + y[:-1]) / 2
        columns = x_edges[1:-1].searchsorted(middle_x)
        rows = y_edges[1:-1].searchsorted(middle_y)
        cell_widths = x_edges[columns + 1] - x_edges[columns]
        cell_heights = y_edges[rows + 1] - y_edges[rows]

        right_mass = (x_edges[columns + 1] - middle_x) / cell_widths * self._density[rows, columns]
        left_mass = self._row_prefix_sums[rows, columns] - right_mass
        return float(left_mass @ (np.diff(y) / cell_heights))


class ClassZonalCounter:
    """A `ZonalCounter` for each class of a result."""

    def __init__(self, result: Result) -> None:
        self._counters = {
            name: ZonalCounter(result.select_classes([name])) for name in result.class_names
        }

    def count_polygons(self, polygons: Sequence["Geometry"]) -> dict[str, float]:
        return {name: counter.count_polygons(polygons) for name, counter in self._counters.items()}


def _find_crossings(edges: NDArray[np.float64], start: float, stop: float) -> NDArray[np.float64]:
    """Return the fractions of the way from `start` to `stop` at which `edges` are crossed."""
    first = edges.searchsorted(min(start, stop), "right")
    last = edges.searchsorted(max(start, stop), "left")
    return (edges[first:last] - start) / (stop - start)
