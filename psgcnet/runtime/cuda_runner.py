"""The asynchronous GPU pipeline that the checkpoint and TensorRT runners share.

A frame goes through pinned memory to the GPU on the caller's stream, while the network runs on a
stream of its own. A shape that recurs gets a static input and a CUDA graph, in a bounded cache.
"""

import logging
import threading
from abc import abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgcnet.errors import DeviceError, summarize_exception
from psgcnet.runtime import cuda
from psgcnet.runtime.devices import describe_device
from psgcnet.runtime.runner import Frame, Frames, HostFrames, Outputs, Runner

CALLS_BEFORE_CAPTURE = 2  # a directory of mixed sizes must not pay for a graph per image
_MAX_GRAPHS = 12
_MAX_COUNTED_SHAPES = 256
_GRAPH_FEATURE = "CUDA graphs"

_MAX_COUNT_ERROR, _MAX_DENSITY_ERROR = 0.005, 0.05  # relative
_MIN_REFERENCE_COUNT = 5  # errors of smaller counts are relative to this

logger = logging.getLogger(__name__)

type DeviceOutputs = tuple[Tensor, ...]  # the fields of Outputs that the model has
type Network = Callable[[Tensor], DeviceOutputs]


class _Graph(NamedTuple):
    frames: Tensor
    replay: Callable[[], DeviceOutputs]
    network: Network  # owns what the graph refers to


class _PendingDownload(NamedTuple):
    event: torch.cuda.Event
    tensors: list[Tensor]

    def result(self) -> Outputs:
        self.event.synchronize()
        # Copies, so that the caller does not retain pinned memory.
        return Outputs(*(tensor.numpy().copy() for tensor in self.tensors))


class CudaRunner(Runner):
    def __init__(self, device: torch.device) -> None:
        self.gpu_index = device.index
        self.device = describe_device(device.index)
        self.torch_device = str(device)
        self.features = (_GRAPH_FEATURE,)
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._lock = threading.Lock()
        self._call_counts: Counter[tuple[int, ...]] = Counter()
        self._graphs: OrderedDict[tuple[int, ...], _Graph] = OrderedDict()
        # Graphs can share memory, because each output is copied before the next replay.
        self._pool = torch.cuda.graph_pool_handle()

    @abstractmethod
    def _run(self, frames: Tensor) -> DeviceOutputs:
        """Launch the network on the current stream, without a graph."""

    def _specialize(self, frames: Tensor) -> Network:
        """Return the warmed-up function to capture for the shape of `frames`."""
        return self._run

    def _remove_feature(self, feature: str) -> None:
        self.features = tuple(name for name in self.features if name != feature)

    def upload(self, frame: Frame) -> Frame:
        if isinstance(frame, Tensor):
            return frame
        # NumPy copies on one core, which suits a caller with a thread on every core.
        pinned = cuda.allocate_pinned(frame.shape, torch.uint8, self._device)
        np.copyto(pinned.numpy(), frame)
        with self._report_out_of_memory():
            return pinned.to(self._device, non_blocking=True)

    def submit(self, frames: Frames) -> _PendingDownload:
        with self._launch(frames) as tensors:
            host_tensors = []
            for output in self._execute(tensors):
                pinned = cuda.allocate_pinned(output.shape, output.dtype, self._device)
                host_tensors.append(pinned.copy_(output, non_blocking=True))
            return _PendingDownload(self._stream.record_event(), host_tensors)

    def bind_input(self, frames: HostFrames) -> Callable[[], object]:
        tensors = [self.upload(frame) for frame in frames]

        def run_network() -> None:
            with self._launch(tensors) as device_frames:
                self._execute(device_frames)

        return run_network

    @contextmanager
    def _launch(self, frames: Frames) -> Iterator[list[Tensor]]:
        """Upload `frames`, and enter the compute stream with exclusive access."""
        with self._report_out_of_memory():
            tensors = [self._convert_to_device(frame) for frame in frames]
            with self._lock:
                self._stream.wait_stream(torch.cuda.current_stream(self._device))
                for tensor in tensors:
                    tensor.record_stream(self._stream)
                with torch.cuda.stream(self._stream), torch.inference_mode():
                    yield tensors

    def _convert_to_device(self, frame: Frame) -> Tensor:
        if isinstance(frame, Tensor):
            return frame.to(self._device)
        # PyTorch copies on all cores, which minimizes the latency of a single frame.
        array = np.require(frame, np.uint8, ["C_CONTIGUOUS", "WRITEABLE"])
        return cuda.upload_tensor(torch.from_numpy(array), self._device)

    @contextmanager
    def _report_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            remedy = 'free some, export with a smaller `max_size`, or use `device="cpu"`'
            raise DeviceError(f"{self.device} is out of memory", remedy) from error

    def _execute(self, frames: Sequence[Tensor]) -> DeviceOutputs:
        shape = (len(frames), *frames[0].shape)
        if graph := self._graphs.get(shape):
            self._graphs.move_to_end(shape)
            for index, frame in enumerate(frames):
                graph.frames[index].copy_(frame)
            return graph.replay()

        batch = torch.stack(list(frames)).contiguous()
        outputs = self._run(batch)
        if len(self._call_counts) > _MAX_COUNTED_SHAPES:
            self._call_counts.clear()
        self._call_counts[shape] += 1
        if _GRAPH_FEATURE in self.features and self._call_counts[shape] > CALLS_BEFORE_CAPTURE:
            del self._call_counts[shape]
            self._add_graph(batch, outputs[0])
        return outputs

    def _add_graph(self, frames: Tensor, expected: Tensor) -> None:
        try:
            network = self._specialize(frames)
            replay = cuda.capture_graph(lambda: network(frames), self._stream, self._pool)
            verify_density(replay()[0], expected)
        except (RuntimeError, ValueError) as error:
            logger.warning("running without CUDA graphs: %s", summarize_exception(error))
            self._remove_feature(_GRAPH_FEATURE)
            self._stream.synchronize()
            self._graphs.clear()
            return
        self._graphs[tuple(frames.shape)] = _Graph(frames, replay, network)
        if len(self._graphs) > _MAX_GRAPHS:
            self._graphs.popitem(last=False)  # idle, because `verify_density` synchronized


def verify_density(actual: Tensor, expected: Tensor) -> None:
    """Raise ValueError unless an optimized path's density matches the plain path's."""
    reference_count = max(float(expected.sum()), _MIN_REFERENCE_COUNT)
    difference = actual - expected
    count_error = abs(float(difference.sum())) / reference_count
    density_error = float(difference.abs().sum()) / reference_count
    if not (count_error <= _MAX_COUNT_ERROR and density_error <= _MAX_DENSITY_ERROR):
        raise ValueError(
            f"the count differs from the plain path's by {count_error:.2%}, "
            f"and the density map by {density_error:.2%}"
        )
