"""Backbones: ImageNet classifiers truncated at stride 16, with their original state_dict keys."""

from collections import OrderedDict
from functools import partial
from typing import cast

from torch import Tensor, nn

from psgcnet.errors import ParameterError
from psgcnet.model.backbone_config import Backbone
from psgcnet.model.depthwise import DepthwiseConv2d
from psgcnet.model.metadata import TIMM_PREFIX
from psgcnet.model.timm_backbones import describe_timm_backbone
from psgcnet.model.window_pooling import WindowedSqueezeExcite


class _Stages(nn.Sequential):
    """Returns the outputs of the layer `skip_name`, and of the last layer."""

    def __init__(self, layers: dict[str, nn.Module], skip_name: str | None = None) -> None:
        super().__init__(OrderedDict(layers))
        self.skip_name = skip_name

    def forward(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        skip_features = None
        for name, layer in self.named_children():
            x = layer(x)
            if name == self.skip_name:
                skip_features = x
        return skip_features, x


def _build_vgg(stage_depths: tuple[int, ...], context: int | None) -> nn.Sequential:
    layers: list[nn.Module] = []
    in_channels = 3
    for depth, out_channels in zip(stage_depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(inplace=True)]
            in_channels = out_channels
        layers.append(nn.MaxPool2d(2))
    return _Stages({"features": nn.Sequential(*layers[:-1])})


def _build_alexnet(context: int | None) -> nn.Sequential:
    from torchvision.models import alexnet

    features = alexnet().features[:-1]
    # These paddings make the feature map exactly 1/16 of the input size.
    features[0].padding = (5, 5)
    features[2].padding = 1
    features[5].padding = 1
    return _Stages({"features": features})


def _build_resnet18(context: int | None) -> nn.Sequential:
    from torchvision.models import resnet18

    classifier = resnet18()
    layer_names = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3")
    return _Stages({name: getattr(classifier, name) for name in layer_names}, skip_name="layer2")


def _build_mobilenet(context: int | None) -> nn.Sequential:
    import timm

    classifier = timm.create_model("mobilenetv3_large_100")
    layers = {name: classifier.get_submodule(name) for name in ("conv_stem", "bn1")}
    for stage_index, stride in enumerate((2, 4, 8, 16, 16)):
        stage = classifier.get_submodule(f"blocks.{stage_index}")
        window = None if context is None else context // stride
        for block in stage.children():
            block.conv_dw = DepthwiseConv2d(cast(nn.Conv2d, block.conv_dw))
            squeeze_excite = block.get_submodule("se")
            if not isinstance(squeeze_excite, nn.Identity):
                block.se = WindowedSqueezeExcite(squeeze_excite, window)
        layers[f"blocks_{stage_index}"] = stage
    return _Stages(layers, skip_name="blocks_2")


BACKBONES = {
    "vgg19": Backbone(
        build=partial(_build_vgg, (2, 2, 4, 4, 4)),
        pretrained_name="vgg19.tv_in1k",
        out_channels=512,
        head_channels=512,
    ),
    "vgg16": Backbone(
        build=partial(_build_vgg, (2, 2, 3, 3, 3)),
        pretrained_name="vgg16.tv_in1k",
        out_channels=512,
        head_channels=512,
    ),
    "alexnet": Backbone(
        build=_build_alexnet,
        pretrained_name="torchvision/AlexNet_Weights.IMAGENET1K_V1",
        out_channels=256,
        head_channels=256,
    ),
    "resnet18": Backbone(
        build=_build_resnet18,
        pretrained_name="resnet18.a1_in1k",
        out_channels=256,
        head_channels=256,
        merge_kernel_size=1,
        decoder_batch_norm=True,
        skip_channels=128,
        learning_rate=1e-3,
    ),
    "mobilenet": Backbone(
        build=_build_mobilenet,
        pretrained_name="mobilenetv3_large_100.ra_in1k",
        out_channels=112,
        head_channels=128,
        merge_kernel_size=1,
        decoder_batch_norm=True,
        skip_channels=40,
        learning_rate=1e-3,
    ),
}


def get_backbone(name: str) -> Backbone:
    if name.startswith(TIMM_PREFIX):
        return describe_timm_backbone(name.removeprefix(TIMM_PREFIX))
    if name not in BACKBONES:
        remedy = f"choose from {', '.join(BACKBONES)}, or {TIMM_PREFIX}NAME"
        raise ParameterError(f"unknown `backbone` {name!r}", remedy)
    return BACKBONES[name]
