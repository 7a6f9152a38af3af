"""The network as it is deployed: uint8 frames in; density map, count and embedding out."""

import torch
from torch import Tensor, nn

from psgcnet.model.backbones import BACKBONES
from psgcnet.model.folding import fold_batch_norm
from psgcnet.model.metadata import STRIDE
from psgcnet.model.network import PSGCNet, Pyramid

FP32_LAYERS = ("gcm", "output")
_MIN_CHROMA = 0.01  # gray levels
_MIN_GROUP_WIDTH = 8  # output channels per group that the vectorized kernels need


class InferenceModel(nn.Module):
    """Maps uint8 RGB frames (B, H, W, 3) to densities (B, H / 8, W / 8), counts and embeddings.

    Several classes add the class densities (B, C, H / 8, W / 8), of which the density is the sum.
    The outputs are float32. An embedding is the spatial mean of a backbone feature map, followed by
    the logarithm of the mean chroma.

    It holds a copy of the network with BatchNorm and the input scaling folded into the weights.
    With `half`, everything is FP16 except what could overflow: GCM, the last layer and the count.
    """

    def __init__(self, network: PSGCNet, half: bool = False) -> None:
        super().__init__()
        self.network = fold_batch_norm(network)
        for module in self.network.modules():
            if isinstance(module, Pyramid):
                for conv in _list_convolutions(module):
                    _merge_groups(conv)
        self.network.mean *= 255
        self.network.std *= 255
        # In a timm model, the first convolution may standardize its weights or share its input.
        if network.architecture.backbone in BACKBONES:
            _list_convolutions(self.network.backbone)[0].weight.data /= self.network.std
            self.network.std = self.network.std.new_ones(())
        for name, layer in self.network.named_children():
            if half and name not in FP32_LAYERS:
                layer.half()
        self.eval().requires_grad_(False)

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        # TensorRT cannot transpose uint8, so the cast comes first.
        images = frames.to(torch.float32).permute(0, 3, 1, 2)
        outputs = self.network(images, raw=True)
        feature_means = outputs.features.float().mean((2, 3))
        embedding = torch.cat([feature_means, _compute_log_chroma(images)], 1)
        if outputs.class_logits is None:
            density = outputs.density.squeeze(1)
            return density, density.sum((1, 2)), embedding
        class_density = self.network.compute_class_density(outputs)
        density = class_density.sum(1)
        return density, density.sum((1, 2)), embedding, class_density


def _compute_log_chroma(images: Tensor) -> Tensor:
    """Return (B, 1). The features alone separate grayscale from color images only weakly."""
    pixels = images[:, :, ::STRIDE, ::STRIDE]
    chroma = (pixels[:, 1:] - pixels[:, :-1]).abs().mean((1, 2, 3))
    return (chroma + _MIN_CHROMA).log()[:, None]


def _list_convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def _merge_groups(conv: nn.Conv2d) -> None:
    """Merge pairs of groups into block-diagonal ones, until each has _MIN_GROUP_WIDTH outputs."""
    while conv.groups % 2 == 0 and conv.out_channels // conv.groups < _MIN_GROUP_WIDTH:
        first, second = conv.weight.detach().unflatten(0, (conv.groups // 2, 2, -1)).unbind(1)
        zeros = torch.zeros_like(first)
        blocks = [torch.cat([first, zeros], 2), torch.cat([zeros, second], 2)]
        conv.weight = nn.Parameter(torch.cat(blocks, 1).flatten(0, 1))
        conv.groups //= 2
