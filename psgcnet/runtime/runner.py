"""The interface of every inference backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from psgcnet.model.metadata import Metadata

if TYPE_CHECKING:
    from torch import Tensor

type HostFrames = NDArray[np.uint8]  # (B, H, W, 3), RGB
type Frame = NDArray[np.uint8] | Tensor  # (H, W, 3); a tensor only where there is a `torch_device`
type Frames = HostFrames | Sequence[Frame]  # all of one shape
type Densities = NDArray[np.float32]  # (B, ceil(H / 8), ceil(W / 8))


_MAX_BATCH_PIXELS = 2048 * 2048  # a batch needs no more memory than one full tile
_MAX_BATCH_SIZE = 32


class Outputs(NamedTuple):
    density: Densities
    embedding: NDArray[np.float32] | None = None  # (B, C); exports of format version 1 have none
    class_density: NDArray[np.float32] | None = None  # (B, classes, H / 8, W / 8), if several

    def get_class_density(self) -> NDArray[np.float32]:
        """Return `class_density`, or for one class `density` with a class axis."""
        return self.density[..., None, :, :] if self.class_density is None else self.class_density


class PendingOutputs(Protocol):
    def result(self) -> Outputs:
        """Block until the outputs are in host memory."""


class Runner(ABC):
    """Runs a network on batches of frames. Thread-safe."""

    metadata: Metadata
    backend: str
    device: str  # for display
    precision: str
    gpu_index: int | None = None
    torch_device: str | None = None  # set if `submit` accepts tensors on this device
    features: tuple[str, ...] = ()  # the optimizations in use, for display

    @abstractmethod
    def submit(self, frames: Frames) -> PendingOutputs:
        """Queue a batch without waiting for it. Do not modify `frames` before the result."""

    def __call__(self, frames: Frames) -> Densities:
        return self.submit(frames).result().density

    def get_batch_size(self, height: int, width: int) -> int:
        """Return the number of frames of this size that `submit` should get at once."""
        return 1

    def upload(self, frame: Frame) -> Frame:
        """Start a frame's transfer ahead of `submit`, from any thread."""
        return frame

    def bind_input(self, frames: HostFrames) -> Callable[[], object]:
        """For benchmarks: return a function that runs the network without host transfers."""
        return lambda: self(frames)


class BlockingRunner(Runner):
    """Base of the runners whose library call blocks. One worker thread makes those calls."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "runner")

    @abstractmethod
    def _run(self, frames: HostFrames) -> Outputs: ...

    def submit(self, frames: Frames) -> PendingOutputs:
        return self._executor.submit(lambda: self._run(stack_frames(frames)))


def compute_gpu_batch_size(height: int, width: int) -> int:
    return min(max(_MAX_BATCH_PIXELS // (height * width), 1), _MAX_BATCH_SIZE)


def stack_frames(frames: Frames) -> HostFrames:
    """Return a contiguous batch, without copying where possible."""
    if len(frames) == 1:
        return np.ascontiguousarray(frames[0])[None]
    return np.ascontiguousarray(frames)


def describe_runner(runner: Runner) -> str:
    return ", ".join([f"{runner.backend} on {runner.device}", runner.precision, *runner.features])
