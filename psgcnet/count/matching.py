"""One-to-one matching of predicted points with ground truth points."""

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.records import Points, Sample

_RADIUS_METERS = 6.0
_RADIUS_PIXELS = 16.0


def choose_match_radius(sample: Sample) -> float:
    resolution = sample.image.ground_resolution
    return _RADIUS_PIXELS if resolution is None else _RADIUS_METERS / float(np.mean(resolution))


def match_points(predicted: Points, true: Points, radius: float) -> NDArray[np.int32]:
    """Return each true point's predicted index, or -1, in a maximum matching within `radius`."""
    from scipy.sparse import csgraph, csr_array
    from scipy.spatial import KDTree

    if len(predicted) == 0 or len(true) == 0:
        return np.full(len(true), -1, np.int32)
    pairs = KDTree(predicted).sparse_distance_matrix(KDTree(true), radius, output_type="ndarray")
    graph = csr_array((np.ones(len(pairs)), (pairs["i"], pairs["j"])), (len(predicted), len(true)))
    return csgraph.maximum_bipartite_matching(graph)


def count_matches(predicted: Points, true: Points, radius: float) -> int:
    return int((match_points(predicted, true, radius) >= 0).sum())
