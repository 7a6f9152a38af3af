"""The Bayesian loss, its expected counts, and the other Triton kernels."""

from psgcnet.kernels.expected_counts import choose_backend, expected_counts
from psgcnet.kernels.loss import BayesianLoss
from psgcnet.kernels.packing import PackedPoints

__all__ = ["BayesianLoss", "PackedPoints", "choose_backend", "expected_counts"]
