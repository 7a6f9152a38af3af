"""The settings of an export."""

from dataclasses import dataclass

from psgcnet.errors import ParameterError
from psgcnet.export.engine_builder import OptimizationProfile
from psgcnet.media.pixels import Size

_MIN_SIDE = 64


@dataclass(frozen=True, kw_only=True)
class Target:
    """Sizes are (width, height)."""

    format: str = "engine"  # or "onnx"
    precision: str | None = None  # by default fp16 for an engine, and fp32 for ONNX alone
    size: Size = (1920, 1080)
    min_size: Size = (256, 256)
    max_size: Size = (2048, 2048)
    batch: int = 1
    fixed: bool = False  # accept only one frame of `size`

    def __post_init__(self) -> None:
        if self.format not in ("engine", "onnx"):
            raise ParameterError(f"`format` must be engine or onnx, got {self.format}")
        if self.precision not in (None, "fp32", "fp16", "int8"):
            raise ParameterError(f"`precision` must be fp32, fp16 or int8, got {self.precision}")
        for name in ("size", "min_size", "max_size"):
            width, height = getattr(self, name)
            if min(width, height) < _MIN_SIDE:
                raise ParameterError(
                    f"`{name}` must be at least {_MIN_SIDE}x{_MIN_SIDE}, got {width}x{height}"
                )
        if self.batch < 1:
            raise ParameterError(f"`batch` must be >= 1, got {self.batch}")
        if self.fixed and self.batch > 1:
            raise ParameterError(f"`fixed` requires `batch` 1, got {self.batch}", "omit one")

    @property
    def resolved_precision(self) -> str:
        return self.precision or ("fp16" if self.format == "engine" else "fp32")

    @property
    def float_precision(self) -> str:
        """Of the layers that are not quantized. In an INT8 engine they are FP16."""
        if self.resolved_precision == "int8":
            return "fp16" if self.format == "engine" else "fp32"
        return self.resolved_precision

    @property
    def profile(self) -> OptimizationProfile:
        """The range of sizes is widened to contain `size`."""
        if self.fixed:
            return OptimizationProfile(self.size, self.size, self.size, 1)
        width, height = self.size
        min_size = (min(self.min_size[0], width), min(self.min_size[1], height))
        max_size = (max(self.max_size[0], width), max(self.max_size[1], height))
        return OptimizationProfile(min_size, self.size, max_size, self.batch)
