"""Folding BatchNorm layers, with their running statistics, into the preceding convolutions."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from psgcnet.model.network import NetworkOutputs, PSGCNet


def fold_batch_norm(network: PSGCNet) -> PSGCNet:
    """Return a copy that equals `network` in evaluation mode, without the foldable layers."""
    folded = copy.deepcopy(network).eval()
    for name, value in _compute_folded_parameters(folded).items():
        module_name, _, parameter_name = name.rpartition(".")
        module = folded.get_submodule(module_name)
        module.register_parameter(parameter_name, nn.Parameter(value.detach()))
    for pair in list(_find_conv_norm_pairs(folded)):
        # timm's BatchNormAct2d contains the activation.
        folded.set_submodule(pair.norm_name, getattr(pair.norm, "act", nn.Identity()))
    return folded


@torch.no_grad()
def is_foldable(network: PSGCNet) -> bool:
    """Layers are paired by their order of definition, which need not be their order of use."""
    network = copy.deepcopy(network).eval()
    generator = torch.Generator().manual_seed(0)
    for pair in _find_conv_norm_pairs(network):
        pair.norm.weight.uniform_(0.5, 1, generator=generator)
        pair.norm.bias.uniform_(-0.5, 0.5, generator=generator)
    images = torch.rand(1, 3, 64, 64, generator=generator)
    expected = network.backbone(images)[1]
    error = fold_batch_norm(network).backbone(images)[1] - expected
    return bool(error.norm() <= 1e-3 * expected.norm())


class FrozenBatchNormWrapper(nn.Module):
    """Trains `network` with batch statistics, or with its running statistics if `frozen` is set.

    A dense crop dominates the statistics of its batch, which attenuates its activations. Running
    statistics do not, so dense images are overcounted unless training ends with those. While
    frozen, BatchNorm is folded in each step, which also saves two passes over each feature map.
    """

    def __init__(self, network: PSGCNet) -> None:
        super().__init__()
        self.network = network
        self.frozen = False
        # Only the template's structure is used. The list keeps it from registering as a submodule.
        self._folded_template = [fold_batch_norm(network)]

    @property
    def folded_template(self) -> PSGCNet:
        return self._folded_template[0]

    def forward(self, images: Tensor) -> NetworkOutputs:
        if not self.frozen:
            return self.network(images, raw=True)
        template = self.folded_template
        available = _get_tensors(self.network) | _compute_folded_parameters(self.network)
        tensors = {name: available[name] for name in _get_tensors(template)}
        return torch.func.functional_call(
            template, tensors, (images,), {"raw": True}, tie_weights=False
        )


def _get_tensors(network: nn.Module) -> dict[str, Tensor]:
    """The buffers are those of BatchNorm layers that have no convolution to be folded into."""
    return dict(network.named_parameters()) | dict(network.named_buffers())


class _ConvNormPair(NamedTuple):
    conv_name: str
    conv: nn.Conv2d
    norm_name: str
    norm: nn.BatchNorm2d


def _find_conv_norm_pairs(network: nn.Module) -> Iterator[_ConvNormPair]:
    for prefix, parent in network.named_modules():
        for (conv_name, conv), (norm_name, norm) in pairwise(parent.named_children()):
            is_pair = isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
            if is_pair and conv.out_channels == norm.num_features:
                yield _ConvNormPair(f"{prefix}.{conv_name}", conv, f"{prefix}.{norm_name}", norm)


def _compute_folded_parameters(network: nn.Module) -> dict[str, Tensor]:
    """Return the folded weight and bias of each convolution that precedes a BatchNorm layer."""
    parameters = {}
    for conv_name, conv, _, norm in _find_conv_norm_pairs(network):
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        parameters[f"{conv_name}.weight"] = conv.weight * scale.view(-1, 1, 1, 1)
        mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
        parameters[f"{conv_name}.bias"] = norm.bias - scale * mean
    return parameters
