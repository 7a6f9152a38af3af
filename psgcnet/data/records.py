"""The data records: annotations as read from a label file, validated samples, and problems."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psgcnet.errors import PsgcnetError
from psgcnet.media.files import normalize_name
from psgcnet.media.images import ImageSource
from psgcnet.media.pixels import Box, Size

type Points = NDArray[np.float64]  # (N, 2), x and y

_KEY_BYTES = 4096


class PointAnnotation(NamedTuple):
    """One annotated object."""

    point: ArrayLike  # x and y
    class_name: str = ""
    row: int | None = None  # its line number, in line-based formats
    area: float = 0  # its weight in a group of shapes


@dataclass(frozen=True)
class ImageAnnotations:
    """The annotations of one image, before validation. Every reader returns these."""

    image_name: str  # as written in the label file: a path, a file name or a stem
    points: Points
    class_names: NDArray[np.str_] | None = None  # (N,)
    rows: NDArray[np.int_] | None = None  # (N,)
    # "pixels", "fractions" of the image size, a CRS, or "undeclared": pixels or map coordinates
    units: str = "pixels"
    size: Size | None = None  # the image size that the label file declares
    is_exif_transposed: bool = True  # whether this format's tools apply the EXIF orientation
    split: str | None = None
    video: str | None = None
    part_classes: frozenset[str] = frozenset()  # parts of other objects; not counted by default
    warning: str | None = None
    ignored_regions: list[Points] = field(default_factory=list)  # polygons, in `units`
    fallback_name: str | None = None  # used if no image matches `image_name`
    frame: int | None = None  # if set, `image_name` is the directory of a sequence's frames
    repeated_row_count: int = 0  # the rows that the reader dropped as duplicates

    @classmethod
    def from_points(
        cls, image_name: str, annotations: Sequence[PointAnnotation], **fields: Any
    ) -> Self:
        points = np.array([annotation.point for annotation in annotations], np.float64)
        names = [str(annotation.class_name or "") for annotation in annotations]
        rows = [annotation.row for annotation in annotations]
        return cls(
            image_name,
            points.reshape(len(annotations), 2),
            class_names=np.array([name.strip() for name in names]) if any(names) else None,
            rows=np.array(rows) if any(rows) else None,
            **fields,
        )

    @property
    def crs(self) -> str | None:
        return None if self.units in ("pixels", "fractions", "undeclared") else self.units

    def get_class_names(self) -> NDArray[np.str_]:
        """Return the (N,) class names. A point without a class has the empty name."""
        return np.full(len(self.points), "") if self.class_names is None else self.class_names


class Match(NamedTuple):
    """One image's annotations, their label file, and the image file if it was found."""

    label_path: Path
    annotations: ImageAnnotations
    image_path: Path | None


@dataclass(frozen=True, eq=False)
class Sample:
    """An image, or a region of one, with its points in the pixels of the EXIF-transposed image."""

    path: Path
    name: str  # the image's path relative to the dataset
    image: ImageSource
    points: Points
    box: Box  # the region
    split: str | None = None  # "train", "val", "test" or "unused"
    video: str | None = None
    # Polygons in image pixels that are neither objects nor background. `points` has none in them.
    ignored_regions: list[Points] = field(default_factory=list)
    # Shared by the frames of one clip, duplicates and augmented copies. None if independent.
    group: str | None = None
    split_key: str | None = None  # hashed to assign the split; the default is the stem
    segment: int | None = None  # if the training data is one clip: which tenth of it
    class_names: NDArray[np.str_] | None = None  # (N,), as labeled; None if the labels have none

    def select_points(self, selection: NDArray) -> Self:
        """Return the sample with the points that a mask or an array of indices selects."""
        class_names = None if self.class_names is None else self.class_names[selection]
        return replace(self, points=self.points[selection], class_names=class_names)

    def compute_key(self) -> str:
        """Hash the file's name, size and middle bytes, and `box`, but not its labels or directory.

        Checkpoints store this value, so the algorithm must not change.
        """
        byte_count = self.path.stat().st_size
        box = [round(value) for value in self.box]
        digest = hashlib.sha1(f"{normalize_name(self.path.name)} {byte_count} {box}".encode())
        digest.update(self.read_middle_bytes())
        return digest.hexdigest()[:12]

    def read_middle_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.path.stat().st_size // 2)
            return file.read(_KEY_BYTES)


@dataclass(frozen=True)
class Problem:
    """An error invalidates training and evaluation. A warning reports an omission or assumption."""

    severity: Literal["error", "warning"]
    file: Path
    cause: str
    remedy: str | None = None
    row: int | None = None

    @property
    def message(self) -> str:
        """The cause and the remedy, without the location."""
        return self.cause if self.remedy is None else f"{self.cause}; {self.remedy}"

    def __str__(self) -> str:
        location = self.file if self.row is None else f"{self.file}, row {self.row}"
        return f"{location}: {self.message}"

    @classmethod
    def from_error(cls, error: PsgcnetError | OSError, default_path: Path) -> Self:
        if isinstance(error, PsgcnetError):
            path = Path(error.path or default_path)
            return cls("error", path, error.cause, error.remedy, error.row)
        return cls("error", default_path, f"cannot be read ({error.strerror or error})")
