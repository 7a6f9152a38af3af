"""Convolutional timm models as backbones, through `features_only`."""

from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from psgcnet.errors import ParameterError, summarize_exception
from psgcnet.model.backbone_config import Backbone
from psgcnet.model.depthwise import DepthwiseConv2d
from psgcnet.model.metadata import FEATURE_STRIDE, STRIDE, TIMM_PREFIX
from psgcnet.model.window_pooling import WindowedSqueezeExcite

_PRIME = 101  # divides the probe's width at every stride, and hardly any channel count
_PROBE_SIZE = (3 * FEATURE_STRIDE, _PRIME * FEATURE_STRIDE)
_REDUCTIONS = ("mean", "sum", "norm", "max", "std", "var", "pool", "matmul")
_GLOBAL_OPERATIONS = ("group_norm", "instance_norm", "scaled_dot_product_attention", "softmax")
_MAX_NARROW_CHANNELS = 256  # a backbone with more output channels gets the wider head
_REMEDY = "use a convolutional model, such as timm/convnext_atto or timm/resnet34"


@cache
def describe_timm_backbone(name: str) -> Backbone:
    """Raise ParameterError unless the model has local feature maps at strides 8 and 16."""
    _measure_strides(name)
    with torch.device("meta"):
        model = _create_feature_extractor(name)
    skip_channels, out_channels = model.feature_info.channels()
    return Backbone(
        build=partial(_build, name),
        pretrained_name=name,
        out_channels=out_channels,
        head_channels=128 if out_channels <= _MAX_NARROW_CHANNELS else 256,
        merge_kernel_size=1,
        decoder_batch_norm=True,
        skip_channels=skip_channels,
        learning_rate=5e-4,
        mean=model.pretrained_cfg["mean"],
        std=model.pretrained_cfg["std"],
    )


def _create_feature_extractor(name: str) -> Any:
    """Return the model without its layers after stride 16."""
    import timm

    indices = _find_feature_indices(name)
    model: Any = timm.create_model(name, features_only=True, out_indices=indices)
    # EfficientNet and MobileNet keep, and run, the stages after their last requested one.
    if isinstance(stages := getattr(model, "blocks", None), nn.Sequential):
        del stages[model.feature_info.get_dicts()[-1]["stage"] :]
    return model


@cache
def _find_feature_indices(name: str) -> tuple[int, ...]:
    import timm

    # A checkpoint holds this name, so it must not select a repository ("hf-hub:") or a directory.
    if ":" in name or not timm.is_model(name):
        cause = f"unknown `backbone` {TIMM_PREFIX + name!r}"
        raise ParameterError(cause, "timm.list_models() gives the names")
    try:
        with torch.device("meta"):
            feature_info: Any = timm.create_model(name, features_only=True).feature_info
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        raise _create_refusal(name, summarize_exception(error)) from error
    # The last feature map at each stride.
    indices = {info["reduction"]: index for index, info in enumerate(feature_info.info)}
    if not {STRIDE, FEATURE_STRIDE} <= indices.keys():
        raise _create_refusal(name, f"its feature maps have the strides {sorted(indices)}")
    return indices[STRIDE], indices[FEATURE_STRIDE]


def _create_refusal(name: str, cause: str) -> ParameterError:
    return ParameterError(f"{TIMM_PREFIX}{name} cannot be a backbone: {cause}", _REMEDY)


@cache
def _measure_strides(name: str) -> dict[str, int]:
    """Return the stride of each squeeze-and-excitation block, by its path.

    Raise unless all other layers are local. A global operation would make the count depend on the
    image's size and on its tiling.
    """
    from timm.layers import SEModule
    from timm.models._efficientnet_blocks import SqueezeExcite

    strides = {}

    def record_stride(path: str, x: torch.Tensor) -> torch.Tensor:
        strides[path] = _PROBE_SIZE[0] // x.shape[2]
        return x

    with torch.device("meta"):
        model = _create_feature_extractor(name).eval()
    for path, block in model.named_modules():
        if type(block) in (SEModule, SqueezeExcite):
            block.forward = partial(record_stride, path)
    try:
        with _GlobalOperationFinder() as finder, torch.no_grad():
            outputs = model(torch.zeros(1, 3, *_PROBE_SIZE, device="meta"))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise _create_refusal(name, "it does not accept images of any size") from error
    if finder.name is not None:
        raise _create_refusal(name, f"it applies {finder.name} across the whole image")
    for output, stride in zip(outputs, (STRIDE, FEATURE_STRIDE), strict=True):
        if output.shape[2:] != tuple(side // stride for side in _PROBE_SIZE):
            raise _create_refusal(name, f"its feature map is not 1/{stride} of the image")
    return strides


class _GlobalOperationFinder(TorchFunctionMode):
    """Finds the first operation that combines all positions of a feature map."""

    name: str | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **(kwargs or {}))
        name = function.__name__
        is_pooled = (
            any(operation in name for operation in _REDUCTIONS)
            and _depends_on_image_size(args[0])
            and isinstance(output, torch.Tensor)
            and not _depends_on_image_size(output)
        )
        if is_pooled or name in _GLOBAL_OPERATIONS:
            self.name = self.name or name
        return output


def _depends_on_image_size(value: object) -> bool:
    """Whether a tensor has an axis that is a multiple of the probe's prime factor."""
    return isinstance(value, torch.Tensor) and any(side % _PRIME == 0 for side in value.shape)


def _build(name: str, context: int | None) -> nn.Module:
    model: nn.Module = _create_feature_extractor(name)
    strides = _measure_strides(name)
    for path, layer in list(model.named_modules()):
        if path in strides:
            window = None if context is None else context // strides[path]
            model.set_submodule(path, WindowedSqueezeExcite(layer, window))
        elif type(layer) is nn.Conv2d and _is_plain_depthwise(layer):
            model.set_submodule(path, DepthwiseConv2d(layer))
    return model


def _is_plain_depthwise(conv: nn.Conv2d) -> bool:
    side = conv.kernel_size[0]
    return (
        conv.groups == conv.in_channels == conv.out_channels
        and side > 1
        and conv.kernel_size == (side, side)
        and conv.padding == ((side - 1) / 2,) * 2
        and conv.dilation == (1, 1)
    )
