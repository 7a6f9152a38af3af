"""INT8 quantization as Q/DQ nodes, symmetric as TensorRT requires."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from psgcnet.export.quiet import suppress_library_logs
from psgcnet.runtime.runner import HostFrames

_MIN_INPUT_CHANNELS = 32


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[HostFrames]) -> None:
        self._feeds = ({"frames": np.ascontiguousarray(batch)} for batch in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantize(graph: onnx.ModelProto, batches: Sequence[HostFrames]) -> onnx.ModelProto:
    """Quantize the dense 3x3 convolutions, which do most of the work and tolerate rounding.

    The first layer, grouped and 1x1 convolutions, the gates and the output keep their precision.
    """
    shapes = {weight.name: tuple(weight.dims) for weight in graph.graph.initializer}
    convolutions = [
        node
        for node in graph.graph.node
        if node.op_type == "Conv"
        and shapes[node.input[1]][1] >= _MIN_INPUT_CHANNELS
        and shapes[node.input[1]][2:] == (3, 3)
    ]
    # With its ReLU inside the Q/DQ pair, a convolution maps integers to integers.
    outputs = {node.output[0] for node in convolutions}
    relus = [
        node for node in graph.graph.node if node.op_type == "Relu" and node.input[0] in outputs
    ]

    with suppress_library_logs(), tempfile.TemporaryDirectory() as directory:
        source, destination = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(graph, source)
        quantization.quantize_static(
            source,
            destination,
            _CalibrationReader(batches),
            per_channel=True,
            nodes_to_quantize=[node.name for node in convolutions + relus],
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
        )
        return onnx.load(destination)
