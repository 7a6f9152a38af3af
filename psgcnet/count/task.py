"""The options of a counting job, and the description of one input and its output paths."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from psgcnet.count.point_writers import POINT_FORMATS
from psgcnet.count.regions import Regions
from psgcnet.errors import ParameterError
from psgcnet.hashing import hash_bytes
from psgcnet.media.video import is_video
from psgcnet.model.metadata import UNNAMED_CLASS
from psgcnet.output_directory import Origin, write_output

if TYPE_CHECKING:
    from shapely import Geometry

# Files with these suffixes are outputs, so a directory's listing of inputs omits them.
OUTPUT_SUFFIXES = (".overlay.jpg", ".overlay.mp4", ".plot.png", ".density.tif", ".density.npy")

_CACHE_DIRECTORY_NAME = ".done"
_IMAGE_SUFFIXES = (".overlay.jpg", ".density.tif", ".density.npy")
_FRAME_SUFFIXES = (".plot.png", ".overlay.mp4", ".density.npz", ".csv")


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What a job computes and writes. The repr is hashed into the result cache's keys."""

    regions: Regions | None = None
    every: int = 1  # count every Nth frame of a video or a stream
    overlays: bool = False
    density: bool = False
    points: str | None = None  # a key of POINT_FORMATS
    report: bool = False

    def __post_init__(self) -> None:
        if self.points is not None and self.points not in POINT_FORMATS:
            choices = ", ".join(POINT_FORMATS)
            raise ParameterError(f"`points` must be one of {choices}, got {self.points!r}")
        if self.every < 1:
            raise ParameterError(f"`every` must be >= 1, got {self.every}")


@dataclass(frozen=True)
class Task:
    """One input. The methods that return output paths require an `output_directory`."""

    name: str  # as the user gave it, but without a URL's password
    path: Path  # absolute; a placeholder for a live stream
    options: Wanted
    output_directory: Path | None = None
    output_stem: Path = Path()  # relative to output_directory
    result_key: str | None = None  # a digest of the model and the input; None if never reusable
    class_names: tuple[str, ...] = (UNNAMED_CLASS,)  # the model's
    is_stream: bool = False
    unique_area: "Geometry | None" = None  # the pixels that no earlier raster shows; None for all
    overlapping_photo: str | None = None  # the name of one that may show the same ground

    @property
    def has_frames(self) -> bool:
        return self.is_stream or is_video(self.path)

    @property
    def source(self) -> str:
        """Identifies the input in the records of its outputs."""
        return self.name if self.is_stream else str(self.path.resolve())

    def write_output(self, suffix: str) -> AbstractContextManager[Path]:
        return write_output(self.get_output_path(suffix), Origin(self.source, self.result_key))

    def get_output_path(self, suffix: str) -> Path:
        assert self.output_directory is not None
        return self.output_directory / f"{self.output_stem}{suffix}"

    def get_cache_path(self, suffix: str) -> Path:
        assert self.output_directory is not None
        stem = hash_bytes(bytes(self.output_stem))[:24]
        return self.output_directory / _CACHE_DIRECTORY_NAME / f"{stem}{suffix}"

    @property
    def thumbnail_path(self) -> Path:
        """The report's thumbnail, which is cached for runs that skip this input."""
        return self.get_cache_path(".thumbnail")

    def list_requested_suffixes(self) -> list[str]:
        """An image has only one of the two density suffixes, depending on its georeference."""
        options = self.options
        suffixes = [".plot.png"] if self.has_frames else []
        if options.overlays:
            suffixes.append(".overlay.mp4" if self.has_frames else ".overlay.jpg")
        if options.density:
            suffixes += [".density.npz"] if self.has_frames else [".density.tif", ".density.npy"]
        if options.points == "csv" or (options.points and not self.has_frames):
            suffixes.append(POINT_FORMATS[options.points].suffix)
        return suffixes

    def list_existing_outputs(self) -> list[Path]:
        """Return the files that have the name of one of this input's outputs, under any options."""
        point_suffixes = tuple(format.suffix for format in POINT_FORMATS.values())
        suffixes = _FRAME_SUFFIXES if self.has_frames else _IMAGE_SUFFIXES + point_suffixes
        return [path for path in map(self.get_output_path, suffixes) if path.exists()]
