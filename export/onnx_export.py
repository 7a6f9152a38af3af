"""A network as an ONNX graph: uint8 frames in; density map, count and embedding out."""

import json
import warnings
from dataclasses import replace

import onnx
import torch

from psgcnet.export.quiet import suppress_library_logs
from psgcnet.media.pixels import Size
from psgcnet.model.inference_model import InferenceModel
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet, compute_flops_per_pixel

_OPSET = 20  # quantization with FP16 scales needs 19; TensorRT 10.13 reads 20
_IR_VERSION = 9


def export_onnx(network: PSGCNet, half: bool, fixed_size: Size | None = None) -> onnx.ModelProto:
    """The graph accepts any batch size, height and width, or only one frame of `fixed_size`."""
    # The example has several windows along each axis, so that their number stays symbolic.
    side = 2 * (network.architecture.context or 64) + 40
    shape = (1, fixed_size[1], fixed_size[0], 3) if fixed_size else (2, side, side + 64, 3)
    output_names = ["density", "count", "embedding"]
    if network.architecture.class_count > 1:
        output_names.append("class_density")
    model = InferenceModel(network, half)
    for layer in model.modules():
        if hasattr(layer, "inplace"):
            layer.inplace = False  # type: ignore[assignment]  # saves a third of the tracing time
    with suppress_library_logs(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (torch.zeros(shape, dtype=torch.uint8),),
            input_names=["frames"],
            output_names=output_names,
            dynamic_shapes=None if fixed_size else [{0: "batch", 1: "height", 2: "width"}],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    graph.ir_version = _IR_VERSION

    # The exporter stores each node's stack trace, which contains local paths.
    body = graph.graph
    for part in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        del part.metadata_props[:]
    return graph


def attach_metadata(
    graph: onnx.ModelProto, metadata: Metadata, export_fields: dict[str, object]
) -> Metadata:
    """Store the metadata in the graph, so that it needs no sidecar file."""
    flops = compute_flops_per_pixel(metadata.architecture)
    metadata = replace(metadata, export={"flops_per_pixel": flops, **export_fields})
    onnx.helper.set_model_props(graph, {"psgcnet": json.dumps(metadata.to_dict())})
    return metadata
