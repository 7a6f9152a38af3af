"""A 90% prediction interval for a count, by split conformal calibration on validation images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

COVERAGE = 0.9

# At most _MAX_RISK of all validation sets may give an interval that covers under _MIN_COVERAGE.
_MIN_COVERAGE = 0.85
_MAX_RISK = 0.1
_MIN_GROUP_COUNT = 19
_MAX_EXTRAPOLATION = 3  # times the largest calibration count


def index_groups(groups: Sequence[str | None]) -> NDArray[np.intp]:
    """Number the groups from 0. Each None is a group of its own."""
    indices: dict[str | int, int] = {}
    keys = (position if group is None else group for position, group in enumerate(groups))
    return np.array([indices.setdefault(key, len(indices)) for key in keys], np.intp)


def calibrate_interval(
    predicted: NDArray[np.float64],
    true: NDArray[np.float64],
    groups: Sequence[str | None] | None = None,
) -> dict[str, float] | None:
    """Return the calibration record for a model's metadata, or None for too few groups.

    Errors grow with the count, so the nonconformity score is |error| / sqrt(predicted + 1).
    Images with the same entry in `groups`, such as a clip's frames, have correlated errors. Each
    group therefore is one observation, whose weight is divided among its images.
    """
    group_indices = index_groups([None] * len(true) if groups is None else groups)
    group_sizes = np.bincount(group_indices)
    group_count = len(group_sizes)
    if group_count < _MIN_GROUP_COUNT:
        return None
    from scipy.special import bdtr

    # The conformal rank gives COVERAGE on average over validation sets, but one small set is often
    # easier than the test images. The binomial tolerance rank bounds that risk.
    conformal_rank = math.ceil((group_count + 1) * COVERAGE)
    confidence = bdtr(np.arange(group_count), group_count, _MIN_COVERAGE)
    tolerance_rank = int(np.argmax(confidence >= 1 - _MAX_RISK)) + 1
    rank = max(conformal_rank, tolerance_rank)

    scores = np.abs(predicted - true) / np.sqrt(predicted + 1)
    order = scores.argsort()
    cumulative_weights = (1 / group_sizes[group_indices[order]]).cumsum().round(6)
    width = float(scores[order[cumulative_weights.searchsorted(rank)]])
    if width == 0:  # on blank images, the masked density is exactly zero
        return None
    return {"width": width, "largest_count": float(predicted.max())}


def compute_interval(
    count: float, calibration: dict[str, Any] | None
) -> tuple[float, float] | None:
    """Return (low, high). None far above the calibrated range, where bias exceeds the width."""
    if calibration is None or count > _MAX_EXTRAPOLATION * calibration["largest_count"]:
        return None
    half_width = calibration["width"] * math.sqrt(count + 1)
    return max(count - half_width, 0.0), count + half_width
