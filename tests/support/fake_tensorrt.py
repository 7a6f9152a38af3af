"""A test double of TensorRT, in which a plan is an ONNX graph that ONNX Runtime runs on the CPU.

Each class has the name of the real one, and a test compares their methods and argument counts.
"""

import ctypes
import importlib.machinery
import math
import types

import numpy as np
import onnxruntime
from fake_cuda import launch

from psgcnet.runtime.onnx_runner import convert_fp16_to_fp32

_WORKSPACE_BYTES = 512


class ITimingCache:
    def __init__(self, content):
        self._content = content

    def serialize(self):
        return self._content + b"timings"


class IRuntimeCache:
    _content = b""

    def deserialize(self, blob):
        self._content = blob
        return True

    def serialize(self):
        return self._content or b"kernels"


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache, self._initial_cache = cache, cache._content
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class IExecutionContext:
    def __init__(self, session):
        self._session, self._addresses = session, {}

    def set_input_shape(self, name, shape):
        self._shape = shape
        return name == "frames" and max(shape[1:3]) <= 2048

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in ("frames", *(output.name for output in self._session.get_outputs()))

    def update_device_memory_size_for_shapes(self):
        return _WORKSPACE_BYTES

    def set_device_memory(self, memory, size):
        self._has_workspace = memory != 0 and size >= _WORKSPACE_BYTES

    def execute_async_v3(self, stream_handle):
        launch(self._execute, self._shape, dict(self._addresses))
        return self._has_workspace

    def _execute(self, shape, addresses):
        frames = np.frombuffer(ctypes.string_at(addresses["frames"], math.prod(shape)), np.uint8)
        names = [output.name for output in self._session.get_outputs()]
        outputs = self._session.run(names, {"frames": frames.reshape(shape)})
        for name, values in zip(names, outputs, strict=True):
            ctypes.memmove(addresses[name], values.ctypes.data, values.nbytes)


class ICudaEngine:
    def __init__(self, plan, calls):
        self._session = onnxruntime.InferenceSession(convert_fp16_to_fp32(plan))
        self._calls = calls

    @property
    def num_io_tensors(self):
        return 1 + len(self._session.get_outputs())

    def get_tensor_name(self, index):
        return [*self._session.get_inputs(), *self._session.get_outputs()][index].name

    def get_tensor_shape(self, name):
        (output,) = (output for output in self._session.get_outputs() if output.name == name)
        return [side if isinstance(side, int) else -1 for side in output.shape]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        self._calls.contexts.append(runtime_config)
        return IExecutionContext(self._session)


class IBuilderConfig:
    num_compute_capabilities = 0

    def __init__(self):
        self._cleared_flags, self._targets = [], []

    def clear_flag(self, flag):
        self._cleared_flags.append(flag)

    def add_optimization_profile(self, profile):
        return 0

    def set_compute_capability(self, compute_capability, index):
        self._targets.append(compute_capability)
        return index < self.num_compute_capabilities

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timing_cache = cache
        return True


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        assert np.less_equal(min, opt).all() and np.less_equal(opt, max).all()


class INetworkDefinition:
    def get_input(self, index):
        return types.SimpleNamespace(shape=(-1, -1, -1, 3))


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network._graph = model
        return True


class Builder:
    _calls = None

    def __init__(self, logger):
        pass

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        self._calls.builds.append(config)
        return network._graph


class Runtime:
    _calls = None

    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(serialized_engine, self._calls)


CLASSES = [
    Builder,
    IBuilderConfig,
    ICudaEngine,
    IExecutionContext,
    INetworkDefinition,
    IOptimizationProfile,
    IRuntimeCache,
    IRuntimeConfig,
    ITimingCache,
    OnnxParser,
    Runtime,
]


def create_fake_module(name, real_module):
    """Loggers and enumerations are the real module's. `calls` lists the builds and contexts."""
    module = types.ModuleType(name)
    vars(module).update({key: value for key, value in vars(real_module).items() if key[0] != "_"})
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    module.__version__ = real_module.__version__
    module.calls = types.SimpleNamespace(builds=[], contexts=[])
    for fake_class in CLASSES:
        subclass = type(fake_class.__name__, (fake_class,), {"_calls": module.calls})
        setattr(module, fake_class.__name__, subclass)
    return module
