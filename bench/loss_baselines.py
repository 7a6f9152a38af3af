"""Other implementations of the default Bayesian+ loss, to benchmark against.

All use float32, as the papers do, and take a (B, 1, H, W) density and B tensors of points.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from psgcnet.kernels import BayesianLoss

type Loss = Callable[[Tensor, Sequence[Tensor]], Tensor]
type _CountFunction = Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

_DEFAULTS = BayesianLoss()
_LOGIT_SCALE = 0.5 / _DEFAULTS.sigma**2
_PADDING_COORDINATE = 1e6


def create_dense_loss() -> Loss:
    """The papers' loop over images, each with its whole points-by-cells matrix."""
    return _loop_over_images(_compute_dense_counts)


def create_compiled_loss() -> Loss:
    """The same under torch.compile, with dynamic shapes for the varying number of points."""
    return _loop_over_images(torch.compile(_compute_dense_counts, dynamic=True, fullgraph=True))


def create_keops_loss() -> Loss:
    """The same sums in KeOps, which stores no matrix but visits every pair."""
    with redirect_stdout(sys.stderr):
        import pykeops

        pykeops.set_verbose(False)
    return _loop_over_images(_compute_keops_counts)


def compute_batched_loss(density: Tensor, points: Sequence[Tensor]) -> Tensor:
    """The dense loss without the loop: every image is padded to the largest number of points."""
    x, y, margin = _get_grid(density)
    padded = pad_sequence(list(points), batch_first=True, padding_value=_PADDING_COORDINATE)
    targets = (padded[..., 0] < _PADDING_COORDINATE).float()
    cells = density.flatten(1)
    counts, background = _compute_dense_counts(cells, padded, x, y, margin)
    count_errors = _DEFAULTS.count_weight * (cells.sum(1) - targets.sum(1))
    total = (counts - targets).abs().sum() + background.abs().sum() + count_errors.abs().sum()
    return total / len(points)


def _get_grid(density: Tensor) -> tuple[Tensor, Tensor, float]:
    """Return the cells' x and y, and the background margin."""
    height, width = density.shape[2:]
    x = _DEFAULTS.stride * (torch.arange(width, device=density.device) + 0.5)
    y = _DEFAULTS.stride * (torch.arange(height, device=density.device) + 0.5)
    return x, y, (_DEFAULTS.background or 0) * _DEFAULTS.stride * min(height, width)


def _compute_background_logit(max_point_logit: Tensor, margin: float) -> Tensor:
    return -(((-max_point_logit).sqrt() - margin * _LOGIT_SCALE**0.5) ** 2)


def _compute_dense_counts(
    cells: Tensor, points: Tensor, x: Tensor, y: Tensor, margin: float
) -> tuple[Tensor, Tensor]:
    """It writes one matrix; every later pass is in place or a reduction. It may be batched."""
    x_logits = -_LOGIT_SCALE * (x - points[..., :1]) ** 2
    y_logits = -_LOGIT_SCALE * (y - points[..., 1:]) ** 2
    logits = y_logits[..., None] + x_logits[..., None, :]
    max_point_logit = logits.amax(-3)
    background = _compute_background_logit(max_point_logit, margin)
    max_logit = torch.maximum(max_point_logit, background)
    # Without the clamp, exp takes its slow path for almost every pair on a CPU.
    weights = logits.sub_(max_logit[..., None, :, :]).clamp_min_(-50).exp_()
    background = (background - max_logit).exp()
    normalized = cells / (weights.sum(-3) + background).flatten(-2)
    weights, background = weights.flatten(-2), background.flatten(-2)
    if cells.ndim == 1:
        return weights @ normalized, background @ normalized
    return (weights @ normalized[..., None])[..., 0], (background * normalized).sum(-1)


def _compute_keops_counts(
    cells: Tensor, points: Tensor, x: Tensor, y: Tensor, margin: float
) -> tuple[Tensor, Tensor]:
    from pykeops.torch import LazyTensor

    centers = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).view(-1, 1, 2)
    logits = -_LOGIT_SCALE * LazyTensor(centers).sqdist(LazyTensor(points[None].contiguous()))
    max_point_logit = logits.max(1)
    background = _compute_background_logit(max_point_logit, margin)
    max_logit = torch.maximum(max_point_logit, background)
    weights = (logits - LazyTensor(max_logit[:, None])).exp()
    background = (background - max_logit).exp()
    normalized = cells[:, None] / (weights.sum(1) + background)
    return (weights * LazyTensor(normalized[:, None])).sum(0)[:, 0], (background * normalized).sum()


def _loop_over_images(compute_counts: _CountFunction) -> Loss:
    def compute_loss(density: Tensor, points: Sequence[Tensor]) -> Tensor:
        x, y, margin = _get_grid(density)
        total = density.new_zeros(())
        for cells, image_points in zip(density.flatten(1), points, strict=True):
            total = total + _DEFAULTS.count_weight * (cells.sum() - len(image_points)).abs()
            if len(image_points):
                counts, background = compute_counts(cells, image_points, x, y, margin)
                total = total + (1 - counts).abs().sum() + background.abs()
            else:
                total = total + cells.sum().abs()
        return total / len(points)

    return compute_loss
