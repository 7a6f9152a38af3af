"""Comparing a trained model with the baseline that predicts one constant count for every image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psgcnet.data.classes import count_classes
from psgcnet.data.records import Sample
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet
from psgcnet.train.validation import compute_validation_metrics, subsample_evenly

_MIN_IMAGE_COUNT = 10  # on fewer, the constant often wins by chance
_MIN_PREDICTED_FRACTION = 0.15  # of the true count
_MAX_MAE_RATIO = 0.9  # a model whose output is constant is near 1, on either side
_ACCEPTED_RELATIVE_ERROR = 0.1  # no model beats the constant if all images have the same count


class BaselineComparison(NamedTuple):
    mae: float
    constant: float  # the median training count, which minimizes a constant's MAE
    constant_mae: float
    mean_count: float
    mean_prediction: float

    @property
    def counts_nothing(self) -> bool:
        return self.mean_prediction < _MIN_PREDICTED_FRACTION * self.mean_count

    @property
    def is_model_better(self) -> bool:
        max_mae = _compute_max_mae(self.constant_mae, self.mean_count)
        return self.mae < max_mae and not self.counts_nothing


def _compute_max_mae(constant_mae: float, mean_count: float) -> float:
    return max(_MAX_MAE_RATIO * constant_mae, _ACCEPTED_RELATIVE_ERROR * mean_count)


def compare_with_constant(
    network: PSGCNet,
    metadata: Metadata,
    training_samples: Sequence[Sample],
    validation_samples: Sequence[Sample],
) -> BaselineComparison:
    """Reuse `metadata.validation`. Add training images if it has few images, or no objects."""
    parts = [metadata.validation] if metadata.validation else []
    samples = list(validation_samples) if parts else []
    has_points = any(len(sample.points) for sample in samples)
    if len(samples) < _MIN_IMAGE_COUNT or not has_points:
        candidates = [sample for sample in training_samples if len(sample.points)]
        added_count = _MIN_IMAGE_COUNT - len(samples) if has_points else _MIN_IMAGE_COUNT
        added_samples = subsample_evenly(candidates, added_count)
        parts.append(compute_validation_metrics(network, metadata, added_samples))
        samples += added_samples

    weights = [part["images"] for part in parts]
    mae = float(np.average([part["mae"] for part in parts], weights=weights))
    bias = float(np.average([part["bias"] for part in parts], weights=weights))
    true_counts = np.array([len(sample.points) for sample in samples])
    constant = float(np.median([len(sample.points) for sample in training_samples]))
    return BaselineComparison(
        mae=mae,
        constant=constant,
        constant_mae=float(np.abs(true_counts - constant).mean()),
        mean_count=float(true_counts.mean()),
        mean_prediction=float(true_counts.mean()) + bias,
    )


def list_underfit_classes(
    metadata: Metadata, training_samples: Sequence[Sample], validation_samples: Sequence[Sample]
) -> list[str]:
    """Return the classes whose validation MAE does not beat a constant's, if there are several."""
    class_metrics = metadata.validation.get("classes")
    if not class_metrics or len(validation_samples) < _MIN_IMAGE_COUNT:
        return []
    training_counts, true_counts = (
        np.array([count_classes(sample, metadata.classes) for sample in samples])
        for samples in (training_samples, validation_samples)
    )
    constant_maes = np.abs(true_counts - np.median(training_counts, 0)).mean(0)
    max_maes = map(_compute_max_mae, constant_maes, true_counts.mean(0))
    return [
        name
        for name, max_mae in zip(metadata.classes, max_maes, strict=True)
        if 0 < max_mae <= class_metrics[name]["mae"]
    ]
