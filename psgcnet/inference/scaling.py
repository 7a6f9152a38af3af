"""The scale at which an image is counted: the model's choice, or the user's."""

import math
from dataclasses import dataclass

from psgcnet.errors import ParameterError
from psgcnet.media.images import ImageSource
from psgcnet.model.metadata import Preprocessing

_MIN_SCALE, _MAX_SCALE = 0.001, 32
_MAX_GSD_RATIO = 1.3  # at 1.5 times its GSD, `trees` counts 23% too few on validation tiles


@dataclass(frozen=True)
class Scaling:
    preprocessing: Preprocessing
    scale: float | None = None
    resolution: float | None = None  # meters per pixel

    def __post_init__(self) -> None:
        if self.scale is not None and self.resolution is not None:
            raise ParameterError("`scale` and `resolution` exclude each other", "omit one")
        if self.scale is not None and not _MIN_SCALE <= self.scale <= _MAX_SCALE:
            raise ParameterError(
                f"`scale` must be from {_MIN_SCALE} to {_MAX_SCALE}, got {self.scale}"
            )
        if self.resolution is None:
            return
        if not 0 < self.resolution < math.inf:
            raise ParameterError(f"`resolution` must be > 0, got {self.resolution}")
        if not self.preprocessing.ground_resolution:
            cause = "`resolution` requires a model that was trained on georeferenced images"
            raise ParameterError(cause, "use `scale`")
        if self.resolution > _MAX_SCALE * self.preprocessing.ground_resolution:
            raise ParameterError(
                f"`resolution` {self.resolution} is over {_MAX_SCALE} times the model's "
                f"{self.preprocessing.ground_resolution:.3g} m",
                "give it in meters per pixel",
            )

    @property
    def is_identity(self) -> bool:
        """Whether no image without a georeference is resized."""
        if self.scale is not None:
            return self.scale == 1
        return self.preprocessing.scale == 1 and not (
            self.preprocessing.short_side or self.resolution
        )

    def is_known(self, image: ImageSource) -> bool:
        """Whether the user or the georeference determines the scale of `image`."""
        has_gsd = image.ground_resolution and self.preprocessing.ground_resolution
        return bool(self.scale or self.resolution or has_gsd)

    def compute_scales(self, image: ImageSource) -> tuple[float, float]:
        if self.scale is not None:
            return self.scale, self.scale
        return self.preprocessing.compute_scales(image.size, self._get_gsd(image))

    def is_too_coarse(self, image: ImageSource, max_training_gsd: float | None) -> bool:
        """Whether `image` has less detail than in training, which resampling cannot restore."""
        gsd = self._get_gsd(image)
        limit = max_training_gsd or self.preprocessing.ground_resolution
        return bool(self.scale is None and gsd and limit and max(gsd) > _MAX_GSD_RATIO * limit)

    def _get_gsd(self, image: ImageSource) -> tuple[float, float] | None:
        return (self.resolution, self.resolution) if self.resolution else image.ground_resolution
