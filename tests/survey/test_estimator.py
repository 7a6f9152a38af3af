from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from psgcnet.media.windows import WindowGrid
from psgcnet.survey.estimator import (
    compute_probabilities,
    count_samples_to_halve,
    draw_order,
    estimate_total,
)


def simulate(model_counts, true_counts, sample_count, repetitions=400):
    probabilities = compute_probabilities(model_counts)
    orders = (draw_order(probabilities, seed) for seed in range(repetitions))
    estimates = [
        estimate_total(model_counts[order], probabilities[order], true_counts[order[:sample_count]])
        for order in orders
    ]
    return np.array([(total, *interval) for total, interval in estimates]).T


@pytest.fixture(scope="module")
def true_counts():
    random = np.random.default_rng(0)
    return random.poisson(random.gamma(0.7, 15, 2000)).astype(float)


def test_expectation_over_all_draws_is_the_true_total():
    model_counts, true_counts = np.array([9.0, 30, 4, 14, 6]), np.array([12.0, 25, 9, 20, 7])
    probabilities = compute_probabilities(model_counts)
    expectation = 0
    for order in map(list, permutations(range(5))):
        drawn = probabilities[order]
        likelihood = np.prod(drawn / drawn[::-1].cumsum()[::-1])
        estimate = estimate_total(model_counts[order], drawn, true_counts[order[:2]])
        expectation += likelihood * estimate.total
    assert expectation == pytest.approx(true_counts.sum())


@pytest.mark.parametrize(("factor", "min_coverage"), [(1, 0.92), (0.3, 0.9), (2, 0.9), (0, 0.88)])
def test_interval_covers_the_total_with_a_biased_model(true_counts, factor, min_coverage):
    noise = np.random.default_rng(1).lognormal(0, 0.2, len(true_counts))
    totals, lows, highs = simulate(factor * true_counts * noise, true_counts, 40)
    expected = true_counts.sum()
    assert totals.mean() == pytest.approx(expected, rel=0.04)
    assert min_coverage <= np.mean((lows <= expected) & (expected <= highs)) < 0.995


def test_additional_samples_halve_the_interval(true_counts):
    true_counts = true_counts[:600]
    model_counts = (true_counts + np.random.default_rng(1).normal(0, true_counts**0.5)).clip(0)
    sample_counts = (40, 40 + count_samples_to_halve(40, 600))
    first, second = (simulate(model_counts, true_counts, count, 60) for count in sample_counts)
    ratio = np.median(second[2] - second[1]) / np.median(first[2] - first[1])
    assert ratio == pytest.approx(0.5, abs=0.1)


def test_sample_without_objects_does_not_claim_certainty():
    model_counts = np.zeros(1000)
    estimate = estimate_total(model_counts, compute_probabilities(model_counts), np.zeros(40))
    assert estimate.total == estimate.interval[0] == 0 and estimate.interval[1] > 25


def test_skipped_samples_widen_the_interval(true_counts):
    model_counts = true_counts / 2
    probabilities = compute_probabilities(model_counts)
    labeled = true_counts[:40].copy()
    complete = estimate_total(model_counts, probabilities, labeled)
    labeled[np.argsort(labeled)[-6:]] = np.nan
    low, high = estimate_total(model_counts, probabilities, labeled).interval
    assert low < complete.total < high and high - low > np.ptp(complete.interval)


@given(st.integers(1, 900), st.integers(1, 900), st.floats(20, 1000))
def test_windows_partition_the_image(width, height, side):
    grid = WindowGrid.from_side((width, height), side)
    coverage = np.zeros((height, width), int)
    for index, (left, top, right, bottom) in enumerate(grid.get_boxes(np.arange(len(grid)))):
        coverage[top:bottom, left:right] += 1
        assert grid.find_index(((left + right) / 2, (top + bottom) / 2)) == index
    assert (coverage == 1).all()
