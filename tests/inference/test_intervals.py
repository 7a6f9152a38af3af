import numpy as np
import pytest

from psgcnet.inference.intervals import calibrate_interval, compute_interval


@pytest.mark.parametrize("image_count", [19, 29, 43, 200])
def test_mean_coverage_is_90_percent_and_rarely_below_85(image_count):
    generator = np.random.default_rng(0)
    predicted = np.full(image_count, 300.0)
    coverages = []
    for _ in range(1000):
        true = predicted + generator.uniform(-50, 50, image_count)
        low, high = compute_interval(300, calibrate_interval(predicted, true))
        coverages.append((high - low) / 100)
    assert 0.899 < np.mean(coverages) < 0.96
    assert np.quantile(coverages, 0.1) > 0.85


def test_calibration_requires_19_images():
    assert calibrate_interval(np.ones(18), np.zeros(18)) is None
    assert calibrate_interval(np.ones(19), np.zeros(19)) is not None


def test_interval_is_nonnegative_and_absent_outside_calibrated_range():
    calibration = {"width": 2.0, "largest_count": 33.0}
    assert compute_interval(0, calibration) == (0, 2)
    assert compute_interval(99, calibration) == (79, 119)
    assert compute_interval(100, calibration) is None
    assert compute_interval(1, None) is None


def test_coverage_holds_for_correlated_frames_of_unequal_clips():
    generator = np.random.default_rng(0)
    clips = np.repeat(np.arange(20), [200] + [5] * 19)
    predicted = np.full(len(clips), 300.0)
    coverages = {"independent": [], "grouped": []}
    for _ in range(200):
        true = predicted + generator.uniform(-50, 50, 20)[clips]
        for name, groups in (("independent", None), ("grouped", list(map(str, clips)))):
            low, high = compute_interval(300, calibrate_interval(predicted, true, groups))
            coverages[name].append((high - low) / 100)
    assert np.mean(coverages["independent"]) < 0.85
    assert np.mean(coverages["grouped"]) > 0.9


def test_calibration_requires_19_groups_and_a_nonzero_error():
    assert calibrate_interval(np.ones(90), np.zeros(90), ["a", "b", "c"] * 30) is None
    assert calibrate_interval(np.zeros(30), np.zeros(30)) is None
