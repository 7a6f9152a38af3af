"""Depthwise convolution with a backward pass that uses only oneDNN's fast CPU kernels.

oneDNN's fast weight gradient supports kernel widths up to 3, and its input gradient has no strided
BF16 implementation. The fallback is 10 to 50 times slower, and would take half of a training step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MAX_FAST_KERNEL_WIDTH = 3


class DepthwiseConv2d(nn.Conv2d):
    """Replaces a convolution with one group per channel, an odd kernel and "same" padding."""

    def __init__(self, conv: nn.Conv2d) -> None:
        channels, _, kernel_size, _ = conv.weight.shape
        super().__init__(
            channels,
            channels,
            kernel_size,
            stride=conv.stride[0],
            padding=kernel_size // 2,
            groups=channels,
            bias=False,
        )
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, x: Tensor) -> Tensor:
        needs_gradient = self.weight.requires_grad and torch.is_grad_enabled()
        if needs_gradient and x.is_cpu and not torch.compiler.is_compiling():
            return _DepthwiseConvFunction.apply(x, self.weight, self.bias, self.stride[0])
        return super().forward(x)


class _DepthwiseConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, bias, stride, padding=weight.shape[3] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad_input = _compute_input_gradient(grad_output, x, weight, ctx.stride)
        grad_weight, grad_bias = _compute_parameter_gradients(grad_output, x, weight, ctx.stride)
        has_bias = ctx.needs_input_grad[2]
        return grad_input, grad_weight, grad_bias if has_bias else None, None


def _compute_input_gradient(grad_output: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    if stride != 1:
        grad_output = grad_output.to(weight.dtype)
    # The input gradient depends on the input's shape and layout, but not on its values.
    placeholder = torch.empty_like(x, dtype=grad_output.dtype)
    grad_input, _, _ = _run_convolution_backward(
        grad_output,
        placeholder,
        weight,
        stride=stride,
        padding_x=weight.shape[3] // 2,
        output_mask=[True, False, False],
    )
    return grad_input


def _compute_parameter_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Compute the weight gradient three kernel columns at a time, from shifted copies of `x`."""
    kernel_size = weight.shape[3]
    grad_weight = torch.empty_like(weight)
    for first_column in range(0, kernel_size - 1, _MAX_FAST_KERNEL_WIDTH - 1):
        columns = grad_weight[..., first_column : first_column + _MAX_FAST_KERNEL_WIDTH]
        shift = first_column + 1 - kernel_size // 2  # of these columns from the kernel's center
        if shift == 0:
            shifted, padding_x = x, 1
        else:
            shifted, padding_x = F.pad(x, (1 - shift, 1 + shift)), 0
        _, grad_columns, grad_bias = _run_convolution_backward(
            grad_output,
            shifted.to(grad_output.dtype),
            columns,
            stride=stride,
            padding_x=padding_x,
            output_mask=[False, True, True],
        )
        columns.copy_(grad_columns)
    return grad_weight, grad_bias


def _run_convolution_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    stride: int,
    padding_x: int,
    output_mask: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, weight and bias gradients that `output_mask` selects."""
    channels, _, kernel_height, _ = weight.shape
    return torch.ops.aten.convolution_backward(
        grad_output,
        x,
        weight.to(grad_output.dtype),
        bias_sizes=[channels],
        stride=[stride, stride],
        padding=[kernel_height // 2, padding_x],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=channels,
        output_mask=output_mask,
    )
