"""The expected counts on a CPU, compiled by Numba. `tiled_backend.py` calls these.

Each image is a quadtree whose leaves are tiles. A node retains only the points that can affect one
of its cells, so the work is proportional to the retained pairs, not to points times cells. The
loops over a tile's cells are written so that LLVM vectorizes them.

Lengths are in cells. A label's cost is its logit times -2 sigma^2: a squared distance, plus a
penalty for its prior.
"""

import math
from typing import Any

import numba.extending
import numpy as np
from numpy.typing import NDArray

TILE = 8
_CELLS = TILE * TILE
_X, _Y, _BACKGROUND, _MIN_COST, _POINT_COST, _BUFFER = range(6)  # the rows of a tile's `cells`
_MAX_COST = 1e300
_compile = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")

_MIN_POWER = np.float32(-60)  # far below the culling bound, and above the slow subnormals
_LOG2_E = math.log2(math.e)
_C1, _C2, _C3, _C4, _C5, _C6 = (
    np.float32(math.log(2) ** n / math.factorial(n)) for n in range(1, 7)
)


@numba.extending.intrinsic
def _bitcast_to_float(typing: Any, bits: Any) -> Any:
    """Reinterpret an int32 as a float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(numba.float32))

    return numba.float32(numba.int32), generate


@numba.njit(inline="always", fastmath=True)
def _exp2(power: Any) -> Any:
    """2 ** power to float32 precision, for power <= 0. libm's exp2 does not vectorize."""
    x = max(power, _MIN_POWER)
    exponent = np.floor(x + np.float32(0.5))
    f = x - exponent
    series = np.float32(1) + f * (_C1 + f * (_C2 + f * (_C3 + f * (_C4 + f * (_C5 + f * _C6)))))
    bits = np.int32((exponent + np.float32(127)) * np.float32(2**23))
    return series * _bitcast_to_float(bits)  # type: ignore[call-arg]


@_compile
def _cull_points(
    parent: NDArray, count: int, child: NDArray, box: tuple[int, ...], slack: float, max_cost: float
) -> int:
    """Copy the points that can affect the box from `parent` to `child`, and return their number.

    A point's minimum squared distance to the box's cells must be at most `max_cost`, and at most
    U + `slack`, where U is the minimum over all points of the maximum squared distance.
    """
    left, top, right, bottom = box
    x, y = (left + right) / 2, (top + bottom) / 2
    half_x, half_y = (right - left - 1) / 2, (bottom - top - 1) / 2
    min_cost = _MAX_COST
    for k in range(count):
        dx, dy = abs(parent[k, 0] - x) + half_x, abs(parent[k, 1] - y) + half_y
        min_cost = min(min_cost, dx * dx + dy * dy)
    bound, retained_count = min(min_cost + slack, max_cost), 0
    for k in range(count):
        dx, dy = max(abs(parent[k, 0] - x) - half_x, 0.0), max(abs(parent[k, 1] - y) - half_y, 0.0)
        for column in range(4):
            child[retained_count, column] = parent[k, column]
        # Branch-free: a rejected point is overwritten by the next.
        retained_count += dx * dx + dy * dy <= bound
    return retained_count


@_compile
def _compute_point_costs(
    candidates: NDArray, count: int, has_priors: bool, cells: NDArray, min_cost: NDArray
) -> None:
    """Write each cell's minimum squared distance to a point, plus its penalty if `has_priors`."""
    x, y, buffer = cells[_X], cells[_Y], cells[_BUFFER]
    for c in range(len(x)):
        min_cost[c] = _MAX_COST
    # Double buffering: an in-place update would compile to slow masked stores.
    for k in range(0, count, 2):
        n = min(k + 1, count - 1)
        px, py, penalty = candidates[k, 0], candidates[k, 1], candidates[k, 2] * has_priors
        for c in range(len(x)):
            buffer[c] = min((x[c] - px) ** 2 + (y[c] - py) ** 2 + penalty, min_cost[c])
        px, py, penalty = candidates[n, 0], candidates[n, 1], candidates[n, 2] * has_priors
        for c in range(len(x)):
            min_cost[c] = min((x[c] - px) ** 2 + (y[c] - py) ** 2 + penalty, buffer[c])


