"""Drawing windows, and estimating a total from their true counts.

Windows are drawn without replacement, with probabilities that grow with the model's count. Each
draw gives an unbiased estimate of the model's total error (Des Raj, 1956), however wrong the model
is. So does any prefix of the draws, and a sample can therefore be extended.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float64]

MIN_SAMPLES = 10

_BACKGROUND_FRACTION = 0.25  # of the mean count, added so that windows predicted empty are drawn
_TAIL_PROBABILITY = 0.025
_BOOTSTRAP_COUNT = 1000


class Estimate(NamedTuple):
    total: float
    interval: tuple[float, float]  # 95%


def compute_probabilities(model_counts: Vector) -> Vector:
    """A count's error grows about with its square root."""
    weights = np.sqrt(model_counts + _BACKGROUND_FRACTION * model_counts.mean() + 1e-9)
    return weights / weights.sum()


def draw_order(probabilities: Vector, seed: int) -> NDArray[np.intp]:
    """Return all indices in the order of successive draws."""
    arrival_times = np.random.default_rng(seed).exponential(size=len(probabilities))
    return np.argsort(arrival_times / probabilities)


def estimate_total(model_counts: Vector, probabilities: Vector, true_counts: Vector) -> Estimate:
    """Estimate the sum of the true counts of all windows.

    Args:
        model_counts: of all windows, in the order of drawing, like `probabilities`.
        true_counts: of the first windows. NaN marks a skipped one, for which the interval spans the
            smallest and the largest relative error of the others.
    """
    counts, weights = model_counts[: len(true_counts)], probabilities[: len(true_counts)]
    is_skipped = np.isnan(true_counts)
    relative_errors = ((true_counts - counts) / weights)[~is_skipped]

    def impute(relative_error: float) -> Estimate:
        imputed = np.maximum(counts + relative_error * weights, 0)
        return _estimate(model_counts, probabilities, np.where(is_skipped, imputed, true_counts))

    total, (low, high) = impute(relative_errors.mean())
    if is_skipped.any():
        low = min(low, impute(relative_errors.min()).interval[0])
        high = max(high, impute(relative_errors.max()).interval[1])
    minimum = float(np.nansum(true_counts))
    return Estimate(max(total, minimum), (max(low, minimum), max(high, minimum)))


def count_samples_to_halve(sample_count: int, window_count: int) -> int:
    """Return the additional samples, given that the variance is proportional to 1 / n - 1 / N."""
    required_count = 4 / (1 / sample_count + 3 / window_count)
    return math.ceil(round(required_count, 6)) - sample_count


def _estimate(model_counts: Vector, probabilities: Vector, true_counts: Vector) -> Estimate:
    from scipy.special import stdtrit

    sample_count, window_count = len(true_counts), len(model_counts)
    if sample_count == window_count:
        total = float(true_counts.sum())
        return Estimate(total, (total, total))

    errors = true_counts - model_counts[:sample_count]
    drawn = probabilities[:sample_count]
    expansions = (1 - (drawn.cumsum() - drawn)) / drawn
    estimates = model_counts.sum() + errors.cumsum() - errors + errors * expansions

    # Later draws leave less unknown. These weights are optimal for uniform probabilities.
    undrawn_counts = window_count - np.arange(sample_count, dtype=np.float64)
    weights = 1 / (undrawn_counts * (undrawn_counts - 1))
    weights /= weights.sum()
    total = float(weights @ estimates)
    deviations = sample_count * weights * (estimates - total)

    # One more object in one window, so that a sample without errors does not claim certainty.
    min_variance = (window_count / sample_count - 1) ** 2

    def compute_standard_error(values: Vector) -> Vector:
        return np.sqrt(values.var(-1, ddof=1) / sample_count + min_variance)

    # The errors are skewed, so each side takes the wider of Student's t and the bootstrap-t.
    resamples = np.random.default_rng(0).choice(deviations, (_BOOTSTRAP_COUNT, sample_count))
    statistics = resamples.mean(1) / compute_standard_error(resamples)
    lower, upper = np.quantile(statistics, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    student = stdtrit(sample_count - 1, 1 - _TAIL_PROBABILITY)
    standard_error = compute_standard_error(deviations)
    low = total - max(upper, student) * standard_error
    high = total + max(-lower, student) * standard_error
    return Estimate(total, (float(low), float(high)))
