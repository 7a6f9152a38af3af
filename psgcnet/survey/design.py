"""A survey's design: every window with its model count, in the order of drawing."""

import json
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from psgcnet.atomic import atomic_write
from psgcnet.errors import InputError, MissingFileError, summarize_exception

if TYPE_CHECKING:
    from shapely import Geometry

DESIGN_NAME = "design.npz"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class SurveyInput:
    name: str
    path: str  # absolute
    size: tuple[int, int]
    unique_area: str | None  # WKB in hexadecimal; see `Task.unique_area`
    corners: list[list[float]] | None  # top left, top right and bottom left, in degrees

    def get_area(self) -> "Geometry":
        """Return the pixels that belong to this input."""
        import shapely

        if self.unique_area is None:
            return shapely.box(0, 0, *self.size)
        return shapely.from_wkb(self.unique_area)


@dataclass(frozen=True)
class Design:
    key: str  # a digest of the inputs, the model and the options
    model: str
    seed: int
    classes: list[str]
    inputs: list[SurveyInput]
    sample_count: int  # the first windows are the samples
    input_indices: NDArray[np.int64]  # (windows,)
    boxes: NDArray[np.int64]  # (windows, 4)
    class_counts: NDArray[np.float64]  # (windows, classes)
    probabilities: NDArray[np.float64]  # (windows,), in the first draw

    @staticmethod
    def get_sample_name(index: int) -> str:
        return f"sample_{index + 1:03}"

    def get_input(self, index: int) -> SurveyInput:
        return self.inputs[self.input_indices[index]]

    def save(self, directory: Path) -> None:
        fields = asdict(self) | {"format_version": _FORMAT_VERSION}
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        header = json.dumps({name: fields[name] for name in fields.keys() - arrays.keys()})
        with atomic_write(directory / DESIGN_NAME) as path:
            np.savez_compressed(path, allow_pickle=False, header=np.bytes_(header), **arrays)

    @classmethod
    def load(cls, directory: Path) -> Self:
        path = directory / DESIGN_NAME
        if not path.is_file():
            remedy = "name a directory that 'psgcnet survey sample' wrote"
            raise MissingFileError(f"has no {DESIGN_NAME}", remedy, path=directory)
        try:
            with path.open("rb") as file, np.load(file) as archive:
                arrays = dict(archive)
            fields = json.loads(arrays.pop("header").item())
            version = fields.pop("format_version")
            if version <= _FORMAT_VERSION:
                inputs = [SurveyInput(**item) for item in fields.pop("inputs")]
                return cls(inputs=inputs, **fields, **arrays)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            cause = f"is not a survey design ({summarize_exception(error)})"
            raise InputError(cause, "copy it again", path=path) from error
        raise InputError(f"has the newer format version {version}", "upgrade psgcnet", path=path)