@_compile
def _compute_min_costs(
    candidates: NDArray, count: int, has_priors: bool, margin: float, cells: NDArray
) -> float:
    """Write each cell's background cost and minimum cost. Return the largest minimum cost."""
    background, min_cost, point_cost = cells[_BACKGROUND], cells[_MIN_COST], cells[_POINT_COST]
    _compute_point_costs(candidates, count, False, cells, point_cost)
    for c in range(len(background)):
        background[c] = (margin - math.sqrt(point_cost[c])) ** 2 if margin >= 0 else _MAX_COST
    if has_priors:
        _compute_point_costs(candidates, count, True, cells, point_cost)
    for c in range(len(background)):
        min_cost[c] = min(point_cost[c], background[c])
    largest_cost = -_MAX_COST
    for c in range(len(background)):
        largest_cost = max(largest_cost, min_cost[c])
    return largest_cost


@_compile
def _compute_unnormalized_posterior(
    candidates: NDArray, count: int, logit_scale: float, cells: NDArray, weights: NDArray
) -> None:
    """Write one row of `weights` per point, then the background's row, then their sum."""
    x, y, background, min_cost = cells[_X], cells[_Y], cells[_BACKGROUND], cells[_MIN_COST]
    for k in range(count):
        px, py, penalty = candidates[k, 0], candidates[k, 1], candidates[k, 2]
        for c in range(len(x)):
            weights[k, c] = logit_scale * (
                min_cost[c] - (x[c] - px) ** 2 - (y[c] - py) ** 2 - penalty
            )
    for c in range(len(x)):
        weights[count, c] = max(logit_scale * (min_cost[c] - background[c]), _MIN_POWER)
        weights[count + 1, c] = 0
    powers = weights.reshape(-1)
    for n in range((count + 1) * len(x)):
        powers[n] = _exp2(powers[n])
    total = weights[count + 1]
    for k in range(count + 1):
        for c in range(len(x)):
            total[c] += weights[k, c]


@_compile
def _accumulate_counts(
    tile: NDArray, counts: NDArray, label_indices: NDArray, weights: NDArray, row: NDArray
) -> None:
    if len(label_indices) == 1:
        counts[label_indices[0]] += tile.sum()
        return
    for c in range(len(row)):
        row[c] = 0
    for i in range(tile.shape[0]):
        for j in range(tile.shape[1]):
            row[i * TILE + j] = tile[i, j]
    for c in range(len(row)):
        row[c] /= weights[len(label_indices), c]
    for k in range(len(label_indices)):
        contribution = np.float32(0)
        for c in range(_CELLS):
            contribution += weights[k, c] * row[c]
        counts[label_indices[k]] += contribution


@_compile
def _write_gradient(
    tile: NDArray, counts: NDArray, label_indices: NDArray, weights: NDArray, row: NDArray
) -> None:
    if len(label_indices) == 1:
        tile[:] = counts[label_indices[0]]
        return
    for c in range(len(row)):
        row[c] = 0
    for k in range(len(label_indices)):
        upstream = np.float32(counts[label_indices[k]])
        for c in range(len(row)):
            row[c] += weights[k, c] * upstream
    for c in range(len(row)):
        row[c] /= weights[len(label_indices), c]
    for i in range(tile.shape[0]):
        for j in range(tile.shape[1]):
            tile[i, j] = row[i * TILE + j]


@_compile
def apply_cached_posterior(
    density: NDArray, counts: NDArray, nodes: NDArray, label_indices: NDArray, weights: NDArray
) -> None:
    """density = posterior.T @ counts, with the posterior that `apply_posterior` cached."""
    row = np.empty(_CELLS, np.float32)
    for image, left, top, right, bottom, start, stop in nodes:
        tile = density[image, top:bottom, left:right]
        _write_gradient(tile, counts, label_indices[start:stop], weights[start:], row)


