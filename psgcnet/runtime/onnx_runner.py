"""The runner for ONNX graphs, in ONNX Runtime."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import onnxruntime

from psgcnet.errors import DeviceError, InputError, summarize_exception
from psgcnet.model.metadata import Metadata
from psgcnet.parallel import get_core_count
from psgcnet.runtime.devices import choose_gpu_index, describe_device
from psgcnet.runtime.runner import BlockingRunner, HostFrames, Outputs, compute_gpu_batch_size

CUDA_PROVIDER = "CUDAExecutionProvider"
_CPU_PROVIDER = "CPUExecutionProvider"

logger = logging.getLogger(__name__)


class OnnxRunner(BlockingRunner):
    """Uses I/O binding. On a GPU, consecutive batches of one shape reuse the input buffer."""

    backend = "onnxruntime"

    def __init__(self, path: Path, device: str = "auto", precision: str | None = None) -> None:
        super().__init__()
        onnxruntime.disable_telemetry_events()
        graph = path.read_bytes()
        self.gpu_index = choose_gpu_index(device)
        if self.gpu_index is not None:
            try:
                self._session = _create_gpu_session(graph, self.gpu_index, path)
            except DeviceError as error:
                if device != "auto":
                    raise
                logger.warning("%s; running on the CPU", error.cause)
                self.gpu_index = None
        if self.gpu_index is None:
            self._session = _create_session(graph, [_CPU_PROVIDER], path)

        stored = self._session.get_modelmeta().custom_metadata_map.get("psgcnet", "null")
        self.metadata = Metadata.from_dict(json.loads(stored), path)
        self.device = describe_device(self.gpu_index)
        self.precision = self.metadata.export["precision"]
        has_fp16 = self.metadata.export.get("float_precision", self.precision) == "fp16"
        if has_fp16 and self.gpu_index is None and precision != "fp16":
            # A CPU has no FP16 kernels, and would cast around every layer.
            self._session = _create_session(convert_fp16_to_fp32(graph), [_CPU_PROVIDER], path)
            self.precision = "int8" if self.precision == "int8" else "fp32"
        self._memory = ("cpu", 0) if self.gpu_index is None else ("cuda", self.gpu_index)
        self._input: Any = None
        available_names = {output.name for output in self._session.get_outputs()}
        self._output_names = [name for name in Outputs._fields if name in available_names]

    def get_batch_size(self, height: int, width: int) -> int:
        is_fixed = self._session.get_inputs()[0].shape[0] == 1
        if self.gpu_index is None or is_fixed:
            return 1
        return compute_gpu_batch_size(height, width)

    def bind_input(self, frames: HostFrames) -> Callable[[], object]:
        value = onnxruntime.OrtValue.ortvalue_from_numpy(frames, *self._memory)
        return lambda: self._run_bound(value)

    def _run(self, frames: HostFrames) -> Outputs:
        if self._input is not None and tuple(self._input.shape()) == frames.shape:
            value = self._input
            value.update_inplace(frames)
        else:
            value = onnxruntime.OrtValue.ortvalue_from_numpy(frames, *self._memory)
            # On a CPU the value is a view of the caller's array, which must not be overwritten.
            self._input = None if self.gpu_index is None else value
        return Outputs(*self._run_bound(value).copy_outputs_to_cpu())

    def _run_bound(self, value: Any) -> Any:
        binding = self._session.io_binding()
        binding.bind_ortvalue_input("frames", value)
        for name in self._output_names:
            binding.bind_output(name, *self._memory)
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding


def _create_gpu_session(graph: bytes, gpu_index: int, path: Path) -> onnxruntime.InferenceSession:
    remedy = 'install onnxruntime-gpu[cuda,cudnn] for your driver, or use `device="cpu"`'
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError("this build of ONNX Runtime cannot use the GPU", remedy)
    # The default search would benchmark every convolution again for each image size.
    options = {"device_id": gpu_index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    cause = "its CUDA provider did not load"
    try:
        with redirect_stdout(StringIO()):  # it reports each missing library there
            onnxruntime.preload_dlls()
        session = _create_session(graph, [(CUDA_PROVIDER, options), _CPU_PROVIDER], path)
        # Where the provider's library does not load, the session silently omits it.
        if CUDA_PROVIDER in session.get_providers():
            return session
    except InputError as error:
        _create_session(graph, [_CPU_PROVIDER], path)  # raises if the file is the cause
        cause = summarize_exception(error.__cause__ or error)
    raise DeviceError(f"ONNX Runtime cannot use the GPU ({cause})", remedy)


def _create_session(graph: bytes, providers: list[Any], path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # A memory pattern is planned on the second frame of each size, and doubles the host memory.
    options.enable_mem_pattern = providers != [_CPU_PROVIDER]
    options.add_session_config_entry("session.dynamic_block_base", "4")  # for cores of uneven speed
    if get_core_count() != os.cpu_count():
        options.intra_op_num_threads = get_core_count()
    try:
        return onnxruntime.InferenceSession(graph, options, providers, enable_fallback=0)
    except Exception as error:  # its errors have no common class
        cause = f"is truncated, or not ONNX ({summarize_exception(error)})"
        raise InputError(cause, "export it again", path=path) from error


def convert_fp16_to_fp32(graph: bytes) -> bytes:
    import onnx

    model = onnx.load_from_string(graph)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == onnx.TensorProto.FLOAT16 and not tensor.external_data:
            values = onnx.numpy_helper.to_array(tensor).astype("float32")
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT16:
            attribute.i = onnx.TensorProto.FLOAT
    del model.graph.value_info[:]
    return bytes(model.SerializeToString())


def load_runner(path: Path, device: str, precision: str | None) -> OnnxRunner:
    return OnnxRunner(path, device, precision)
