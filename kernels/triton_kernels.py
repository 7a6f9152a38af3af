"""Triton kernels for the expected counts and the loss. `triton_backend.py` launches them.

Points are grouped in blocks with bounding boxes; large inputs are first sorted along a Hilbert
curve. A program owns one tile of cells. It scans the boxes, and computes logits only for the blocks
that can affect the tile, so the points-by-cells matrix is never stored. Lengths are in pixels.

`boxes` has one column per block, and these rows: left, right, top, bottom and maximum log prior,
then x, y and log prior of one member.

A logit is a small difference of large squared distances, which float32 cannot resolve, and most
GPUs run float64 at 1/32 of the rate or less. So each tile chooses a power-of-two unit of length,
and represents a pair's cost (its logit times -2 sigma^2, in squared units) as an exact int32 plus
a float32 fraction.
"""

import math

import triton
import triton.language as tl

from psgcnet.kernels.packing import CULL_LOGIT

TILE = tl.constexpr(8)  # cells along a tile's side
BLOCK = tl.constexpr(16)  # points in a block
SCAN = tl.constexpr(128)  # boxes tested at once
CHUNKS = tl.constexpr(32)  # programs of `prepare` for each image
BOX_ROWS = tl.constexpr(8)
CELL_STATE_PLANES = tl.constexpr(4)
CURVE_BITS = tl.constexpr(13)

_VECTOR = tl.constexpr(1024)  # elements in one iteration of a linear loop
_GROUP = tl.constexpr(32)  # blocks, or mask rows and columns, in one iteration
_MAX_CURVE_COORDINATE = tl.constexpr(2**CURVE_BITS.value - 1)
_FIXED_POINT = tl.constexpr(2.0**61)  # an image's sum of |density|, in the accumulators' units
_MAX_OFFSET = tl.constexpr(2.0**14)  # units from the tile's center; keeps costs within int32
_MAX_COST = tl.constexpr(2_000_000_000)
_SIGMAS = tl.constexpr(32.0)  # this far beyond the nearest point, no float32 prior can matter
# Cell centers end half a cell inside the tile. The other 0.05 cells cover float32 rounding.
_HALF_EXTENT = tl.constexpr(TILE.value / 2 - 0.45)
_CULL_LOGIT = tl.constexpr(CULL_LOGIT)
_LOG2_E = tl.constexpr(math.log2(math.e))
_INF = tl.constexpr(float("inf"))


