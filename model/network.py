"""The PSGCNet architecture.

Section and equation numbers refer to Gao et al., "PSGCNet: A Pyramidal Scale and Global Context
Guided Network for Dense Object Counting in Remote-Sensing Images", IEEE TGRS 2022.
"""

import math
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from psgcnet.errors import ParameterError
from psgcnet.model.backbones import get_backbone
from psgcnet.model.metadata import FEATURE_STRIDE, MAX_CLASSES, STRIDE, Architecture
from psgcnet.model.window_pooling import apply_pooled_branch, crop_top_left, gate_by_window

_EPSILON = 1e-5
_PYRAMID_LEVELS = ((3, 1), (5, 4), (7, 8), (9, 16))  # kernel size, groups
_POOLED_SIZE = 9
_HEAD_WIDTHS = (32, 64, 128, 256, 512)
# Adam's steps have a fixed size, so this is the classifier's relative learning rate.
_LOGIT_GAIN = 8


def _build_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    *,
    groups: int = 1,
    batch_norm: bool = True,
) -> nn.Sequential:
    """Build a convolution with "same" padding, an optional BatchNorm and a ReLU."""
    conv = nn.Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        padding=kernel_size // 2,
        groups=groups,
        bias=not batch_norm,
    )
    if batch_norm:
        return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
    return nn.Sequential(conv, nn.ReLU(inplace=True))


