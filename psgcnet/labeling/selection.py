"""Ranking unlabeled windows by what their labels would teach the model."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.inference.result import Result
from psgcnet.labeling.window_source import Window

_OBJECT_CELLS = 5  # the side of a square that holds one object's density


class Candidate(NamedTuple):
    window: Window
    result: Result | None  # None until the model is trained
    uncertainty: float
    novelty: float


def compute_uncertainty(result: Result) -> float:
    """Return the density that forms no whole object."""
    from scipy.ndimage import uniform_filter

    local_mass = uniform_filter(result.density, _OBJECT_CELLS, mode="constant") * _OBJECT_CELLS**2
    return float((result.density * (1 - local_mass).clip(0)).sum())


def compute_novelties(embeddings: NDArray, labeled_embeddings: NDArray) -> NDArray:
    """Return each embedding's standardized distance from the nearest labeled one."""
    from scipy.spatial.distance import cdist

    if not len(labeled_embeddings):
        return np.zeros(len(embeddings))
    deviations = embeddings.std(0) + 1e-6
    return cdist(embeddings / deviations, labeled_embeddings / deviations).min(1)


class Selector:
    """Applies `criteria` in turn: a field of Candidate, or "random".

    Hard windows alone have so many false positives that the model learns to undercount.
    """

    def __init__(
        self, seed: int = 0, criteria: Sequence[str] = ("uncertainty", "novelty", "random")
    ) -> None:
        self._random = np.random.default_rng(seed)
        self._criteria = cycle(criteria)

    def select(self, candidates: Sequence[Candidate]) -> Candidate:
        criterion = next(self._criteria)
        if criterion == "random":
            return candidates[int(self._random.integers(len(candidates)))]
        return max(candidates, key=lambda candidate: getattr(candidate, criterion))
