"""A test double of CUDA's streams and graphs, on the CPU. It is no test of the hardware.

Capture records every ATen operation and Triton launch, and undoes their effects. Replay repeats
them on the same memory, without running the captured Python code. So, as on a GPU, a value that is
read on the host at capture stays frozen, and host synchronization during capture is an error.
"""

import contextlib
import ctypes
import threading
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from psgcnet.runtime import cuda

_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_state = threading.local()


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


def launch(function, *arguments, **options):
    """Run a kernel that PyTorch does not dispatch, recording it if a graph is being captured."""
    graph = getattr(_state, "graph", None)
    if graph is None:
        return function(*arguments, **options)
    with _disable_current_modes():
        return graph.record(function, arguments, options)


class FakeGraph(TorchDispatchMode):
    def __init__(self, statistics):
        super().__init__()
        self.statistics = statistics
        self.operations = []
        self.initial_memory = {}

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if (
            _SYNCHRONIZING_TAGS & set(function.tags)
            or function is torch.ops.aten.lift_fresh.default
        ):
            raise RuntimeError(f"{function} is not permitted when stream is capturing")
        if torch.Tag.inplace_view in function.tags or function.namespace == "profiler":
            return function(*arguments, **(options or {}))
        return self.record(function, arguments, options or {})

    def record(self, function, arguments, options):
        inputs = list_tensors((arguments, options))
        for tensor in inputs:
            if get_address(tensor) not in self.initial_memory:
                storage = tensor.untyped_storage()
                self.initial_memory[get_address(tensor)] = storage, storage.clone()
        aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options))
        result = function(*arguments, **options)
        addresses = set(map(get_address, inputs))
        outputs = [
            None if get_address(tensor) in addresses else tensor.detach()
            for tensor in list_tensors(result)
        ]
        self.operations.append((function, *aliases, outputs))
        return result

    @torch.inference_mode()
    def replay(self):
        self.statistics.replay_count += 1
        for function, arguments, options, outputs in self.operations:
            results = list_tensors(function(*arguments, **options))
            for output, result in zip(outputs, results, strict=True):
                if output is not None:
                    output.copy_(result)


class FakeStream:
    cuda_stream = 0

    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        assert isinstance(stream, FakeStream)

    def synchronize(self):
        assert getattr(_state, "graph", None) is None, "synchronized during capture"

    def record_event(self):
        return self


def install_fake_cuda(monkeypatch):
    """Make psgcnet take its GPU code paths on the CPU. Returns capture and replay counts."""
    from triton.runtime.interpreter import GridExecutor

    statistics = SimpleNamespace(capture_count=0, replay_count=0)

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        statistics.capture_count += 1
        _state.graph = graph
        try:
            with graph:
                yield
        finally:
            _state.graph = None
            for storage, initial in graph.initial_memory.values():
                storage.copy_(initial)

    replacements = {
        "Stream": FakeStream,
        "current_stream": FakeStream,
        "stream": lambda stream: contextlib.nullcontext(),
        "CUDAGraph": lambda: FakeGraph(statistics),
        "graph": capture,
        "graph_pool_handle": lambda: None,
        "mem_get_info": lambda device: (1 << 30, 1 << 30),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    run_grid = GridExecutor.__call__
    monkeypatch.setattr(GridExecutor, "__call__", lambda *a, **k: launch(run_grid, *a, **k))
    monkeypatch.setattr(cuda, "is_gpu", lambda device: True)
    monkeypatch.setattr(cuda, "get_torch_device", lambda device: torch.device("cpu"))
    return statistics


class FakeDriver:
    """The functions of libcuda that `list_gpus` calls."""

    def __init__(self, gpus):
        self.gpus = gpus

    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.gpus)
        return 0

    def cuDeviceGet(self, handle, index):
        handle._obj.value = index

    def cuDeviceGetName(self, name, length, handle):
        name.value = self.gpus[handle.value][0].encode()

    def cuDeviceGetAttribute(self, value, attribute, handle):
        major, minor = divmod(self.gpus[handle.value][1], 10)
        value._obj.value = {75: major, 76: minor}[attribute]


def install_fake_driver(monkeypatch, gpus):
    from psgcnet.runtime import devices

    fake_ctypes = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: FakeDriver(gpus)})
    monkeypatch.setattr(devices, "ctypes", fake_ctypes)
    devices.list_gpus.cache_clear()
