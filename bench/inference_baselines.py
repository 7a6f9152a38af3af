"""Plain ways to run a model, to benchmark against. All are synchronous, from pageable memory."""

from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.runtime.cuda_runner import Network
from psgcnet.runtime.devices import describe_device
from psgcnet.runtime.runner import Frames, Outputs, PendingOutputs, Runner, stack_frames
from psgcnet.runtime.tensorrt_runner import TensorRtRunner


class EagerRunner(Runner):
    """The network as trained, with PyTorch's defaults: FP32, and TF32 convolutions on a GPU."""

    backend, precision = "eager pytorch", "fp32"

    def __init__(self, path: Path, device: torch.device) -> None:
        network, self.metadata, _ = load_checkpoint(path)
        self.gpu_index = device.index
        self.device = describe_device(device.index)
        self._network = network.to(device)
        self._device = device

    def submit(self, frames: Frames) -> PendingOutputs:
        def run_network(batch: Tensor) -> tuple[Tensor]:
            return (self._network(batch.permute(0, 3, 1, 2).contiguous() / 255)[:, 0],)

        return _run_synchronously(run_network, frames, self._device)


class PlainEngineRunner(TensorRtRunner):
    """An engine with its shape-specialized kernels, but no CUDA graph and no pinned memory."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.features = ()
        with torch.cuda.stream(self._stream):
            self._network = self._create_network(specialize=True)

    def submit(self, frames: Frames) -> PendingOutputs:  # type: ignore[override]
        with torch.cuda.stream(self._stream):
            return _run_synchronously(self._network, frames, self._device)


@torch.inference_mode()
def _run_synchronously(network: Network, frames: Frames, device: torch.device) -> PendingOutputs:
    batch = torch.from_numpy(np.require(stack_frames(frames), requirements="W"))
    future: Future[Outputs] = Future()
    future.set_result(Outputs(network(batch.to(device))[0].cpu().numpy()))
    return future
