"""Checking that a network's activations fit in FP16."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from psgcnet.errors import ParameterError
from psgcnet.model.inference_model import FP32_LAYERS, InferenceModel

FP16_MAX = 65504
_MIN_HEADROOM = 4


def measure_fp16_headroom(model: InferenceModel, frames: Sequence[Tensor]) -> float:
    """Return FP16_MAX over the largest value that the FP16 version of an FP32 `model` would hold.

    It runs on `frames` and on white, black and noise. Values are read from the FP32 model, because
    ONNX Runtime computes in FP32 on a CPU, and TensorRT overflows silently. No FP16 layer sums over
    the image, so the headroom does not depend on the image size.
    """
    maxima: list[Tensor] = []

    def record_maxima(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # amax and amin read a channels-last map in place, where max() would copy it.
        for tensor in (*inputs, output, *layer.parameters(recurse=False)):
            axes = tuple(range(tensor.ndim))
            maxima.append(torch.maximum(tensor.amax(axes), -tensor.amin(axes)))

    white = torch.full((1, 256, 256, 3), 255, dtype=torch.uint8)
    noise = white * (torch.rand(white.shape, generator=torch.Generator().manual_seed(0)) < 0.5)
    with ExitStack() as hooks, torch.inference_mode():
        for name, child in model.network.named_children():
            if name not in FP32_LAYERS:
                for layer in set(child.modules()) - {model.network.backbone}:  # it returns a pair
                    hooks.enter_context(layer.register_forward_hook(record_maxima))
        for batch in (*frames, white, torch.zeros_like(white), noise):
            model(batch.to(model.network.mean.device))
    return FP16_MAX / float(torch.stack(maxima).max())


def require_fp16_headroom(model: InferenceModel, frames: Sequence[Tensor]) -> float:
    headroom = measure_fp16_headroom(model, frames)
    if not headroom >= _MIN_HEADROOM:
        raise ParameterError(
            f"the network's values reach {FP16_MAX / headroom:,.0f}, over 1/{_MIN_HEADROOM} of "
            f"FP16's maximum of {FP16_MAX:,}",
            'use `precision="fp32"`',
        )
    return headroom
