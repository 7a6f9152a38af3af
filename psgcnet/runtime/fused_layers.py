"""Fusing convolutions with their bias, activation and pooling, for training and inference."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from psgcnet.kernels.epilogue import CHANNEL_GROUP, apply_epilogue

_ACTIVATION_NAMES: dict[type, str] = {nn.ReLU: "relu", nn.Hardswish: "hardswish"}


class FusedConv2d(nn.Module):
    """Shares the parameters of `conv`, under the same names."""

    def __init__(self, conv: nn.Conv2d, activation: str, pool: bool) -> None:
        super().__init__()
        assert conv.bias is not None
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry: tuple[Any, Any, Any, int] = (
            conv.stride,
            conv.padding,
            conv.dilation,
            conv.groups,
        )
        self.activation, self.pool = activation, pool
        # cuDNN applies the bias and the ReLU inside a dense convolution, but has no backward pass.
        is_dense = conv.groups == 1 and conv.in_channels % CHANNEL_GROUP.value == 0
        self.has_cudnn_kernel = is_dense and activation == "relu" and not pool

    def forward(self, x: Tensor) -> Tensor:
        if self.has_cudnn_kernel and x.is_cuda and torch.is_inference_mode_enabled():
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
        x = F.conv2d(x, self.weight, None, *self.geometry)
        return apply_epilogue(x, self.bias, self.activation, self.pool)


def create_fused_view[Network: nn.Module](network: Network) -> Network:
    """Return a fused copy of `network` that shares its parameters and buffers."""
    shared = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    view = copy.deepcopy(network, shared)
    fuse_convolutions(view)
    return view


def fuse_convolutions(network: nn.Module) -> None:
    """Replace each convolution that has a bias, and the layers that it absorbs, in place."""
    for parent in list(network.modules()):
        layers = [item for item in parent.named_children() if type(item[1]) is not nn.Identity]
        for index, (name, conv) in enumerate(layers):
            if not isinstance(conv, nn.Conv2d):
                continue
            if conv.bias is None or conv.out_channels % CHANNEL_GROUP.value:
                continue
            activation, absorbed_names = _match_epilogue(parent, layers[index + 1 : index + 3])
            setattr(parent, name, FusedConv2d(conv, activation, pool=len(absorbed_names) == 2))
            for absorbed_name in absorbed_names:
                setattr(parent, absorbed_name, nn.Identity())


def _match_epilogue(
    parent: nn.Module, following: list[tuple[str, nn.Module]]
) -> tuple[str, list[str]]:
    """Return the activation after a convolution, and the names of the layers to absorb."""
    if not following:
        return "identity", []
    name, layer = following[0]
    activation = _ACTIVATION_NAMES.get(type(layer))
    # Elsewhere a block may call one activation module twice, as ResNet's does. In timm's blocks,
    # folding leaves the activation in the BatchNorm's attribute.
    if activation is None or not (isinstance(parent, nn.Sequential) or name.startswith("bn")):
        return "identity", []
    pool_name, pool = following[-1]
    is_2x2_pool = isinstance(pool, nn.MaxPool2d) and pool.kernel_size == pool.stride == 2
    if activation == "relu" and is_2x2_pool:
        return activation, [name, pool_name]
    return activation, [name]
