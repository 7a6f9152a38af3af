"""Saving and loading checkpoints. They hold only tensors and plain values (`weights_only`)."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from psgcnet.atomic import atomic_write
from psgcnet.errors import InputError, MissingFileError, NetworkError, ParameterError
from psgcnet.model.backbones import get_backbone
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet

# The state_dict prefixes of the Bayesian-loss paper's public checkpoints, and their equivalents.
_BAYESIAN_LOSS_PREFIXES = {
    "features": "backbone.features",
    "reg_layer.0": "decoder.0.0",
    "reg_layer.2": "decoder.1.0",
    "reg_layer.4": "output",
}


class Checkpoint(NamedTuple):
    network: PSGCNet
    metadata: Metadata
    training_state: dict[str, Any] | None = None  # for resuming; stored under the key "progress"


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    state_dict = {name: value.cpu() for name, value in checkpoint.network.state_dict().items()}
    content = {
        **checkpoint.metadata.to_dict(),
        "weights": state_dict,
        "progress": checkpoint.training_state,
    }
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(content, file)


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a psgcnet or public Bayesian-loss checkpoint on the CPU, in evaluation mode."""
    content = _load_torch_file(path)
    content = _convert_bayesian_loss_checkpoint(content) or content
    metadata = Metadata.from_dict(content, path)
    try:
        network = PSGCNet(**asdict(metadata.architecture))
    except ParameterError as error:
        cause = f"has the unsupported architecture {metadata.architecture}"
        raise InputError(cause, "upgrade psgcnet, or copy the file again", path=path) from error

    if mismatch := _load_state_dict(network, content.get("weights")):
        cause = f"state_dict does not match architecture {metadata.architecture}: {mismatch}"
        raise InputError(cause, "copy it again", path=path)
    return Checkpoint(network.eval(), metadata, content.get("progress"))


def load_backbone(network: PSGCNet, source: str) -> None:
    """Load pretrained weights. `source` is "imagenet" or a classifier's state_dict file."""
    pretrained_name = get_backbone(network.architecture.backbone).pretrained_name
    if source == "imagenet":
        content = _download_state_dict(pretrained_name)
    else:
        content = _load_torch_file(Path(source))

    state_dict = None
    if isinstance(content, dict):
        # A backbone flattens its classifier's containers: "blocks.0" becomes "blocks_0".
        renamed = {str(key).replace(".", "_"): value for key, value in content.items()}
        names = {key: key.replace(".", "_") for key in network.backbone.state_dict()}
        state_dict = {key: renamed[name] for key, name in names.items() if name in renamed}
    if mismatch := _load_state_dict(network.backbone, state_dict):
        cause = f"not the weights of {pretrained_name}: {mismatch}"
        raise InputError(cause, "check `backbone`", path=source)


def _load_state_dict(module: nn.Module, state_dict: object) -> str | None:
    """Load `state_dict` strictly. Return a one-line description of the mismatch, if any."""
    if not (isinstance(state_dict, dict) and all(isinstance(key, str) for key in state_dict)):
        return f"expected a dict of named tensors, got {type(state_dict).__name__}"
    try:
        module.load_state_dict(state_dict)
    except RuntimeError as error:
        details = str(error).partition("\n")[2] or str(error)
        return textwrap.shorten(details, 160, placeholder=" ...")
    return None


def _convert_bayesian_loss_checkpoint(content: Any) -> dict[str, Any] | None:
    """Convert a public Bayesian-loss checkpoint to psgcnet's format; None for any other content."""
    if not isinstance(content, dict):
        return None
    original = content.get("model_state_dict", content)
    if not isinstance(original, dict) or "reg_layer.4.weight" not in original:
        return None

    network = PSGCNet("vgg19", psm=False, gcm=False)
    state_dict = dict(network.named_buffers())
    for key, value in original.items():
        for old_prefix, new_prefix in _BAYESIAN_LOSS_PREFIXES.items():
            if str(key).startswith(old_prefix):
                state_dict[new_prefix + key.removeprefix(old_prefix)] = value
    return {**Metadata(network.architecture).to_dict(), "weights": state_dict}


def _download_state_dict(pretrained_name: str) -> dict[str, Any]:
    import timm
    from torchvision.models import get_weight

    try:
        if pretrained_name.startswith("torchvision/"):
            weights = get_weight(pretrained_name.removeprefix("torchvision/"))
            return dict(weights.get_state_dict(check_hash=True, weights_only=True))
        return timm.create_model(pretrained_name, pretrained=True).state_dict()
    except Exception as error:  # the HTTP clients' exceptions have no common base class
        raise NetworkError(
            f"could not download the ImageNet weights {pretrained_name} ({type(error).__name__})",
            'pass `weights=FILE`, or `weights="random"` to train from scratch',
        ) from error


def _load_torch_file(path: Path) -> Any:
    if not path.is_file():
        raise MissingFileError("no such file", "check the path", path=path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling a corrupt file can raise any exception
        raise InputError(
            f"truncated, or not a file of plain weights ({type(error).__name__})",
            "copy it again, or use a checkpoint from 'psgcnet train'",
            path=path,
        ) from error
