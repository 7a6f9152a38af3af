"""Splitting an image into overlapping tiles, and stitching their density maps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.errors import InputError
from psgcnet.inference.domain import DomainModel
from psgcnet.inference.intervals import compute_interval
from psgcnet.inference.result import Result
from psgcnet.media.pixels import Box, Size
from psgcnet.model.metadata import FEATURE_STRIDE, STRIDE, Metadata, compute_density_size

MAX_RESIZED_PIXELS = 50_000_000_000

_TILE_SIDE = 2048
_TILE_SIDE_WITHOUT_WINDOWS = 3072  # such a network's count depends on the tile, so tile it less
_MIN_OVERLAP = 256

type Density = NDArray[np.float32]


class Span(NamedTuple):
    """A tile along one axis, in resized pixels. The cores of all tiles partition the axis."""

    start: int
    stop: int
    core_start: int
    core_stop: int

    def get_core_cells(self, origin: int) -> slice:
        """Return the core's cells, in a density map that starts at the pixel `origin`."""
        return slice(
            compute_density_size(self.core_start - origin),
            compute_density_size(self.core_stop - origin),
        )


class Tile(NamedTuple):
    x: Span
    y: Span
    box: Box  # in the image's original pixels

    @property
    def size(self) -> Size:
        return self.x.stop - self.x.start, self.y.stop - self.y.start

    def crop_to_core(self, density: Density) -> Density:
        rows, columns = self.y.get_core_cells(self.y.start), self.x.get_core_cells(self.x.start)
        return density[..., rows, columns]


class TileOutput(NamedTuple):
    density: Density  # (classes, rows, columns) of the tile's core; one class of zeros if skipped
    embedding: NDArray[np.float32] | None = None
    area: float = 0  # the core's cells that count


@dataclass(frozen=True)
class TilePlan:
    box: Box  # the part of the image to count
    scales: tuple[float, float]
    size: Size  # of the box, resized by `scales`
    tiles: list[Tile]
    metadata: Metadata
    domain: DomainModel | None
    is_too_coarse: bool = False  # then all of it is out of domain, whatever its embeddings

    def stitch(self, outputs: Iterable[TileOutput]) -> Result:
        """Combine the outputs of the tiles, in the order of `tiles`."""
        width, height = self.size
        class_names = tuple(self.metadata.classes)
        shape = (len(class_names), compute_density_size(height), compute_density_size(width))
        class_density = np.zeros(shape, np.float32)
        embeddings, areas = [], []
        for tile, output in zip(self.tiles, outputs, strict=True):
            class_density[:, tile.y.get_core_cells(0), tile.x.get_core_cells(0)] = output.density
            if output.embedding is not None and output.area > 0:
                embeddings.append(output.embedding)
                areas.append(output.area)

        left, top, right, bottom = self.box
        cell = (STRIDE * float(right - left) / width, STRIDE * float(bottom - top) / height)
        fields = self._check_domain(np.array(embeddings), np.array(areas)) if areas else {}
        scale = math.sqrt(self.scales[0] * self.scales[1])
        result = Result(class_density, cell, self.box, class_names, scale=scale, **fields)
        calibration = self.metadata.validation.get("interval")
        if result.out_of_domain or not calibration:
            return result
        return replace(result, interval=compute_interval(result.count, calibration))

    def _check_domain(self, embeddings: NDArray, areas: NDArray) -> dict[str, Any]:
        """Return fields of Result. An image is out of domain if most of its area is."""
        weights = areas / areas.sum()
        fields: dict[str, Any] = {"embedding": (weights @ embeddings).astype(np.float32)}
        if self.domain is None:
            return fields
        distances = self.domain.compute_distances(embeddings)
        is_outside = ~(distances <= 1) | self.is_too_coarse
        order = distances.argsort()
        median = float(distances[order[weights[order].cumsum().searchsorted(0.5)]])
        return fields | {
            "out_of_domain": self.is_too_coarse or not median <= 1,
            "out_of_domain_fraction": float(weights[is_outside].sum()),
            "domain_distance": median,
        }


def plan_tiles(
    box: Box, scales: tuple[float, float], metadata: Metadata, domain: DomainModel | None = None
) -> TilePlan:
    """Tile `box`, resized by `scales`.

    Tiles start on the grid of context windows, so that each pools as the whole image would.
    """
    left, top, right, bottom = box
    width = max(round((right - left) * scales[0]), 1)
    height = max(round((bottom - top) * scales[1]), 1)
    if width * height > MAX_RESIZED_PIXELS:
        raise InputError(
            f"at the model's scale the image is {width}x{height}, "
            f"over the limit of {MAX_RESIZED_PIXELS:,} pixels",
            "check its ground resolution, or split it",
        )

    context = metadata.architecture.context
    side = max(_TILE_SIDE, 3 * context) if context else _TILE_SIDE_WITHOUT_WINDOWS
    max_width, max_height = metadata.export.get("max_size", (side, side))
    columns = list(_split_axis(width, max_width, context or FEATURE_STRIDE))
    rows = list(_split_axis(height, max_height, context or FEATURE_STRIDE))
    step_x, step_y = (right - left) / width, (bottom - top) / height

    def create_tile(x: Span, y: Span) -> Tile:
        start = (left + x.start * step_x, top + y.start * step_y)
        stop = (left + x.stop * step_x, top + y.stop * step_y)
        return Tile(x, y, (*start, *stop))

    tiles = [create_tile(x, y) for y in rows for x in columns]
    return TilePlan(box, scales, (width, height), tiles, metadata, domain)


def _split_axis(length: int, max_side: int, alignment: int) -> Iterator[Span]:
    if max_side < 2 * alignment:  # an engine whose inputs are too small for the context windows
        alignment = FEATURE_STRIDE
    overlap = min(math.ceil(_MIN_OVERLAP / alignment), max_side // alignment // 2) * alignment
    step = (max_side - overlap) // alignment * alignment
    start = core_start = 0
    while start + max_side < length:
        core_stop = start + step + overlap // 2
        yield Span(start, start + step + overlap, core_start, core_stop)
        start += step
        core_start = core_stop
    yield Span(start, length, core_start, length)
