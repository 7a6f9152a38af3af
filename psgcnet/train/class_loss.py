"""The loss that divides the density among the classes: a cross-entropy around each point."""

from collections.abc import Sequence

import torch
from torch import Tensor

from psgcnet.model.metadata import STRIDE
from psgcnet.train.crop_sampling import CropDescription
from psgcnet.train.gaussian_loss import render_density

_SIGMA = STRIDE / 2  # pixels; a wider Gaussian would mix the classes of adjacent objects


def render_class_targets(descriptions: Sequence[CropDescription]) -> Tensor | None:
    """Return (B, C, H / 8, W / 8) Gaussian density maps; None if there is one class."""
    maps = []
    for description in descriptions:
        if description.point_classes is None:
            return None
        points = torch.from_numpy(description.points)
        targets = torch.from_numpy(description.point_classes.T * description.targets)
        width, height = description.size
        shape = torch.Size((height // STRIDE, width // STRIDE))
        maps.append(render_class_target(points, targets, shape))
    return torch.stack(maps)


def render_class_target(points: Tensor, targets: Tensor, shape: torch.Size) -> Tensor:
    """Return (C, *shape) maps from (N, 2) `points` and (C, N) `targets`."""
    return render_density(points, targets, torch.full((len(points),), _SIGMA), shape)


def compute_class_loss(logits: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
    """Return the batch mean of each crop's sum over its objects, as in the Bayesian loss."""
    targets = targets.to(logits.device, non_blocking=True)
    if mask is not None:
        targets = targets * mask.to(logits.device, non_blocking=True)
    return -(targets * logits.log_softmax(1)).sum() / len(logits)