class Pyramid(nn.Module):
    """One branch of PSM: 1x1 convolution, pyramidal convolution, 1x1 convolution."""

    def __init__(self, channels: int, hidden_channels: int) -> None:
        super().__init__()
        level_channels = hidden_channels // len(_PYRAMID_LEVELS)
        self.reduce = _build_conv_block(channels, hidden_channels, 1)
        self.levels = nn.ModuleList(
            _build_conv_block(
                hidden_channels,
                level_channels,
                kernel_size,
                groups=math.gcd(groups, level_channels),
            )
            for kernel_size, groups in _PYRAMID_LEVELS
        )
        self.expand = _build_conv_block(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return self.expand(torch.cat([level(x) for level in self.levels], dim=1))


class PyramidalScale(nn.Module):
    """PSM, section III-B: a local branch, and a global branch on features pooled to 9x9."""

    def __init__(self, channels: int, window: int | None, merge_kernel_size: int) -> None:
        super().__init__()
        self.window = window
        self.local = Pyramid(channels, channels // 4)
        self.pooled = Pyramid(channels, channels)
        self.merge = _build_conv_block(2 * channels, channels, merge_kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        global_features = apply_pooled_branch(x, _POOLED_SIZE, self.pooled, self.window)
        return self.merge(torch.cat([self.local(x), global_features], dim=1))


class GlobalContext(nn.Module):
    """GCM, section III-C: gates each channel of `x` by the channel norms of `features`."""

    def __init__(self, channels: int, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.alpha = nn.Parameter(torch.ones(channels, 1, 1))
        self.kernel = nn.Parameter(torch.tensor([0.25, 1.0, 0.25]))
        self.weight = nn.Parameter(torch.zeros(channels, 1, 1))
        self.beta = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x: Tensor, features: Tensor) -> Tensor:
        # The squares would overflow FP16. Their mean replaces the paper's sum, because the
        # normalization in equation 3 cancels the area.
        return gate_by_window(x, features.float().square(), self._compute_gate, self.window)

    def _compute_gate(self, mean_squares: Tensor) -> Tensor:
        # Equation 1: the scaled L2 norm of each channel.
        s = self.alpha * (mean_squares + _EPSILON).sqrt()
        # Equation 2: a 1D convolution along the channel axis.
        s = F.pad(s, (0, 0, 0, 0, 1, 1))
        s = self.kernel[0] * s[:, :-2] + self.kernel[1] * s[:, 1:-1] + self.kernel[2] * s[:, 2:]
        # Equation 3: channel normalization.
        s = s * (s.square().mean(1, keepdim=True) + _EPSILON).rsqrt()
        # Equation 4, plus 1: weight and beta start at zero, and a zero gate blocks all gradients.
        return 1 + torch.tanh(self.weight * s + self.beta)


class NetworkOutputs(NamedTuple):
    density: Tensor  # (B, 1, H / 8, W / 8), of the objects of all classes
    class_logits: Tensor | None  # (B, C, H / 8, W / 8); None for one class
    features: Tensor  # the backbone's feature map whose mean is the image's embedding


class PSGCNet(nn.Module):
    """Maps RGB images (B, 3, H, W) in [0, 1] to density maps (B, C, ceil(H / 8), ceil(W / 8)).

    Args:
        backbone: a key of `BACKBONES`, or "timm/NAME". Its weights are randomly initialized.
        psm: whether to use the pyramidal scale module.
        gcm: whether to use the global context module. Without both modules, this is the network
            of the Bayesian-loss paper.
        context: the size of the pooling windows in pixels, a multiple of 16. It should equal the
            training crop size. None pools over the whole image, as in the paper.
        class_count: C. One density map of all objects is divided among the classes by a softmax.
            With a regression for each class, an L1 loss can drive a rare one to zero.
        head_channels: the width of the layers after the backbone, by default the backbone's choice.
    """

    class_scales: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: str = "vgg19",
        psm: bool = True,
        gcm: bool = True,
        context: int | None = None,
        class_count: int = 1,
        head_channels: int | None = None,
    ) -> None:
        super().__init__()
        config = get_backbone(backbone)
        if not 1 <= class_count <= MAX_CLASSES:
            raise ParameterError(f"class_count must be from 1 to {MAX_CLASSES}, got {class_count}")
        if context is not None and (context <= 0 or context % FEATURE_STRIDE):
            raise ParameterError(
                f"`context` must be a positive multiple of {FEATURE_STRIDE} or None, got {context}"
            )
        if head_channels is not None and head_channels not in _HEAD_WIDTHS:
            raise ParameterError(f"head_channels must be in {_HEAD_WIDTHS}, got {head_channels}")
        self.architecture = Architecture(backbone, psm, gcm, context, class_count, head_channels)
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(3, 1, 1))

        channels = head_channels or config.head_channels
        window = None if context is None else context // FEATURE_STRIDE

        self.backbone = config.build(context)
        self.neck: nn.Module = nn.Identity()
        if config.out_channels != channels:
            self.neck = _build_conv_block(config.out_channels, channels, 1)
        self.psm: nn.Module = nn.Identity()
        if psm:
            self.psm = PyramidalScale(channels, window, config.merge_kernel_size)
        self.gcm = GlobalContext(channels, window) if gcm else None

        self.skip: nn.Module | None = None
        if config.skip_channels is not None:
            self.skip = _build_conv_block(config.skip_channels, channels, 1)

        batch_norm = config.decoder_batch_norm
        self.decoder = nn.Sequential(
            _build_conv_block(channels, channels // 2, 3, batch_norm=batch_norm),
            _build_conv_block(channels // 2, channels // 4, 3, batch_norm=batch_norm),
        )
        self.output = nn.Conv2d(channels // 4, 1, 1)
        # Small weights keep the initial count of a crop in the hundreds instead of the thousands.
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.get_parameter("bias"))

        self.classifier: nn.Conv2d | None = None
        if class_count > 1:
            self.classifier = nn.Conv2d(channels // 2, class_count, 1)
            for parameter in self.classifier.parameters():
                nn.init.zeros_(parameter)
            self.register_buffer("class_scales", torch.ones(class_count, 1, 1))  # bias correction

    def forward(self, images: Tensor, *, raw: bool = False) -> Tensor | NetworkOutputs:
        """With `raw`, return the outputs before the density is divided among the classes."""
        outputs = self._compute_outputs(images)
        return outputs if raw else self.compute_class_density(outputs)

    def compute_class_density(self, outputs: NetworkOutputs) -> Tensor:
        if outputs.class_logits is None:
            return outputs.density
        return outputs.density * outputs.class_logits.softmax(1) * self.class_scales

    def extract_features(self, images: Tensor) -> tuple[Tensor | None, Tensor]:
        """Return the backbone's feature maps at strides 8 and 16, of the padded images."""
        height, width = images.shape[2:]
        backbone_dtype = next(self.backbone.parameters()).dtype
        x = ((images - self.mean) / self.std).to(backbone_dtype)
        x = F.pad(x, (0, _compute_padding(width), 0, _compute_padding(height)))
        return self.backbone(x)

    def decode_features(self, skip_features: Tensor | None, x: Tensor) -> NetworkOutputs:
        """Run all layers after the backbone."""
        # The last features are trained to ignore all but the objects, so they distinguish domains
        # less well than those at stride 8.
        backbone_features = x if self.skip is None or skip_features is None else skip_features
        features = self.neck(x)
        x = self.psm(features)
        if self.gcm is not None:
            x = self.gcm(x, features)

        # The paper aligns corners, which shifts the features by an amount that depends on the
        # image size. With context windows, the output must not depend on that size.
        align_corners = self.architecture.context is None
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=align_corners)
        if self.skip is not None:
            x = x + self.skip(skip_features)
        hidden = self.decoder[0](x)
        x = self.decoder[1](hidden)

        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            density = self.output(x.to(self.output.weight.dtype)).abs()
        class_logits = None
        if self.classifier is not None:
            class_logits = _LOGIT_GAIN * self.classifier(hidden).to(density.dtype)
        return NetworkOutputs(density, class_logits, backbone_features)

    def _compute_outputs(self, images: Tensor) -> NetworkOutputs:
        density, class_logits, features = self.decode_features(*self.extract_features(images))
        size = [_divide_up(length, STRIDE) for length in images.shape[2:]]
        if class_logits is not None:
            class_logits = crop_top_left(class_logits, *size)
        return NetworkOutputs(crop_top_left(density, *size), class_logits, features)


def compute_flops_per_pixel(architecture: Architecture) -> float:
    """Return the FLOPs per pixel of a 1920x1080 forward pass. A multiply-add is two FLOPs."""
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), FlopCounterMode(display=False) as flop_counter:
        network = PSGCNet(**asdict(architecture)).eval()
        network(torch.empty(1, 3, 1080, 1920))
    return flop_counter.get_total_flops() / (1080 * 1920)


def _compute_padding(length: int) -> int:
    return _divide_up(length, FEATURE_STRIDE) * FEATURE_STRIDE - length


def _divide_up(length: int, divisor: int) -> int:
    # The dividend stays positive, because ONNX's integer division truncates toward zero.
    return (length + divisor - 1) // divisor
