"""Knowledge distillation: a teacher's density maps as a second target, beside the points."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from psgcnet.errors import ParameterError
from psgcnet.model.checkpoint import Checkpoint
from psgcnet.model.folding import fold_batch_norm
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import NetworkOutputs
from psgcnet.train.class_loss import compute_class_loss

_POOL_SIZE = 2  # cells; the two networks may center an object in adjacent cells


class Teacher:
    """It sees the student's crops, so both must use one scale."""

    def __init__(self, checkpoint: Checkpoint, student: Metadata, device: torch.device) -> None:
        network, metadata, _ = checkpoint
        expected, actual = metadata.preprocessing, student.preprocessing
        scale = expected.scale
        if expected.ground_resolution and actual.ground_resolution:
            scale *= actual.ground_resolution / expected.ground_resolution
        if not math.isclose(scale, actual.scale, rel_tol=0.02):
            cause = f"`teacher` requires the scale {scale:.3g}, not {actual.scale:g}"
            raise ParameterError(cause, f"add `scale={scale:.3g}`")
        if len(student.classes) > 1 and list(student.classes) != list(metadata.classes):
            cause = (
                f"`teacher` has the classes {', '.join(metadata.classes)}, and the dataset has "
                f"{', '.join(student.classes)}"
            )
            raise ParameterError(cause, "select its classes with `labels`")
        self._network = fold_batch_norm(network).requires_grad_(False)
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def predict(self, images: Tensor) -> Tensor:
        """Return (B, C, H / 8, W / 8) densities."""
        return self._network(images)


def compute_distillation_loss(
    outputs: NetworkOutputs, teacher_density: Tensor, mask: Tensor | None
) -> Tensor:
    """Return the batch mean of the L1 distance, plus the cross-entropy of the classes."""
    errors = outputs.density - teacher_density.sum(1, keepdim=True)
    if mask is not None:
        errors = errors * mask.to(errors.device, non_blocking=True)
    loss = F.avg_pool2d(errors, _POOL_SIZE, divisor_override=1).abs().sum() / len(errors)
    if outputs.class_logits is None:
        return loss
    return loss + compute_class_loss(outputs.class_logits, teacher_density, mask)
