"""The reference backend, against values computed by hand from the papers' equations."""

from math import exp

import pytest
import torch

from psgcnet.kernels import BayesianLoss, expected_counts

# Two cells, at (4, 4) and (12, 4). The points are 3 and 5 pixels from the first, and
# sqrt(73) and 3 from the second.
DENSITY = torch.tensor([[[[0.5, 2.0]]]], dtype=torch.float64)
POINTS = [torch.tensor([[4.0, 7.0], [9.0, 4.0]])]


def compute_by_hand(background, priors=(1, 1)):
    """With sigma 4, so that 2 sigma^2 is 32."""
    first = [priors[0] * exp(-9 / 32), priors[1] * exp(-25 / 32), background]
    second = [priors[0] * exp(-73 / 32), priors[1] * exp(-9 / 32), background]
    return [0.5 * a / sum(first) + 2 * b / sum(second) for a, b in zip(first, second, strict=True)]


def compute_counts(**options):
    return torch.cat(expected_counts(DENSITY, POINTS, sigma=4, backend="reference", **options))


def test_counts_without_background():
    assert compute_counts(background=None).tolist() == pytest.approx(compute_by_hand(0), rel=1e-12)


def test_background_lies_a_margin_from_the_nearest_point():
    # The margin is 0.75 * 8 = 6 pixels, and each cell's nearest point is 3 away.
    expected = compute_by_hand(exp(-((6 - 3) ** 2) / 32))
    assert compute_counts(background=0.75).tolist() == pytest.approx(expected, rel=1e-12)


def test_priors():
    actual = compute_counts(background=0.75, priors=[torch.tensor([2.0, 0.25])])
    assert actual.tolist() == pytest.approx(compute_by_hand(exp(-9 / 32), (2, 0.25)), rel=1e-12)


@pytest.mark.parametrize("targets", [None, (0.25, 1.0)])
def test_loss(targets):
    first, second, background = compute_by_hand(exp(-9 / 32))
    a, b = targets or (1, 1)
    expected = abs(a - first) + abs(b - second) + background + 0.1 * abs(2.5 - a - b)
    loss = BayesianLoss(sigma=4, background=0.75, backend="reference")
    actual = loss(DENSITY, POINTS, targets and [torch.tensor(targets)])
    assert actual.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("background", [None, 0.15])
def test_all_density_is_background_without_points(background):
    loss = BayesianLoss(background=background, backend="reference")
    assert loss(DENSITY, [torch.empty(0, 2)]).item() == pytest.approx(2.5 + 0.1 * 2.5)
