import pytest
import torch
from torch.nn import functional as F

pytest.importorskip("triton")
pytestmark = pytest.mark.sanitized


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("activation", "pool"),
    [("identity", False), ("relu", False), ("relu", True), ("hardswish", False)],
)
def test_values_and_gradients_match_pytorch(accelerator, activation, pool, dtype):
    from psgcnet.kernels.epilogue import apply_epilogue

    torch.manual_seed(0)
    x = (3 * torch.randn(3, 24, 6, 10)).to(accelerator, dtype).requires_grad_()
    bias = torch.randn(24, device=accelerator, requires_grad=True)
    expected = x.float() + bias[:, None, None]
    if activation != "identity":
        expected = getattr(F, activation)(expected)
    if pool:
        expected = F.max_pool2d(expected, 2)
    expected = expected.to(dtype)
    actual = apply_epilogue(x, bias, activation, pool)
    torch.testing.assert_close(actual, expected)

    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, (x, bias), upstream) for output in (actual, expected)]
    tolerance = 1e-2 if dtype == torch.float16 else 1e-4
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def test_nan_survives_relu_and_pooling(accelerator):
    from psgcnet.kernels.epilogue import apply_epilogue

    x = torch.ones(1, 8, 2, 4, device=accelerator)
    x[0, 3, 1, 0] = torch.nan
    output = apply_epilogue(x, x.new_zeros(8), "relu", pool=True)
    assert output.isnan().nonzero().tolist() == [[0, 3, 0, 0]]
