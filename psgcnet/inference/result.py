"""The result of inference on one image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from psgcnet.inference.localization import find_points
from psgcnet.media.pixels import Box, Size
from psgcnet.model.metadata import UNNAMED_CLASS


@dataclass(frozen=True)
class Result:
    """Coordinates are in the pixels of the EXIF-transposed image."""

    class_density: NDArray[np.float32]  # (classes, rows, columns)
    cell: tuple[float, float]  # the width and height of a density cell
    box: Box  # the counted area; it may truncate the last row and column of cells
    class_names: tuple[str, ...] = (UNNAMED_CLASS,)
    interval: tuple[float, float] | None = None  # 90%, for images like the training data
    scale: float = 1.0  # the factor by which the image was resized for the network
    embedding: NDArray[np.float32] | None = None  # the area-weighted mean over the tiles
    # These three are None if the model has no domain statistics, or if the image is blank.
    out_of_domain: bool | None = None  # if true, the count is unreliable, and has no interval
    out_of_domain_fraction: float | None = None  # of the counted area, by tiles
    domain_distance: float | None = None  # the tiles' area-weighted median; above 1 is outside

    @cached_property
    def density(self) -> NDArray[np.float32]:
        """The density map (rows, columns) of all classes."""
        return self.class_density[0] if len(self.class_density) == 1 else self.class_density.sum(0)

    @cached_property
    def class_counts(self) -> dict[str, float]:
        counts = self.class_density.sum((1, 2), dtype=np.float64)
        return dict(zip(self.class_names, counts.tolist(), strict=True))

    @property
    def count(self) -> float:
        return sum(self.class_counts.values())

    @cached_property
    def points(self) -> NDArray[np.float64]:
        """The (x, y) of round(count) objects, with shape (N, 2)."""
        points = find_points(self.density) * self.cell + self.box[:2]
        return np.minimum(points, self.box[2:])

    @cached_property
    def point_classes(self) -> list[str]:
        """For each of `points`, the class that has the most density there."""
        columns, rows = ((self.points - self.box[:2]) // self.cell).astype(int).T
        _, row_count, column_count = self.class_density.shape
        cells = self.class_density[
            :, rows.clip(0, row_count - 1), columns.clip(0, column_count - 1)
        ]
        return [self.class_names[index] for index in cells.argmax(0)]

    def select_classes(self, names: Sequence[str]) -> "Result":
        """Return the result for some of `class_names`. It has no interval."""
        maps = [self.class_density[self.class_names.index(name)] for name in names]
        density = maps[0][None] if len(maps) == 1 else np.stack(maps)  # one class is not copied
        return replace(self, class_density=density, class_names=tuple(names), interval=None)

    def compute_cell_edges(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the x of the columns' edges and the y of the rows' edges."""
        left, top, right, bottom = self.box
        row_count, column_count = self.density.shape
        x_edges = np.append(left + self.cell[0] * np.arange(column_count), right)
        y_edges = np.append(top + self.cell[1] * np.arange(row_count), bottom)
        return x_edges, y_edges

    def resized(self, size: Size) -> NDArray[np.float32]:
        """Return the density map on a uniform grid of (width, height) cells, with the same sum."""
        x_edges, y_edges = self.compute_cell_edges()
        density = _resample_rows(self.density, y_edges, size[1])
        return _resample_rows(density.T, x_edges, size[0]).T


def _resample_rows(
    density: NDArray[np.float32], edges: NDArray[np.float64], row_count: int
) -> NDArray[np.float32]:
    """Distribute the mass of each row over `row_count` equal rows, in proportion to overlap."""
    target_edges = np.linspace(edges[0], edges[-1], row_count + 1)
    if np.array_equal(edges, target_edges):
        return density.copy()
    from scipy import sparse

    # Each segment between the merged edges lies in one source row and one target row.
    merged_edges = np.union1d(edges, target_edges)
    source_rows = edges.searchsorted(merged_edges[:-1], "right") - 1
    target_rows = target_edges.searchsorted(merged_edges[:-1], "right") - 1
    fractions = (np.diff(merged_edges) / np.diff(edges)[source_rows]).astype(np.float32)
    weights = sparse.csr_array((fractions, (target_rows, source_rows)), (row_count, len(density)))
    return weights @ density
