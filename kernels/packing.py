"""Validation of a batch's points, and the packed forms that the backends take."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from psgcnet.errors import ParameterError

CULL_LOGIT = math.log(1e9)
"""A backend may skip a (point, cell) pair only if its posterior is below exp(-CULL_LOGIT)."""

type PerImage = Sequence[Tensor | ArrayLike]


class PackedPoints(NamedTuple):
    """The points of B images in P rows. Rows from offsets[B] on are padding, and are ignored.

    With a fixed P, every batch has the same shapes, so that one CUDA graph serves them all.
    """

    points: Tensor  # (P, 2), x and y in pixels
    offsets: Tensor  # (B + 1,), int64; image b has the rows offsets[b] to offsets[b + 1]
    targets: Tensor | None = None  # (P,)
    priors: Tensor | None = None  # (P,)

    @classmethod
    def from_lists(
        cls, points: PerImage, targets: PerImage | None = None, priors: PerImage | None = None
    ) -> "PackedPoints":
        """Concatenate one tensor, array or list per image, without padding."""
        tensors = [_convert_to_tensor(image_points) for image_points in points]
        tensors = [tensor if tensor.numel() else tensor.reshape(0, 2) for tensor in tensors]
        shapes = [tensor.shape for tensor in tensors]
        if not shapes or any(len(shape) != 2 or shape[1] != 2 for shape in shapes):
            raise ParameterError(
                f"points must have the shape (N, 2) for each image, got {list(map(tuple, shapes))}"
            )
        point_counts = [shape[0] for shape in shapes]
        concatenated = _concatenate(tensors)
        return cls(
            concatenated,
            _create_offsets(point_counts, concatenated.device),
            _concatenate_per_point(targets, point_counts, "targets"),
            _concatenate_per_point(priors, point_counts, "priors"),
        )

    def pad(self, capacity: int) -> "PackedPoints":
        """Return a copy with `capacity` rows."""
        padding = capacity - len(self.points)
        if padding < 0:
            raise ParameterError(f"capacity must be >= {len(self.points)}, got {capacity}")
        return PackedPoints(
            F.pad(self.points, (0, 0, 0, padding)),
            self.offsets.clone(),
            None if self.targets is None else F.pad(self.targets, (0, padding)),
            None if self.priors is None else F.pad(self.priors, (0, padding), value=1),
        )

    def to(self, device: torch.device | str) -> "PackedPoints":
        """Copy to `device`. An upload does not wait for the GPU."""
        non_blocking = torch.device(device).type == "cuda"
        return PackedPoints._make(
            [None if part is None else part.to(device, non_blocking=non_blocking) for part in self]
        )

    def copy_(self, source: "PackedPoints") -> None:
        """Overwrite this batch in place with `source`, which has at most as many rows."""
        if len(source.points) > len(self.points):
            raise ParameterError(
                f"{len(source.points)} points exceed the capacity of {len(self.points)}"
            )
        for name, destination, values in zip(self._fields, self, source, strict=True):
            if (destination is None) != (values is None):
                raise ParameterError(f"both batches must have {name}, or neither")
            if destination is not None and values is not None:
                destination[: len(values)].copy_(values, non_blocking=destination.is_cuda)


class CellGeometry(NamedTuple):
    """The input of the reference and tiled backends: float64, in units of density cells.

    Cell (i, j) is at (j + 0.5, i + 0.5).
    """

    points: Tensor  # (P, 2), x and y
    offsets: Tensor  # (B + 1,)
    log_priors: Tensor | None  # (P,), relative to the background's prior
    margins: Tensor | None  # (B,); None for the loss without a background label
    sigma: float


def pack_points(
    density: Tensor,
    points: PerImage | PackedPoints,
    targets: PerImage | None = None,
    priors: PerImage | None = None,
    mask: Tensor | None = None,
) -> PackedPoints:
    """Validate the annotations of a (B, 1, H, W) density, and pack them on its device."""
    shape = density.shape
    if len(shape) != 4 or shape[1] != 1 or density.numel() == 0:
        raise ParameterError(f"density must have the shape (B, 1, H, W), got {tuple(shape)}")
    if mask is not None and mask.shape != shape:
        raise ParameterError(f"mask must have the shape {tuple(shape)}, got {tuple(mask.shape)}")
    if not isinstance(points, PackedPoints):
        points = PackedPoints.from_lists(points, targets, priors)
    elif targets is not None or priors is not None:
        raise ParameterError("with PackedPoints, targets and priors must be its fields")
    if points.offsets.shape[0] != shape[0] + 1:
        raise ParameterError(
            f"points must be {shape[0]} tensors, one for each density map, "
            f"got {points.offsets.shape[0] - 1}"
        )
    return points.to(density.device)


def validate_parameters(sigma: float, stride: float, background: float | None) -> None:
    if not sigma > 0:
        raise ParameterError(f"sigma must be > 0, got {sigma}")
    if not stride > 0:
        raise ParameterError(f"stride must be > 0, got {stride}")
    if background is not None and not background > 0:
        raise ParameterError(f"background must be > 0 or None, got {background}")


def convert_to_cell_geometry(
    density: Tensor,
    packed: PackedPoints,
    mask: Tensor | None,
    sigma: float,
    stride: float,
    background: float | None,
) -> CellGeometry:
    """`density` is (B, H, W), and `mask` is a boolean (B, 1, H, W) on the same device."""
    if background is None:
        margins = None
    elif mask is None:
        margin = background * min(density.shape[1:])
        margins = density.new_full(density.shape[:1], margin, dtype=torch.float64)
    else:
        row_counts = mask.any(3).sum((1, 2))
        column_counts = mask.any(2).sum((1, 2))
        margins = background * torch.minimum(row_counts, column_counts).double()

    log_priors = None if packed.priors is None else packed.priors.double().log()
    points = packed.points.double() / stride
    return CellGeometry(points, packed.offsets, log_priors, margins, sigma / stride)


def _convert_to_tensor(values: Tensor | ArrayLike) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values, np.float64))
    except (TypeError, ValueError) as error:
        raise ParameterError(f"points, targets and priors must be numeric ({error})") from error


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return (tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)).detach()


def _concatenate_per_point(
    values: PerImage | None, point_counts: list[int], name: str
) -> Tensor | None:
    if values is None:
        return None
    tensors = [_convert_to_tensor(image_values) for image_values in values]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    expected_shapes = [(count,) for count in point_counts]
    if shapes != expected_shapes:
        raise ParameterError(f"{name} must have the shapes {expected_shapes}, got {shapes}")
    return _concatenate(tensors)


def _create_offsets(point_counts: list[int], device: torch.device) -> Tensor:
    offsets = list(accumulate(point_counts, initial=0))
    if device.type == "cuda" and (
        torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
    ):
        # A CUDA graph cannot capture a copy from pageable memory. Slices of a range need none.
        indices = torch.arange(offsets[-1] + 1, device=device)
        return torch.cat([indices[offset : offset + 1] for offset in offsets])
    return torch.tensor(offsets)
