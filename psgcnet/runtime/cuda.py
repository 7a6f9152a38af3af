"""CUDA through PyTorch: devices, pinned memory, graph capture and TF32."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from psgcnet.errors import DeviceError
from psgcnet.runtime.devices import choose_gpu_index

logger = logging.getLogger(__name__)


def get_torch_device(device: str) -> torch.device:
    gpu_index = choose_gpu_index(device)
    if gpu_index is None:
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", gpu_index)
    cause = f"PyTorch {torch.__version__} cannot use the GPU"
    if device != "auto":
        raise DeviceError(cause, "install its CUDA build for your driver")
    logger.warning("%s; running on the CPU", cause)
    return torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` gets the code paths with streams, graphs and Triton kernels."""
    return device.type == "cuda"


def allocate_pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate host memory for asynchronous transfers to or from `device`.

    PyTorch caches these blocks, and reuses one only after its transfers have finished.
    """
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` on the current stream, without waiting."""
    pinned = allocate_pinned(tensor.shape, tensor.dtype, device).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def disable_tf32() -> AbstractContextManager[None]:
    """cuDNN otherwise computes FP32 convolutions in TF32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def capture_graph[Output: Tensor | tuple[Tensor, ...]](
    function: Callable[[], Output], stream: torch.cuda.Stream, pool: Any = None
) -> Callable[[], Output]:
    """Capture `function`, which must have run once on `stream`, as a CUDA graph.

    Returns a function that replays it on the current stream, and returns the same output tensor
    each time. The output starts as NaN, so that a graph that captured nothing cannot pass a check.
    """
    graph = torch.cuda.CUDAGraph()
    is_inference_mode = torch.is_inference_mode_enabled()
    with (
        # Capture allocates generator state that all graphs share, and that training updates.
        torch.inference_mode(False),
        torch.cuda.stream(stream),  # restores the current stream after a failed capture
        # With "thread_local", other threads may upload images meanwhile.
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        torch.inference_mode(is_inference_mode),
    ):
        output = function()
    for tensor in output if isinstance(output, tuple) else (output,):
        tensor.fill_(torch.nan)

    def replay() -> Output:
        graph.replay()
        return output

    return replay
