"""An exact rewrite of the pyramids' grouped convolutions, for ONNX Runtime on a CPU.

Its dense kernels are slow with few outputs per group, and its depthwise kernels are not. So a layer
in which each input feeds few outputs becomes a depthwise layer, then a 1x1 layer that sums.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxscript import ir, rewriter

_MAX_FAN_OUT = 4  # outputs per input; above it, the dense kernels are as fast


def optimize_for_cpu(graph: onnx.ModelProto) -> onnx.ModelProto:
    rule = rewriter.RewriteRule(_match_convolution, _replace_with_depthwise, _is_sparse)
    return rewriter.rewrite(graph, [rule])


def _match_convolution(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    return op.Conv(x, weight, bias, _outputs=["output"])


def _is_sparse(context: Any, weight: Any, output: Any, **_: Any) -> bool:
    _, inputs_per_group, kernel_size, _ = weight.shape
    if inputs_per_group == 1 or kernel_size <= 3:
        return False
    return 0 < _compute_fan_out(_expand_groups(weight, output)) <= _MAX_FAN_OUT


def _replace_with_depthwise(op: Any, x: Any, weight: Any, bias: Any, output: Any) -> Any:
    kernels = _expand_groups(weight, output)
    output_count, input_count = kernels.shape[:2]
    fan_out = _compute_fan_out(kernels)
    output_indices = np.argsort(~kernels.any((2, 3)), 0, stable=True)[:fan_out].ravel()
    input_indices = np.tile(np.arange(input_count), fan_out)
    depthwise = kernels[output_indices, input_indices, None]
    sums = np.eye(output_count, dtype=kernels.dtype)[:, output_indices, None, None]

    if fan_out > 1:
        x = op.Concat(*[x] * fan_out, axis=1)
    attributes = dict(output.producer().attributes) | {"group": len(depthwise)}
    x = op.Conv(x, op.initializer(ir.tensor(depthwise), f"{weight.name}.depthwise"), **attributes)
    return op.Conv(x, op.initializer(ir.tensor(sums), f"{weight.name}.sums"), bias)


def _expand_groups(weight: Any, output: Any) -> NDArray[np.float32]:
    """Return the dense (outputs, inputs, side, side) weight, with zeros between the groups."""
    groups = output.producer().attributes.get_int("group", 1)
    kernels = weight.const_value.numpy()
    is_in_group = np.eye(groups, dtype=bool).repeat(len(kernels) // groups, 0)
    is_in_group = is_in_group.repeat(kernels.shape[1], 1)
    return np.where(is_in_group[..., None, None], np.tile(kernels, (1, groups, 1, 1)), 0)


def _compute_fan_out(kernels: NDArray[np.float32]) -> int:
    """Return the maximum number of outputs that one input channel feeds."""
    return int(kernels.any((2, 3)).sum(0).max())
