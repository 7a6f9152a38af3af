"""TensorRT runner. PyTorch allocates the device buffers and the CUDA stream."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from psgcnet.errors import DeviceError, ParameterError
from psgcnet.model.metadata import compute_density_size
from psgcnet.runtime import cuda
from psgcnet.runtime.cuda_runner import CudaRunner, DeviceOutputs, Network
from psgcnet.runtime.devices import list_gpus
from psgcnet.runtime.engine_file import REBUILD_REMEDY, RTX_LIBRARY, open_engine_file
from psgcnet.runtime.runner import Outputs
from psgcnet.runtime.tuning_cache import TuningCache


class TensorRtRunner(CudaRunner):
    """One execution context serves all shapes, and each CUDA graph has its own."""

    def __init__(self, path: Path, device: str = "auto") -> None:
        plan, self.metadata, self._trt, gpu_index = open_engine_file(path, device)
        super().__init__(cuda.get_torch_device(f"cuda:{gpu_index}"))
        self.backend = self._trt.__name__
        self.precision = self.metadata.export["precision"]
        self._path = path
        self._tuning_cache = TuningCache(self.metadata.export["sha256"], list_gpus()[gpu_index])
        self._runtime_cache: Any = None

        with torch.cuda.stream(self._stream):
            # Each of these must outlive the next, and TensorRT holds no references.
            self._logger = self._trt.Logger(self._trt.Logger.ERROR)
            self._runtime = self._trt.Runtime(self._logger)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise DeviceError(f"does not load on {self.device}", REBUILD_REMEDY, path=path)
            names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
            has_embedding = "embedding" in names
            self._embedding_size = (
                self._engine.get_tensor_shape("embedding")[1] if has_embedding else 0
            )
            self._generic_network = self._create_network(specialize=False)
            self._save_runtime_cache()

    def get_batch_size(self, height: int, width: int) -> int:
        return int(self.metadata.export["max_batch"])

    def _run(self, frames: Tensor) -> DeviceOutputs:
        return self._generic_network(frames)

    def _specialize(self, frames: Tensor) -> Network:
        network = self._create_network(specialize=True)
        network(frames)
        self._stream.synchronize()
        self._save_runtime_cache()
        return network

    def _create_network(self, specialize: bool) -> Network:
        # Activation memory comes from PyTorch's allocator, so that all contexts share it.
        user_managed = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config = None
        if self.backend == RTX_LIBRARY:
            config = self._create_rtx_config(specialize)
            config.set_execution_context_allocation_strategy(user_managed)
        context = self._engine.create_execution_context(user_managed if config is None else config)
        if context is None:
            raise DeviceError(f"does not load on {self.device}", REBUILD_REMEDY, path=self._path)
        return partial(self._enqueue, context, config)

    def _create_rtx_config(self, specialize: bool) -> Any:
        """TensorRT-RTX compiles kernels at run time: generic ones, then faster ones per shape.

        By default it swaps those in from a background thread, which a CUDA graph would miss.
        """
        config = self._engine.create_runtime_config()
        strategies = self._trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if specialize else strategies.NONE
        )
        if self._runtime_cache is None:
            self._runtime_cache = config.create_runtime_cache()
            if content := self._tuning_cache.read():
                self._runtime_cache.deserialize(content)  # it rejects another driver's cache
        config.set_runtime_cache(self._runtime_cache)
        return config

    def _save_runtime_cache(self) -> None:
        if self._runtime_cache is not None:
            self._tuning_cache.write(bytes(self._runtime_cache.serialize()))

    def _enqueue(self, context: Any, config: Any, frames: Tensor) -> DeviceOutputs:
        """`config` is an argument only so that it lives as long as `context`."""
        batch_size, height, width, _ = frames.shape
        if not context.set_input_shape("frames", tuple(frames.shape)):
            raise ParameterError(
                f"does not accept {batch_size} frames of {width}x{height}",
                "export it with another `min_size`, `max_size` or `batch`",
                path=self._path,
            )
        density_shape = (batch_size, compute_density_size(height), compute_density_size(width))
        tensors = {
            "frames": frames,
            "density": frames.new_empty(density_shape, dtype=torch.float32),
            "count": frames.new_empty(batch_size, dtype=torch.float32),
        }
        if self._embedding_size:
            shape = (batch_size, self._embedding_size)
            tensors["embedding"] = frames.new_empty(shape, dtype=torch.float32)
        if (class_count := self.metadata.architecture.class_count) > 1:
            class_shape = (batch_size, class_count, *density_shape[1:])
            tensors["class_density"] = frames.new_empty(class_shape, dtype=torch.float32)
        for name, tensor in tensors.items():
            if not context.set_tensor_address(name, tensor.data_ptr()):
                raise DeviceError(f"has no tensor {name!r}", REBUILD_REMEDY, path=self._path)
        workspace = frames.new_empty(context.update_device_memory_size_for_shapes())
        context.set_device_memory(workspace.data_ptr(), len(workspace))
        if not context.execute_async_v3(self._stream.cuda_stream):
            raise DeviceError("TensorRT failed to run it", REBUILD_REMEDY, path=self._path)
        return tuple(tensors[name] for name in Outputs._fields if name in tensors)


def load_runner(path: Path, device: str, precision: str | None) -> TensorRtRunner:
    return TensorRtRunner(path, device)
