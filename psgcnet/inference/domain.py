"""The domain check: is an image like those that the model was trained on?

`InferenceModel` computes an embedding for each tile. A tile is out of domain if its
embedding's Mahalanobis distance from the training images exceeds a threshold.
"""

import base64
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from psgcnet.errors import InputError

_SHRINKAGE = 0.01  # of the covariance, toward its diagonal
_VARIANCE_FLOOR = 1e-4  # relative to the mean variance, for channels that are never active


@dataclass(frozen=True)
class DomainModel:
    """A Gaussian over embeddings, stored as its principal components."""

    mean: NDArray[np.float64]  # (C,)
    std: NDArray[np.float64]  # (C,)
    components: NDArray[np.float64]  # (K, C), scaled so that they subtract the explained part
    threshold: float = 1.0
    max_ground_resolution: float | None = None  # the coarsest GSD in training, in meters

    @classmethod
    def fit(cls, embeddings: NDArray) -> Self:
        embeddings = embeddings.astype(np.float64)
        mean, variance = embeddings.mean(0), embeddings.var(0)
        std = np.sqrt(variance + _VARIANCE_FLOOR * variance.mean() + 1e-20)
        _, singular_values, axes = np.linalg.svd((embeddings - mean) / std, full_matrices=False)
        eigenvalues = (1 - _SHRINKAGE) * singular_values**2 / len(embeddings)
        components = np.sqrt(eigenvalues / (eigenvalues + _SHRINKAGE))[:, None] * axes
        return cls(mean, std, components)

    def compute_distances(self, embeddings: NDArray) -> NDArray[np.float64]:
        """Return the distances of (..., C) embeddings, in units of the threshold."""
        standardized = (embeddings - self.mean) / self.std
        # The Woodbury identity, for the inverse of a low-rank matrix plus _SHRINKAGE * I.
        squared = np.square(standardized).sum(-1) - np.square(standardized @ self.components.T).sum(
            -1
        )
        return np.sqrt(np.maximum(squared, 0) / _SHRINKAGE) / self.threshold

    def to_dict(self) -> dict[str, Any]:
        """Return the `domain` record of the metadata. `rows` is base64 of little-endian float32."""
        rows = np.vstack([self.mean, self.std, self.components]).astype("<f4")
        return {
            "threshold": self.threshold,
            "max_ground_resolution": self.max_ground_resolution,
            "channels": len(self.mean),
            "rows": base64.b64encode(rows.tobytes()).decode(),
        }

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        try:
            values = np.frombuffer(base64.b64decode(content["rows"]), "<f4").astype(np.float64)
            rows = values.reshape(-1, content["channels"])
            max_gsd = float(content.get("max_ground_resolution") or 0) or None
            return cls(rows[0], rows[1], rows[2:], float(content["threshold"]), max_gsd)
        except (LookupError, TypeError, ValueError) as error:
            cause = f"the model's domain statistics are invalid ({error})"
            raise InputError(cause, "copy the model again") from error