@triton.jit
def _get_ranges(offsets: tl.tensor, image: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return an image's range of rows, and its range of blocks. No block spans two images."""
    start = tl.load(offsets + image).to(tl.int32)
    stop = tl.load(offsets + image + 1).to(tl.int32)
    first_block = start // BLOCK + image
    return start, stop, first_block, first_block + (stop - start + BLOCK - 1) // BLOCK


@triton.jit
def _load_points(
    points: tl.tensor, priors: tl.tensor, order: tl.tensor, rank: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return row index, x, y and log prior for each rank. Ranks from `stop` repeat the last."""
    index = tl.minimum(rank, stop - 1)
    if order is not None:
        index = tl.load(order + index).to(tl.int32)
    x = tl.load(points + 2 * index).to(tl.float32)
    y = tl.load(points + 2 * index + 1).to(tl.float32)
    log_prior = tl.zeros_like(x)
    if priors is not None:
        log_prior = tl.log(tl.load(priors + index).to(tl.float32))
    return index, x, y, log_prior


@triton.jit
def _load_density(
    density: tl.tensor, mask: tl.tensor, cell: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    if mask is not None:
        in_bounds = in_bounds & (tl.load(mask + cell, in_bounds, 0) != 0)
    return tl.load(density + cell, in_bounds, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["capacity", "dropped_bits"])
def compute_sort_keys(
    points: tl.tensor,
    offsets: tl.tensor,
    keys: tl.tensor,
    capacity: tl.tensor,
    dropped_bits: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Write each row's key: its image, then its cell's index on a Hilbert curve.

    The lowest `dropped_bits` are dropped so that keys fit in int32. Padding rows sort last.
    """
    image = tl.program_id(1)
    start, stop, _, _ = _get_ranges(offsets, image)
    index = start + tl.program_id(0) * SCAN + tl.arange(0, SCAN)
    is_point = index < stop

    x = tl.load(points + 2 * index, is_point, 0).to(tl.float32) / stride
    y = tl.load(points + 2 * index + 1, is_point, 0).to(tl.float32) / stride
    column = tl.minimum(tl.maximum(x, 0.0), _MAX_CURVE_COORDINATE).to(tl.int32)
    row = tl.minimum(tl.maximum(y, 0.0), _MAX_CURVE_COORDINATE).to(tl.int32)

    key = tl.zeros([SCAN], tl.int64) + image
    for level in tl.static_range(CURVE_BITS):
        right = (column >> (CURVE_BITS - 1 - level)) & 1
        lower = (row >> (CURVE_BITS - 1 - level)) & 1
        key = key * 4 + ((3 * right) ^ lower)
        mirror = right * _MAX_CURVE_COORDINATE
        rotated_column = tl.where(lower == 0, row ^ mirror, column)
        row = tl.where(lower == 0, column ^ mirror, row)
        column = rotated_column

    end = tl.where(image == tl.num_programs(1) - 1, capacity, stop)
    tl.store(keys + index, tl.where(is_point, key >> dropped_bits, 2**31 - 1), index < end)


@triton.jit
def _count_valid_lines(
    mask: tl.tensor,
    line_count: tl.tensor,
    line_stride: tl.tensor,
    length: tl.tensor,
    element_stride: tl.tensor,
) -> tl.tensor:
    """Return the number of rows, or of columns, of one image's mask that have a true element."""
    total = tl.zeros([_GROUP], tl.int32)
    line_start = tl.full([], 0, tl.int32)
    while line_start < line_count:
        line = line_start + tl.arange(0, _GROUP)[:, None]
        is_valid = tl.zeros([_GROUP, _GROUP], tl.int32)
        element_start = tl.full([], 0, tl.int32)
        while element_start < length:
            element = element_start + tl.arange(0, _GROUP)[None, :]
            in_bounds = (line < line_count) & (element < length)
            values = tl.load(mask + line * line_stride + element * element_stride, in_bounds, 0)
            is_valid |= (values != 0).to(tl.int32)
            element_start += _GROUP
        total += tl.max(is_valid, 1)
        line_start += _GROUP
    return tl.sum(total)


@triton.jit(do_not_specialize=["height", "width", "capacity", "block_count"])
def prepare(
    density: tl.tensor,
    mask: tl.tensor,
    points: tl.tensor,
    priors: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    boxes: tl.tensor,
    image_state: tl.tensor,
    accumulators: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    block_count: tl.tensor,
) -> None:
    """Write the boxes, zero the accumulators, and fill `image_state`.

    Its row for an image has CHUNKS partial sums of |density|, then the short side in cells.
    """
    chunk = tl.program_id(0)
    image = tl.program_id(1)
    start, stop, first_block, stop_block = _get_ranges(offsets, image)
    first_cell = image.to(tl.int64) * height * width

    mass = tl.zeros([_VECTOR], tl.float32)
    cell_start = chunk * _VECTOR
    while cell_start < height * width:
        cell = cell_start + tl.arange(0, _VECTOR)
        mass += tl.abs(_load_density(density, mask, first_cell + cell, cell < height * width))
        cell_start += CHUNKS * _VECTOR
    partial_mass = tl.sum(mass)

    group_start = first_block + chunk * _GROUP
    while group_start < stop_block:
        block = group_start + tl.arange(0, _GROUP)
        is_block = block < stop_block
        first_rank = start + (block - first_block) * BLOCK
        rank = first_rank[:, None] + tl.arange(0, BLOCK)[None, :]
        tl.store(accumulators + rank, 0, rank < stop)

        _, x, y, log_prior = _load_points(points, priors, order, rank, stop)
        tl.store(boxes + block, tl.min(x, 1), is_block)
        tl.store(boxes + block_count + block, tl.max(x, 1), is_block)
        tl.store(boxes + 2 * block_count + block, tl.min(y, 1), is_block)
        tl.store(boxes + 3 * block_count + block, tl.max(y, 1), is_block)
        tl.store(boxes + 4 * block_count + block, tl.max(log_prior, 1), is_block)
        # The int64 accumulators cannot represent NaN. This makes the mass, their scale factor,
        # NaN if a coordinate or a prior is not finite.
        partial_mass += tl.sum((x + y + log_prior) * 0.0)

        member = _load_points(points, priors, order, first_rank + BLOCK // 2, stop)
        tl.store(boxes + 5 * block_count + block, member[1], is_block)
        tl.store(boxes + 6 * block_count + block, member[2], is_block)
        tl.store(boxes + 7 * block_count + block, member[3], is_block)
        group_start += CHUNKS * _GROUP

    state = image_state + image * (CHUNKS + 1)
    tl.store(state + chunk, partial_mass)
    if chunk == CHUNKS - 1:
        tl.store(accumulators + capacity + image, 0)
        if mask is None:
            short_side = tl.minimum(height, width)
        else:
            row_count = _count_valid_lines(mask + first_cell, height, width, width, 1)
            column_count = _count_valid_lines(mask + first_cell, width, 1, height, width)
            short_side = tl.minimum(row_count, column_count)
        tl.store(state + CHUNKS, short_side.to(tl.float32))


@triton.jit
def _load_mass(image_state: tl.tensor, image: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(image_state + image * (CHUNKS + 1) + tl.arange(0, CHUNKS)))


@triton.jit
def _get_tile(height: tl.tensor, width: tl.tensor, stride: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's cells (flat index, bounds mask, x, y), and the tile's center."""
    tile_columns = (width + TILE - 1) // TILE
    top = tl.program_id(0) // tile_columns * TILE
    left = tl.program_id(0) % tile_columns * TILE
    row = top + tl.arange(0, TILE * TILE) // TILE
    column = left + tl.arange(0, TILE * TILE) % TILE
    cell = (tl.program_id(1).to(tl.int64) * height + row) * width + column
    in_bounds = (row < height) & (column < width)
    x = (column.to(tl.float32) + 0.5) * stride
    y = (row.to(tl.float32) + 0.5) * stride
    center_x = (left + TILE // 2).to(tl.float32) * stride
    center_y = (top + TILE // 2).to(tl.float32) * stride
    return cell, in_bounds, x, y, center_x, center_y


@triton.jit
def _find_next_block(
    scan: tl.tuple, start: tl.tensor, min_logit: tl.tensor, squared_radius: tl.tensor
) -> tl.tensor:
    """Return the first block from `start` that can affect the tile, or `stop_block`.

    Such a block can give a cell a logit within _CULL_LOGIT of `min_logit`, or is within the radius.
    """
    boxes, block_count, stop_block, center_x, center_y, half_extent, logit_scale = scan
    match = stop_block
    while (match == stop_block) & (start < stop_block):
        block = start + tl.arange(0, SCAN)
        box = boxes + tl.minimum(block, stop_block - 1)
        dx = tl.maximum(tl.load(box) - center_x, center_x - tl.load(box + block_count))
        dy = tl.maximum(
            tl.load(box + 2 * block_count) - center_y, center_y - tl.load(box + 3 * block_count)
        )
        dx = tl.maximum(dx - half_extent, 0.0)
        dy = tl.maximum(dy - half_extent, 0.0)
        squared_distance = (dx * dx + dy * dy) * 0.9999  # a lower bound despite rounding
        max_logit = tl.load(box + 4 * block_count) - logit_scale * squared_distance
        is_relevant = (max_logit >= min_logit - _CULL_LOGIT) | (squared_distance <= squared_radius)
        match = tl.min(tl.where((block < stop_block) & is_relevant, block, stop_block))
        start += SCAN
    return match


@triton.jit
def _square_difference(
    cell: tl.tensor, point: tl.tensor, center: tl.tensor, units_per_pixel: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return (cell - point)^2 along one axis, as an exact int32 plus a small float32 remainder."""
    origin = tl.floor(center * units_per_pixel)
    cell_whole = tl.floor(cell * units_per_pixel)
    point_whole = tl.floor(point * units_per_pixel)
    cell_fraction = cell * units_per_pixel - cell_whole
    point_fraction = point * units_per_pixel - point_whole
    cell_whole -= origin
    point_whole = tl.minimum(tl.maximum(point_whole - origin, -_MAX_OFFSET), _MAX_OFFSET)

    whole = cell_whole.to(tl.int32)[:, None] - point_whole.to(tl.int32)[None, :]
    doubled_whole = (2 * cell_whole)[:, None] - (2 * point_whole)[None, :]
    fraction = cell_fraction[:, None] - point_fraction[None, :]
    return whole * whole, fraction * (doubled_whole + fraction)


@triton.jit
def _normalize_cost(
    whole: tl.tensor, remainder: tl.tensor, is_point: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    carry = tl.floor(remainder)
    return tl.where(is_point[None, :], whole + carry.to(tl.int32), _MAX_COST), remainder - carry


@triton.jit
def _compute_costs(
    points: tl.tensor,
    priors: tl.tensor,
    order: tl.tensor,
    first_rank: tl.tensor,
    stop: tl.tensor,
    tile: tl.tuple,
) -> tuple[tl.tensor, ...]:
    """Return a block's row indices, then its (cells, BLOCK) costs and squared distances.

    Each of the two is an int32 and a fraction. The cost includes the prior.
    """
    x, y, center_x, center_y, units_per_pixel, cost_scale = tile
    rank = first_rank + tl.arange(0, BLOCK)
    index, point_x, point_y, log_prior = _load_points(points, priors, order, rank, stop)
    whole_x, remainder_x = _square_difference(x, point_x, center_x, units_per_pixel)
    whole_y, remainder_y = _square_difference(y, point_y, center_y, units_per_pixel)
    whole, remainder = whole_x + whole_y, remainder_x + remainder_y
    distance, distance_fraction = _normalize_cost(whole, remainder, rank < stop)
    cost, cost_fraction = distance, distance_fraction
    if priors is not None:
        penalty = -log_prior * _LOG2_E / cost_scale
        cost, cost_fraction = _normalize_cost(distance, cost_fraction + penalty, rank < stop)
    return index, cost, cost_fraction, distance, distance_fraction


@triton.jit
def _subtract_costs(
    whole: tl.tensor, fraction: tl.tensor, other_whole: tl.tensor, other_fraction: tl.tensor
) -> tl.tensor:
    return (whole - other_whole).to(tl.float32) + (fraction - other_fraction)


@triton.jit
def _update_minimum(
    min_whole: tl.tensor, min_fraction: tl.tensor, whole: tl.tensor, fraction: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each cell's minimum of its running minimum and a block's costs."""
    new_whole = tl.minimum(min_whole, tl.min(whole, 1))
    block_fraction = tl.min(tl.where(whole == new_whole[:, None], fraction, 1.0), 1)
    return new_whole, tl.minimum(
        block_fraction, tl.where(min_whole == new_whole, min_fraction, 1.0)
    )


@triton.jit
def _compute_posterior(
    cost: tl.tensor, fraction: tl.tensor, normalizer: tl.tuple, cost_scale: tl.tensor
) -> tl.tensor:
    min_cost, min_fraction, log2_sum = normalizer
    excess = _subtract_costs(cost, fraction, min_cost[:, None], min_fraction[:, None])
    return tl.exp2(-cost_scale * excess - log2_sum[:, None])


@triton.jit(do_not_specialize=["height", "width", "capacity", "block_count"])
def accumulate_counts(
    density: tl.tensor,
    mask: tl.tensor,
    points: tl.tensor,
    priors: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    boxes: tl.tensor,
    image_state: tl.tensor,
    accumulators: tl.tensor,
    cell_state: tl.tensor,
    tile_state: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    block_count: tl.tensor,
    stride: tl.tensor,
    logit_scale: tl.tensor,
    margin_high: tl.tensor,
    margin_low: tl.tensor,
    HAS_BACKGROUND: tl.constexpr,
) -> None:
    """Add one tile's contribution to each expected count, and save the softmax's normalizers.

    `logit_scale` is 1 / (2 sigma^2). margin_high + margin_low is the margin in pixels for each cell
    of the short side. The sums are fixed-point, so the order of the atomics cannot change them.
    """
    image = tl.program_id(1)
    start, stop, first_block, stop_block = _get_ranges(offsets, image)
    stride = tl.full([], stride, tl.float32)
    logit_scale = tl.full([], logit_scale, tl.float32)
    cell, in_bounds, x, y, center_x, center_y = _get_tile(height, width, stride)
    half_extent = stride * _HALF_EXTENT
    scan = (boxes, block_count, stop_block, center_x, center_y, half_extent, logit_scale)

    # Any one point bounds every cell's maximum logit from below, and nearest distance from above.
    min_logits = tl.full([SCAN], -_INF, tl.float32)
    squared_radii = tl.full([SCAN], 1e30, tl.float32)
    block = first_block
    while block < stop_block:
        box = boxes + tl.minimum(block + tl.arange(0, SCAN), stop_block - 1)
        dx = tl.abs(tl.load(box + 5 * block_count) - center_x) + half_extent
        dy = tl.abs(tl.load(box + 6 * block_count) - center_y) + half_extent
        squared_distance = dx * dx + dy * dy
        logits = tl.load(box + 7 * block_count) - logit_scale * squared_distance
        min_logits = tl.maximum(min_logits, logits)
        squared_radii = tl.minimum(squared_radii, squared_distance)
        block += SCAN
    min_logit = tl.max(min_logits)
    squared_radius = tl.min(squared_radii)

    max_offset = tl.sqrt(squared_radius) + tl.sqrt(0.5 / logit_scale) * _SIGMAS + half_extent
    exponent_bits = (1 / max_offset * _MAX_OFFSET).to(tl.int32, bitcast=True) & 0x7F800000
    units_per_pixel = exponent_bits.to(tl.float32, bitcast=True)
    cost_scale = logit_scale * _LOG2_E / (units_per_pixel * units_per_pixel)
    tile = (x, y, center_x, center_y, units_per_pixel, cost_scale)

    # Online softmax over the points, in base 2.
    min_cost = tl.full([TILE * TILE], _MAX_COST, tl.int32)
    min_fraction = tl.zeros([TILE * TILE], tl.float32)
    nearest, nearest_fraction = min_cost, min_fraction
    total = tl.zeros([TILE * TILE], tl.float32)
    block = _find_next_block(scan, first_block, min_logit, squared_radius)
    while block < stop_block:
        first_rank = start + (block - first_block) * BLOCK
        costs = _compute_costs(points, priors, order, first_rank, stop, tile)
        new_cost, new_fraction = _update_minimum(min_cost, min_fraction, costs[1], costs[2])
        decrease = _subtract_costs(min_cost, min_fraction, new_cost, new_fraction)
        excess = _subtract_costs(costs[1], costs[2], new_cost[:, None], new_fraction[:, None])
        total = total * tl.exp2(-cost_scale * decrease) + tl.sum(tl.exp2(-cost_scale * excess), 1)
        min_cost, min_fraction = new_cost, new_fraction
        if priors is None:
            nearest, nearest_fraction = min_cost, min_fraction
        else:
            nearest, nearest_fraction = _update_minimum(
                nearest, nearest_fraction, costs[3], costs[4]
            )
        block = _find_next_block(scan, block + 1, min_logit, squared_radius)

    # The background is one more label, computed once per cell. Without points it is the only one.
    if HAS_BACKGROUND:
        short_side = tl.load(image_state + image * (CHUNKS + 1) + CHUNKS)
        margin = tl.full([], margin_high, tl.float32).to(tl.float64)
        margin += tl.full([], margin_low, tl.float32).to(tl.float64)
        margin *= (short_side * units_per_pixel).to(tl.float64)
        gap = margin - tl.sqrt(tl.maximum(nearest.to(tl.float64) + nearest_fraction, 0.0))
        advantage = min_cost.to(tl.float64) + min_fraction - gap * gap
        background_logit = cost_scale * advantage.to(tl.float32)
    else:
        background_logit = tl.full([TILE * TILE], -_INF, tl.float32)
    background_logit = tl.where(start < stop, background_logit, 0.0)
    max_logit = tl.maximum(background_logit, 0.0)
    background = tl.exp2(background_logit - max_logit)
    total = total * tl.exp2(-max_logit) + background
    background = background / total
    log2_sum = max_logit + tl.log2(total)

    # The exact normalizers cull more: every point, where the background dominates.
    log_normalizer = (log2_sum - cost_scale * (min_cost.to(tl.float32) + 1.0)) / _LOG2_E
    min_logit = tl.min(tl.where(in_bounds, log_normalizer, _INF))
    state = cell_state + cell * CELL_STATE_PLANES
    tl.store(state, min_cost.to(tl.float32, bitcast=True), in_bounds)
    tl.store(state + 1, min_fraction, in_bounds)
    tl.store(state + 2, log2_sum, in_bounds)
    tl.store(state + 3, background, in_bounds)
    tile_index = image * tl.num_programs(0) + tl.program_id(0)
    tl.store(tile_state + 2 * tile_index, units_per_pixel)
    tl.store(tile_state + 2 * tile_index + 1, min_logit)

    weight = _load_density(density, mask, cell, in_bounds)
    weight = weight / tl.maximum(_load_mass(image_state, image), 1e-30) * _FIXED_POINT
    background_count = tl.sum(weight * background).to(tl.int64)
    tl.atomic_add(accumulators + capacity + image, background_count, sem="relaxed")

    normalizer = (min_cost, min_fraction, tl.where(in_bounds, log2_sum, _INF))
    block = _find_next_block(scan, first_block, min_logit, -1.0)
    while block < stop_block:
        first_rank = start + (block - first_block) * BLOCK
        costs = _compute_costs(points, priors, order, first_rank, stop, tile)
        posterior = _compute_posterior(costs[1], costs[2], normalizer, cost_scale)
        counts = tl.sum(posterior * weight[:, None], 0).to(tl.int64)
        tl.atomic_add(accumulators + costs[0], counts, counts != 0, sem="relaxed")
        block = _find_next_block(scan, block + 1, min_logit, -1.0)


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    """Propagates NaN."""
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit(do_not_specialize=["batch_size", "capacity"])
def finalize(
    accumulators: tl.tensor,
    image_state: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    output: tl.tensor,
    loss: tl.tensor,
    batch_size: tl.tensor,
    capacity: tl.tensor,
    count_weight: tl.tensor,
) -> None:
    """Convert the accumulators, in one program, so that the order of summation is fixed.

    Without `loss`, `output` receives the P + B counts. With it, `output` receives the derivatives
    of the batch's summed loss with respect to those counts, then to the B total counts.
    """
    losses = tl.zeros([_VECTOR], tl.float32)
    image_losses = tl.full([], 0.0, tl.float32)
    image = tl.full([], 0, tl.int32)
    while image < batch_size:
        start, stop, _, _ = _get_ranges(offsets, image)
        mass = _load_mass(image_state, image)
        errors = tl.zeros([_VECTOR], tl.float32)
        while start < stop:
            index = start + tl.arange(0, _VECTOR)
            is_point = index < stop
            count = tl.load(accumulators + index, is_point, 0).to(tl.float32) / _FIXED_POINT * mass
            if loss is None:
                tl.store(output + index, count, is_point)
            else:
                target = is_point.to(tl.float32)
                if targets is not None:
                    target = tl.load(targets + index, is_point, 0).to(tl.float32)
                errors += count - target
                losses += tl.abs(count - target)
                tl.store(output + index, _sign(count - target), is_point)
            start += _VECTOR

        background = tl.load(accumulators + capacity + image).to(tl.float32) / _FIXED_POINT * mass
        if loss is None:
            tl.store(output + capacity + image, background)
        else:
            count_error = tl.sum(errors) + background
            image_losses += tl.abs(background) + tl.abs(count_weight * count_error)
            tl.store(output + capacity + image, _sign(background))
            tl.store(output + capacity + batch_size + image, count_weight * _sign(count_error))
        image += 1
    if loss is not None:
        tl.store(loss, (tl.sum(losses) + image_losses) / batch_size)


@triton.jit(do_not_specialize=["height", "width", "capacity", "block_count"])
def compute_gradient(
    grad_counts: tl.tensor,
    grad_loss: tl.tensor,
    grad_density: tl.tensor,
    mask: tl.tensor,
    points: tl.tensor,
    priors: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    boxes: tl.tensor,
    cell_state: tl.tensor,
    tile_state: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    block_count: tl.tensor,
    stride: tl.tensor,
    logit_scale: tl.tensor,
) -> None:
    """dL/dD_m = sum_n g_n p_mn + g_0 p_m0, with the posterior recomputed.

    With `grad_loss`, `grad_counts` is the output of `finalize` for a loss.
    """
    image = tl.program_id(1)
    start, stop, first_block, stop_block = _get_ranges(offsets, image)
    stride = tl.full([], stride, tl.float32)
    logit_scale = tl.full([], logit_scale, tl.float32)
    cell, in_bounds, x, y, center_x, center_y = _get_tile(height, width, stride)
    scan = (boxes, block_count, stop_block, center_x, center_y, stride * _HALF_EXTENT, logit_scale)

    tile_index = image * tl.num_programs(0) + tl.program_id(0)
    units_per_pixel = tl.load(tile_state + 2 * tile_index)
    min_logit = tl.load(tile_state + 2 * tile_index + 1)
    cost_scale = logit_scale * _LOG2_E / (units_per_pixel * units_per_pixel)
    tile = (x, y, center_x, center_y, units_per_pixel, cost_scale)
    state = cell_state + cell * CELL_STATE_PLANES
    normalizer = (
        tl.load(state, in_bounds, 0.0).to(tl.int32, bitcast=True),
        tl.load(state + 1, in_bounds, 0.0),
        tl.load(state + 2, in_bounds, _INF),
    )

    terms = tl.zeros([TILE * TILE, BLOCK], tl.float32)
    block = _find_next_block(scan, first_block, min_logit, -1.0)
    while block < stop_block:
        first_rank = start + (block - first_block) * BLOCK
        costs = _compute_costs(points, priors, order, first_rank, stop, tile)
        posterior = _compute_posterior(costs[1], costs[2], normalizer, cost_scale)
        terms += posterior * tl.load(grad_counts + costs[0])[None, :]
        block = _find_next_block(scan, block + 1, min_logit, -1.0)

    background = tl.load(state + 3, in_bounds, 0.0)
    gradient = tl.sum(terms, 1) + tl.load(grad_counts + capacity + image) * background
    if grad_loss is not None:
        batch_size = tl.num_programs(1)
        gradient += tl.load(grad_counts + capacity + batch_size + image)
        gradient *= tl.load(grad_loss) / batch_size
    if mask is not None:
        gradient = tl.where(tl.load(mask + cell, in_bounds, 0) != 0, gradient, 0.0)
    tl.store(grad_density + cell, gradient, in_bounds)
