"""Localization: from a density map to as many points as it counts, with no threshold."""

import numpy as np
from numpy.typing import NDArray

_SMOOTHING_SIGMA = 0.7  # cells
_BAND_CELLS = 1 << 20  # a large density map is processed in bands of rows, to bound the memory
_BAND_MARGIN_ROWS = 32


def find_points(density: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return round(density.sum()) points (x, y), in cells.

    Each cell is assigned to a peak by steepest ascent, and the points are allocated to the peaks
    in proportion to their mass. A peak with several points is bisected by mass until each part has
    one, at its centroid.
    """
    height, width = density.shape
    band_rows = max(_BAND_CELLS // width, 4 * _BAND_MARGIN_ROWS)
    remaining_count = round(float(density.sum(dtype=np.float64)))
    unallocated_mass = 0.0  # carries each band's rounding error into the next
    points = [np.empty((0, 2))]
    for top in range(0, height, band_rows):
        first_row = max(top - _BAND_MARGIN_ROWS, 0)
        band = density[first_row : top + band_rows + _BAND_MARGIN_ROWS]
        peaks = _assign_cells_to_peaks(band)

        # A cell in a margin belongs to the band that contains its peak.
        start = (top - first_row) * width
        has_peak_in_band = (peaks >= start) & (peaks < start + band_rows * width)
        cells = np.flatnonzero(has_peak_in_band & (band.ravel() > 0))
        mass = band.ravel()[cells].astype(np.float64)
        unallocated_mass += mass.sum()

        point_count = remaining_count
        if top + band_rows < height:
            point_count = min(round(unallocated_mass), remaining_count)
        if point_count <= 0 or len(cells) == 0:
            continue
        rows, columns = np.divmod(cells, width)
        coordinates = np.stack([columns, rows + first_row]) + 0.5
        mass = mass * point_count / mass.sum()
        points.append(_allocate_points(point_count, peaks[cells], coordinates, mass))
        unallocated_mass -= point_count
        remaining_count -= point_count
    return np.concatenate(points)


def _allocate_points(
    point_count: int, peaks: NDArray, coordinates: NDArray, mass: NDArray
) -> NDArray[np.float64]:
    """Return `point_count` points for cells at (2, M) `coordinates`, whose mass sums to that."""
    _, groups = np.unique(peaks, return_inverse=True)
    group_masses = np.bincount(groups, mass)

    # The largest remainder method.
    quotas = group_masses.astype(np.intp)
    by_remainder = np.argsort(quotas - group_masses, kind="stable")
    quotas[by_remainder[: point_count - quotas.sum()]] += 1

    points = []
    while quotas.any():
        is_active = quotas[groups] > 0
        active_groups, groups = np.unique(groups[is_active], return_inverse=True)
        quotas = quotas[active_groups]
        mass = mass[is_active]
        coordinates = coordinates[:, is_active]

        group_masses = np.bincount(groups, mass)
        moments = np.stack([np.bincount(groups, mass * axis) for axis in coordinates])
        centroids = moments / group_masses
        points.append(centroids.T[quotas == 1])
        quotas[quotas == 1] = 0

        # Sort each group's cells along its axis of greater variance.
        offsets = coordinates - centroids[:, groups]
        split_axes = np.argmax([np.bincount(groups, mass * axis**2) for axis in offsets], axis=0)
        order = np.lexsort((np.choose(split_axes[groups], offsets), groups))
        groups = groups[order]
        mass = mass[order]
        coordinates = coordinates[:, order]

        # Group g splits into 2g and 2g + 1. The cell at the split gives mass to both halves.
        first_quotas = quotas // 2
        second_fractions = 1 - first_quotas / np.maximum(quotas, 1)
        split_masses = group_masses.cumsum() - group_masses * second_fractions
        first_mass = np.clip(split_masses[groups] - (mass.cumsum() - mass), 0, mass)
        mass = np.concatenate([first_mass, mass - first_mass])
        has_mass = mass > 0
        groups = np.concatenate([2 * groups, 2 * groups + 1])[has_mass]
        coordinates = np.tile(coordinates, 2)[:, has_mass]
        mass = mass[has_mass]
        quotas = np.stack([first_quotas, quotas - first_quotas], axis=1).ravel()
    return np.concatenate(points)


def _assign_cells_to_peaks(density: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return, for each cell, the flat index of the peak where its steepest ascent ends."""
    from scipy.ndimage import gaussian_filter

    height, width = density.shape
    highest = gaussian_filter(density, _SMOOTHING_SIGMA)
    padded = np.pad(highest, 1, constant_values=-1)
    steps = np.zeros(density.shape, np.int32)
    for row, column in np.ndindex(3, 3):
        neighbor = padded[row : row + height, column : column + width]
        # Ties go to the later cell, so that a plateau is one peak.
        is_higher = neighbor >= highest if (row, column) > (1, 1) else neighbor > highest
        steps[is_higher] = (row - 1) * width + column - 1
        np.maximum(highest, neighbor, out=highest)

    # Pointer jumping doubles the path length in each iteration.
    peaks = steps.ravel() + np.arange(density.size)
    while True:
        next_peaks = peaks[peaks]
        if np.array_equal(next_peaks, peaks):
            return peaks
        peaks = next_peaks