@_compile
def apply_posterior(
    density: NDArray,
    counts: NDArray,
    transpose: bool,
    points: NDArray,
    offsets: NDArray,
    log_priors: NDArray,
    margins: NDArray,
    sigma: float,
    cull_logit: float,
    cache: bool,
    weights: NDArray,
) -> tuple[NDArray, NDArray, NDArray]:
    """counts += posterior @ density, or with `transpose`, density = posterior.T @ counts.

    `log_priors` and `margins` are empty if absent. `weights` has one column per cell of a tile, and
    at least P + 2 rows. With `cache`, this returns the posterior for `apply_cached_posterior` if it
    fits in `weights`; otherwise the first returned array is empty.
    """
    batch_size, height, width = density.shape
    depth = 0
    while TILE << depth < max(height, width):
        depth += 1
    max_point_count, max_log_prior, min_log_prior = 0, 0.0, 0.0
    for image in range(batch_size):
        max_point_count = max(max_point_count, offsets[image + 1] - offsets[image])
    for prior in log_priors:
        max_log_prior, min_log_prior = max(max_log_prior, prior), min(min_log_prior, prior)
    slack = 2 * sigma**2 * (cull_logit + max_log_prior - min_log_prior)
    logit_scale = _LOG2_E / (2 * sigma**2)

    # For each level of the quadtree: x, y, penalty and row index of the current node's points.
    candidates = np.empty((depth + 2, max_point_count + 1, 4))
    root = candidates[depth + 1]
    cells, row = np.empty((6, _CELLS)), np.empty(_CELLS, np.float32)
    label_indices = np.empty(len(weights), np.int64)
    nodes = np.empty((batch_size * (height // TILE + 1) * (width // TILE + 1), 7), np.int64)
    start, node_count, is_complete = 0, 0, True

    for image in range(batch_size):
        first = offsets[image]
        for k in range(offsets[image + 1] - first):
            penalty = -2 * sigma**2 * log_priors[first + k] if len(log_priors) else 0.0
            root[k, 0], root[k, 1] = points[first + k, 0], points[first + k, 1]
            root[k, 2], root[k, 3] = penalty, first + k

        # Above `max_cost`, either the nearest point or the background dominates a point.
        margin, max_cost = -1.0, _MAX_COST
        if len(margins):
            margin = max(margins[image], 1e-9)
            max_cost = max(margin**2 / 4 + slack, (margin + slack / margin) ** 2 / 4)

        pending = [(depth, 0, 0, offsets[image + 1] - first)]
        while pending:
            level, left, top, count = pending.pop()
            side = TILE << level
            right, bottom = min(left + side, width), min(top + side, height)
            node_points, box = candidates[level], (left, top, right, bottom)
            count = _cull_points(candidates[level + 1], count, node_points, box, slack, max_cost)

            if count and level:
                for i in range(top, bottom, side // 2):
                    for j in range(left, right, side // 2):
                        pending.append((level - 1, j, i, count))
                continue

            if count:
                for c in range(_CELLS):
                    cells[_X, c] = min(left + c % TILE, right - 1) + 0.5
                    cells[_Y, c] = min(top + c // TILE, bottom - 1) + 0.5
                # The exact minimum costs cull more: every point, where the background dominates.
                largest_cost = _compute_min_costs(
                    node_points, count, len(log_priors) > 0, margin, cells
                )
                count = _cull_points(
                    node_points, count, node_points, box, slack, largest_cost + slack
                )
            if start + count + 2 > len(label_indices):
                start, is_complete = 0, False
            stop = start + count + 1
            for k in range(count):
                label_indices[start + k] = node_points[k, 3]
            label_indices[stop - 1] = len(points) + image
            if count:
                _compute_unnormalized_posterior(
                    node_points, count, logit_scale, cells, weights[start:]
                )

            tile = density[image, top:bottom, left:right]
            if transpose:
                _write_gradient(tile, counts, label_indices[start:stop], weights[start:], row)
            else:
                _accumulate_counts(tile, counts, label_indices[start:stop], weights[start:], row)
            nodes[node_count] = image, left, top, right, bottom, start, stop
            start = stop + 1 if cache and is_complete else 0
            node_count += 1
    return nodes[: node_count if cache and is_complete else 0], label_indices, weights
