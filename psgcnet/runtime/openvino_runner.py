"""The runner for ONNX graphs in BF16 on a CPU, in OpenVINO. ONNX Runtime has no BF16 kernels."""

import json
import sys
from pathlib import Path
from typing import Any

from psgcnet.errors import DeviceError, InputError, ParameterError
from psgcnet.extras import import_optional
from psgcnet.model.metadata import Metadata, compute_density_size
from psgcnet.runtime.runner import BlockingRunner, HostFrames, Outputs

_CONVERTER_MODULE = "openvino.tools.ovc"
_PRECISION_HINTS = {"bf16": "bf16", "fp32": "f32"}
_REMEDY = "omit `precision`"


def import_openvino() -> Any:
    """Import OpenVINO without its model converter, which sends telemetry on import."""
    if _CONVERTER_MODULE in sys.modules:
        return import_optional("openvino", "BF16")
    sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        return import_optional("openvino", "BF16")
    finally:
        del sys.modules[_CONVERTER_MODULE]


class OpenVinoRunner(BlockingRunner):
    backend, device = "openvino", "cpu"

    def __init__(self, path: Path, precision: str = "bf16") -> None:
        super().__init__()
        self.precision = precision
        core = import_openvino().Core()
        if precision.upper() not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise DeviceError("this processor has no BF16 instructions", _REMEDY)
        try:
            graph = core.read_model(path.read_bytes())
        except RuntimeError as error:
            raise InputError("is truncated, or not ONNX", "export it again", path=path) from error
        key = ["framework", "psgcnet"]
        stored = graph.get_rt_info(key).astype(str) if graph.has_rt_info(key) else "null"
        self.metadata = Metadata.from_dict(json.loads(stored), path)
        if self.metadata.export["precision"] == "int8":
            raise ParameterError("has the precision int8", _REMEDY, path=path)
        available_names = {name for output in graph.outputs for name in output.names}
        self._output_names = [name for name in Outputs._fields if name in available_names]
        _pad_pooling_windows(graph)
        config = {"INFERENCE_PRECISION_HINT": _PRECISION_HINTS[precision]}
        self._request = core.compile_model(graph, "CPU", config).create_infer_request()

    def _run(self, frames: HostFrames) -> Outputs:
        outputs = self._request.infer([frames], share_inputs=True)
        density = outputs["density"]
        # If shape inference fails, OpenVINO silently returns its previous output.
        batch_size, height, width = frames.shape[:3]
        if density.shape != (batch_size, compute_density_size(height), compute_density_size(width)):
            raise DeviceError(f"OpenVINO cannot run a frame of {width}x{height}", _REMEDY)
        return Outputs(*(outputs[name] for name in self._output_names))


def _pad_pooling_windows(graph: Any) -> None:
    """Replace ceil_mode with padding, which also works on a map smaller than the window."""
    for node in graph.get_ops():
        if node.get_type_name() == "AvgPool":
            node.set_attribute("pads_end", [side - 1 for side in node.get_attributes()["kernel"]])
            node.set_attribute("rounding_type", "floor")
    graph.validate_nodes_and_infer_types()


def load_runner(path: Path, device: str, precision: str | None) -> OpenVinoRunner:
    if device not in ("auto", "cpu"):
        raise ParameterError(f"bf16 runs on a CPU, not on {device}", _REMEDY)
    return OpenVinoRunner(path)
