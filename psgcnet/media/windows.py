"""Dividing an image into windows that a person can label one at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psgcnet.media.pixels import Size


@dataclass(frozen=True)
class WindowGrid:
    """Windows of nearly equal size that partition an image, in row-major order."""

    size: Size
    shape: tuple[int, int]  # columns, rows

    @classmethod
    def from_side(cls, size: Size, side: ArrayLike) -> "WindowGrid":
        """`side` is the approximate size of a window in pixels, or its width and height."""
        columns, rows = np.divide(size, side).round().clip(1, size).astype(int).tolist()
        return cls(size, (columns, rows))

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def get_boxes(self, indices: ArrayLike) -> NDArray[np.int64]:
        """Return the (..., 4) left, top, right and bottom of the windows."""
        rows, columns = np.divmod(indices, self.shape[0])
        corners = np.stack([columns, rows, columns + 1, rows + 1], -1)
        return corners * np.tile(self.size, 2) // np.tile(self.shape, 2)

    def find_index(self, point: ArrayLike) -> int:
        cell = np.multiply(point, self.shape) // self.size
        column, row = cell.clip(0, np.subtract(self.shape, 1))
        return int(row * self.shape[0] + column)
