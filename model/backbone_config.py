"""The description of a backbone, and of the head that suits it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Backbone:
    # Takes the context window's size in pixels. The module returns the feature maps at strides 8
    # and 16; the first may be None if there are no `skip_channels`.
    build: Callable[[int | None], nn.Module]
    pretrained_name: str  # a timm model name, or "torchvision/" and a torchvision weights name
    out_channels: int
    head_channels: int  # the width of PSM, GCM and the decoder's input
    merge_kernel_size: int = 3  # of the convolution that merges PSM's two branches
    decoder_batch_norm: bool = False
    skip_channels: int | None = None  # of the stride-8 features, if the decoder adds them
    learning_rate: float = 5e-5  # the default for training
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # of the pretraining images
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
