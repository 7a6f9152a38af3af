"""The runners for checkpoints, in PyTorch."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from psgcnet.errors import DeviceError, ParameterError, summarize_exception
from psgcnet.kernels.expected_counts import HAS_TRITON
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.model.fp16_range import require_fp16_headroom
from psgcnet.model.inference_model import InferenceModel
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet
from psgcnet.runtime import cuda
from psgcnet.runtime.cuda_runner import CudaRunner, DeviceOutputs, verify_density
from psgcnet.runtime.runner import (
    BlockingRunner,
    HostFrames,
    Outputs,
    Runner,
    compute_gpu_batch_size,
)

_FUSION_FEATURE = "fused convolutions"

logger = logging.getLogger(__name__)


class TorchCpuRunner(BlockingRunner):
    backend, device, precision = "pytorch", "cpu", "fp32"

    def __init__(self, network: PSGCNet, metadata: Metadata) -> None:
        super().__init__()
        self.metadata = metadata
        self._model = _create_model(network, torch.device("cpu"), half=False)

    @torch.inference_mode()
    def _run(self, frames: HostFrames) -> Outputs:
        density, _, *others = self._model(torch.tensor(frames))
        return Outputs(*(tensor.numpy() for tensor in (density, *others)))


class TorchGpuRunner(CudaRunner):
    """Runs in FP16 with fused convolutions by default, after checking both on the first frame."""

    backend = "pytorch"

    def __init__(
        self, network: PSGCNet, metadata: Metadata, device: torch.device, precision: str | None
    ) -> None:
        super().__init__(device)
        self.metadata = metadata
        self.precision = precision or "fp16"
        self._is_precision_required = precision is not None
        self._model = _create_model(network, device, half=False)
        self._unchecked_model = None
        if self.precision == "fp16":
            self._unchecked_model = _create_model(network, device, half=True)
            if HAS_TRITON:
                self.features = (_FUSION_FEATURE, *self.features)

    def get_batch_size(self, height: int, width: int) -> int:
        return compute_gpu_batch_size(height, width)

    def _run(self, frames: Tensor) -> DeviceOutputs:
        with cuda.disable_tf32():
            if self._unchecked_model is not None:
                self._select_model(self._unchecked_model, frames[:1])
                self._unchecked_model = None
            density, _, *others = self._model(frames)
            return tuple(tensor.contiguous() for tensor in (density, *others))

    def _select_model(self, half_model: InferenceModel, frames: Tensor) -> None:
        """Replace the FP32 model with the fastest one that gives its density on `frames`."""
        expected = self._model(frames)[0]
        try:
            require_fp16_headroom(self._model, [frames])
            if fused_model := self._try_fusion(half_model, frames, expected):
                self._model = fused_model
            else:
                verify_density(half_model(frames)[0], expected)
                self._model = half_model
        except ValueError as error:
            cause = error.cause if isinstance(error, ParameterError) else str(error)
            if self._is_precision_required:
                raise DeviceError(f"FP16 is unsafe: {cause}", 'use `precision="fp32"`') from error
            logger.warning("running in FP32, not FP16: %s", cause)
            self.precision = "fp32"
            self._remove_feature(_FUSION_FEATURE)

    def _try_fusion(
        self, half_model: InferenceModel, frames: Tensor, expected: Tensor
    ) -> InferenceModel | None:
        if _FUSION_FEATURE not in self.features:
            return None
        from psgcnet.runtime.fused_layers import create_fused_view

        try:
            fused_model = create_fused_view(half_model)
            verify_density(fused_model(frames)[0], expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and cuDNN have no common error class
            logger.warning("running without fused convolutions: %s", summarize_exception(error))
            self._remove_feature(_FUSION_FEATURE)
            return None
        return fused_model


def create_torch_runner(
    network: PSGCNet, metadata: Metadata, device: torch.device, precision: str | None = None
) -> Runner:
    supported = ("fp16", "fp32") if cuda.is_gpu(device) else ("fp32",)
    if precision not in (None, *supported):
        raise ParameterError(
            f'a checkpoint cannot run with `precision="{precision}"` on {device}',
            f"use {' or '.join(supported)}",
        )
    if cuda.is_gpu(device):
        return TorchGpuRunner(network, metadata, device, precision)
    return TorchCpuRunner(network, metadata)


def load_runner(path: Path, device: str, precision: str | None) -> Runner:
    network, metadata, _ = load_checkpoint(path)
    return create_torch_runner(network, metadata, cuda.get_torch_device(device), precision)


def _create_model(network: PSGCNet, device: torch.device, half: bool) -> InferenceModel:
    return InferenceModel(network, half).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
