import pytest
import torch
from torch import nn

from psgcnet.model.depthwise import DepthwiseConv2d


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("size", [(16, 16), (9, 14), (2, 2)])
@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
def test_gradients_match_conv2d(kernel_size, stride, size, dtype, tolerance):
    torch.manual_seed(0)
    reference = nn.Conv2d(24, 24, kernel_size, stride, padding=kernel_size // 2, groups=24)
    depthwise = DepthwiseConv2d(reference)
    depthwise.bias = reference.bias
    x = torch.randn(2, 24, *size).contiguous(memory_format=torch.channels_last).requires_grad_()

    expected = reference(x)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        actual = depthwise(x)
    assert actual.dtype == dtype
    assert actual.grad_fn.name() == "_DepthwiseConvFunctionBackward"

    inputs = (x, reference.weight, reference.bias)
    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    for gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert (gradient - expected_gradient).norm() <= tolerance * expected_gradient.norm()
