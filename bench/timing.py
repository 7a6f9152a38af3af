"""Timing and memory measurement for all benchmarks."""

import ctypes
import platform
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from psgcnet.parallel import get_core_count

_MAX_WARMUP_SECONDS = 3  # on a CPU, a call this slow is warm after one
_ROUND_COUNT = 3
_PACKAGES = (
    "torch",
    "triton",
    "numba",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "tensorrt",
    "tensorrt-rtx",
    "torchcodec",
)


@dataclass(frozen=True)
class Timing:
    milliseconds: tuple[float, ...]  # of each call

    def get_percentiles(self, *percents: int) -> dict[str, float]:
        return {
            f"p{percent}": float(np.percentile(self.milliseconds, percent)) for percent in percents
        }

    @property
    def median(self) -> float:
        return float(np.median(self.milliseconds))

    @property
    def calls_per_second(self) -> float:
        return 1000 / float(np.mean(self.milliseconds))


def measure_latency(
    function: Callable[[], object], *, seconds: float, min_calls: int = 3, warmup_calls: int = 3
) -> Timing:
    """Time calls for `seconds`, synchronizing with the GPU after each."""
    _warm_up(function, warmup_calls)
    milliseconds: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(milliseconds) < min_calls or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        synchronize()
        milliseconds.append(1000 * (time.perf_counter() - start))
    return Timing(tuple(milliseconds))


def measure_throughput(
    function: Callable[[], object], *, seconds: float, min_calls: int = 3, warmup_calls: int = 3
) -> float:
    """Return calls per second, synchronizing with the GPU only at the end."""
    _warm_up(function, warmup_calls)
    call_count = 0
    start = time.perf_counter()
    while call_count < min_calls or time.perf_counter() - start < seconds:
        function()
        call_count += 1
    synchronize()
    return call_count / (time.perf_counter() - start)


def measure_interleaved(
    functions: Mapping[str, Callable[[], object]], seconds: float
) -> dict[str, Timing]:
    """Time warm functions round-robin, so that a burst of load does not fall on one of them."""
    milliseconds: dict[str, tuple[float, ...]] = dict.fromkeys(functions, ())
    for _ in range(_ROUND_COUNT):
        for name, function in functions.items():
            timing = measure_latency(
                function, seconds=seconds / _ROUND_COUNT, min_calls=1, warmup_calls=0
            )
            milliseconds[name] += timing.milliseconds
    return {name: Timing(values) for name, values in milliseconds.items()}


def _warm_up(function: Callable[[], object], call_count: int) -> None:
    start = time.perf_counter()
    for _ in range(call_count):
        function()
        if time.perf_counter() - start > _MAX_WARMUP_SECONDS and not _is_cuda_initialized():
            break
    synchronize()


def get_peak_host_memory() -> float | None:
    """Return this process's peak resident size in MB, on Linux."""
    status_path = Path("/proc/self/status")
    if not status_path.exists():
        return None
    return int(status_path.read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure_extra_memory(function: Callable[[], object], on_gpu: bool) -> float | None:
    """Return how far a call raises the peak memory above the current use, in MB."""
    if on_gpu:
        import torch

        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - allocated) / 2**20
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory, unmeasured
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except (OSError, AttributeError, TypeError):
        return None
    before = get_peak_host_memory() or 0
    function()
    return (get_peak_host_memory() or 0) - before


def synchronize() -> None:
    """Wait for PyTorch's GPU work, without importing torch for a runner that does not use it."""
    if _is_cuda_initialized():
        sys.modules["torch"].cuda.synchronize()


def _is_cuda_initialized() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def describe_machine() -> dict[str, str]:
    """Return the processor, and the versions that results depend on."""
    processor = platform.processor() or platform.machine()
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        lines = (line for line in cpuinfo_path.read_text().splitlines() if "model name" in line)
        processor = next(lines, processor).split(":")[-1].strip()
    versions = {item.name.replace("_", "-"): item.version for item in metadata.distributions()}
    return {
        "cpu": f"{processor}, {get_core_count()} cores",
        "python": platform.python_version(),
        **{name: versions[name] for name in _PACKAGES if name in versions},
    }
