"""Model metadata, which checkpoints and exports store in the same format."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, Self

from psgcnet.errors import InputError

FORMAT_VERSION = 2
MAX_CLASSES = 100
TIMM_PREFIX = "timm/"  # of a backbone's name
STRIDE = 8  # input pixels per density map cell
FEATURE_STRIDE = 16  # input pixels per cell of the backbone's last feature map
UNNAMED_CLASS = "object"  # the only class of a model whose labels had none, or were merged

_GSD_TOLERANCE = 0.01  # a smaller relative difference from the training GSD is not resampled

# The types that loading accepts for the fields of Architecture and Preprocessing.
_FIELD_TYPES: dict[str, dict[str, type | UnionType]] = {
    "architecture": {
        "backbone": str,
        "psm": int,
        "gcm": int,
        "context": int | None,
        "class_count": int,
        "head_channels": int | None,
    },
    "preprocessing": {
        "scale": int | float,
        "ground_resolution": int | float | None,
        "white_level": int | float | None,
        "short_side": int | float | None,
    },
}


def compute_density_size(pixels: int) -> int:
    """Return the number of density map cells that cover a length in pixels."""
    return -(-pixels // STRIDE)


@dataclass(frozen=True)
class Architecture:
    """The arguments of `PSGCNet`."""

    backbone: str = "vgg19"
    psm: bool = True
    gcm: bool = True
    context: int | None = None
    class_count: int = 1
    head_channels: int | None = None


@dataclass(frozen=True)
class Preprocessing:
    """How an image is resized and normalized before inference."""

    scale: float = 1.0  # the resize factor
    ground_resolution: float | None = None  # the training GSD in meters per pixel, before resizing
    white_level: float | None = None  # the value mapped to 255 in high-bit-depth training images
    short_side: int | None = None  # the maximum length of the shorter side, after resizing

    def compute_scales(
        self, size: tuple[int, int], ground_resolution: tuple[float, float] | None
    ) -> tuple[float, float]:
        """Return the x and y resize factors that give objects the size they had in training."""
        scale = min(self.scale, (self.short_side or math.inf) / min(size))
        if not (ground_resolution and self.ground_resolution):
            return scale, scale
        ratios = [gsd / self.ground_resolution for gsd in ground_resolution]
        scale_x, scale_y = (
            scale if abs(ratio - 1) < _GSD_TOLERANCE else scale * ratio for ratio in ratios
        )
        return scale_x, scale_y


@dataclass(frozen=True)
class Metadata:
    architecture: Architecture
    preprocessing: Preprocessing = Preprocessing()
    training: dict[str, Any] = field(default_factory=dict)  # settings and step count
    validation: dict[str, Any] = field(default_factory=dict)  # validation metrics
    export: dict[str, Any] = field(default_factory=dict)  # precision and engine build information
    domain: dict[str, Any] = field(default_factory=dict)  # statistics for the domain check, if any
    # The name of each density map, in order, with the dataset's classes that it counts.
    classes: dict[str, list[str]] = field(default_factory=lambda: {UNNAMED_CLASS: []})

    def to_dict(self) -> dict[str, Any]:
        return {"format": "psgcnet", "format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, content: Any, path: Path) -> Self:
        """Validate and convert the output of `to_dict`. `path` is for error messages."""
        if not isinstance(content, dict) or content.get("format") != "psgcnet":
            remedy = "use one from 'psgcnet train' or 'psgcnet export'"
            raise InputError("not a psgcnet model", remedy, path=path)

        version = content.get("format_version")
        if not isinstance(version, int):
            raise _create_metadata_error("format_version", version, path)
        if version > FORMAT_VERSION:
            cause = f"has format version {version}, and this release reads up to {FORMAT_VERSION}"
            raise InputError(cause, "upgrade psgcnet", path=path)

        architecture = Architecture(**_get_section(content, "architecture", path))
        training = _get_section(content, "training", path)
        classes = content.get("classes") or merge_classes(training.get("classes", []))
        if not _are_valid_classes(classes, architecture.class_count):
            raise _create_metadata_error("classes", classes, path)
        return cls(
            architecture=architecture,
            preprocessing=Preprocessing(**_get_section(content, "preprocessing", path)),
            training=training,
            validation=_get_section(content, "validation", path),
            export=_get_section(content, "export", path),
            domain=_get_section(content, "domain", path) if version >= 2 else {},
            classes=classes,
        )


def merge_classes(names: list[str]) -> dict[str, list[str]]:
    """Return the `classes` of a model with one density map for all of `names`."""
    if isinstance(names, list) and len(names) == 1:
        return {str(names[0]) or UNNAMED_CLASS: names}
    return {UNNAMED_CLASS: names}


def _are_valid_classes(classes: object, class_count: int) -> bool:
    if not isinstance(classes, dict) or len(classes) != class_count:
        return False
    return all(
        isinstance(members, list) and all(isinstance(text, str) for text in (name, *members))
        for name, members in classes.items()
    )


def _get_section(content: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    section = content.get(name)
    if not isinstance(section, dict):
        raise _create_metadata_error(name, section, path)
    if field_types := _FIELD_TYPES.get(name):
        for key, value in section.items():
            if key not in field_types or not isinstance(value, field_types[key]):
                raise _create_metadata_error(f"{name}.{key}", value, path)
    return dict(section)


def _create_metadata_error(key: str, value: object, path: Path) -> InputError:
    return InputError(f"has invalid metadata ({key} = {value!r:.60})", "copy it again", path=path)
