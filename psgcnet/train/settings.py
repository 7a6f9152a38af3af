"""Training settings, declared once. The command line, the recipes and the docs read them here."""

import math
from dataclasses import Field, dataclass, field, fields
from typing import Any

from psgcnet.errors import ParameterError
from psgcnet.model.metadata import FEATURE_STRIDE, TIMM_PREFIX

DEFAULT_STEPS = 5000


def _declare_setting(
    default: Any, help: str, *, choices: tuple[str, ...] = (), allow_zero: bool = False
) -> Any:
    """A numeric setting must be positive, or non-negative with `allow_zero`."""
    return field(
        default=default, metadata={"help": help, "choices": choices, "allow_zero": allow_zero}
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    steps: int | None = _declare_setting(
        None, f"Stop after this many steps. Without a limit, {DEFAULT_STEPS}."
    )
    epochs: int | None = _declare_setting(None, "Stop after this many crops per image.")
    minutes: float | None = _declare_setting(
        None, "Stop after this wall time, which then drives the schedule."
    )
    seed: int = _declare_setting(
        0, "Seeds the initialization and the augmentation.", allow_zero=True
    )

    backbone: str | None = _declare_setting(
        None,
        "By default vgg19 on a CUDA GPU, and mobilenet elsewhere.",
        choices=("vgg19", "vgg16", "alexnet", "resnet18", "mobilenet", f"{TIMM_PREFIX}NAME"),
    )
    psm: bool = _declare_setting(True, "Use the pyramidal scale module.")
    gcm: bool = _declare_setting(True, "Use the global context module.")
    merge_classes: bool = _declare_setting(
        False, "Count all classes in one density map, instead of one map for each."
    )
    context: int | None = _declare_setting(
        None,
        "The side of the pooling windows; by default the crop's. 0 pools the whole image.",
        allow_zero=True,
    )
    weights: str = _declare_setting(
        "imagenet", "The backbone's pretrained weights: imagenet, random, or a file."
    )
    init: str | None = _declare_setting(None, "Fine-tune this checkpoint or bundled model.")
    teacher: str | None = _declare_setting(
        None, "Also learn the density maps of this checkpoint or bundled model (distillation)."
    )

    scale: float | None = _declare_setting(
        None, "Resize images by this factor; by default from the point spacing."
    )
    short_side: int | None = _declare_setting(None, "Downscale images whose short side is longer.")
    crop: int = _declare_setting(256, "The side of the training crops, a multiple of 16.")
    crop_height: int | None = _declare_setting(
        None, "The height of the crops, if they are not square."
    )
    zoom: float = _declare_setting(1.25, "Scale jitter: crops are resized by 1 / zoom to zoom.")
    around_points: float = _declare_setting(
        0.5, "The fraction of crops placed over an object.", allow_zero=True
    )
    hard_negatives: float = _declare_setting(
        0.0, "The fraction of crops placed over false positives of `init`.", allow_zero=True
    )
    colour: float = _declare_setting(
        0.2, "Color jitter: the log range of brightness, contrast and tint.", allow_zero=True
    )
    turns: bool | None = _declare_setting(
        None, "Augment with 90-degree rotations; by default if the images are georeferenced."
    )
    rotation: float = _declare_setting(
        0.0,
        "Rotate crops by up to this many degrees; with `turns`, 45 gives every angle.",
        allow_zero=True,
    )

    loss: str = _declare_setting(
        "bayesian+",
        "The last two regress Gaussian density maps, of fixed and of adaptive width.",
        choices=("bayesian+", "bayesian", "gaussian", "adaptive"),
    )
    sigma: float = _declare_setting(8.0, "The standard deviation of a point's Gaussian, in pixels.")
    margin: float = _declare_setting(
        0.15, "The background margin, as a fraction of the crop's short side."
    )
    count_weight: float = _declare_setting(
        1.0, "The weight of the total count error (lambda).", allow_zero=True
    )
    class_weight: float = _declare_setting(1.0, "The weight of the classes' cross-entropy.")
    loss_backend: str = _declare_setting(
        "auto", "Triton on a CUDA GPU by default.", choices=("auto", "triton", "tiled", "reference")
    )

    batch: int = _declare_setting(8, "The batch size of each process.")
    learning_rate: float | None = _declare_setting(
        None, "By default 1e-3 for resnet18 and mobilenet, 5e-4 for timm/NAME, and else 5e-5."
    )
    weight_decay: float = _declare_setting(
        0.01, "AdamW's weight decay; 0 gives Adam.", allow_zero=True
    )
    schedule: str = _declare_setting(
        "cosine", "Cosine includes warm-up and gradient clipping.", choices=("cosine", "constant")
    )
    freeze: float = _declare_setting(
        0.5, "The fraction of the run after which BatchNorm statistics are frozen.", allow_zero=True
    )
    average: bool = _declare_setting(
        True, "Use an exponential moving average (EMA) of the weights."
    )
    calibrate: bool = _declare_setting(
        True, "Scale each validated network to remove its bias on training images."
    )
    validations: int = _declare_setting(4, "The number of validations, including the final one.")

    device: str = _declare_setting("auto", "auto, cpu, cuda or cuda:N.")
    precision: str = _declare_setting(
        "auto",
        "auto uses mixed precision where the hardware supports it.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    compile: bool = _declare_setting(False, "Use torch.compile, which takes minutes to start.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None and not isinstance(value, bool):
                _validate_setting(setting, value)

    @property
    def crop_size(self) -> tuple[int, int]:
        return self.crop, self.crop_height or self.crop


def _validate_setting(setting: Field, value: Any) -> None:
    name, choices = f"`{setting.name}`", setting.metadata["choices"]
    is_timm_model = setting.name == "backbone" and value.startswith(TIMM_PREFIX)
    if choices and value not in choices and not is_timm_model:
        raise ParameterError(f"{name} must be one of {', '.join(choices)}, got {value}")
    if isinstance(value, str):
        return
    if setting.metadata["allow_zero"]:
        if not 0 <= value < math.inf:
            raise ParameterError(f"{name} must be >= 0, got {value}")
    elif not 0 < value < math.inf:
        raise ParameterError(f"{name} must be > 0, got {value}")
    if setting.name in ("crop", "crop_height", "context") and value % FEATURE_STRIDE:
        raise ParameterError(f"{name} must be a multiple of {FEATURE_STRIDE}, got {value}")
