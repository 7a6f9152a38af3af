"""Fitting the domain check to a trained network and its data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.records import Sample
from psgcnet.inference.counter import Counter
from psgcnet.inference.domain import DomainModel
from psgcnet.inference.request import CountRequest
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet
from psgcnet.runtime.torch_runner import create_torch_runner
from psgcnet.train.validation import choose_even_indices

_MIN_IMAGES, _MAX_IMAGES = 10, 150
_STEPS_PER_IMAGE = 5  # limits the time that this adds to a short run
_FOLD_COUNT = 10
_PERCENTILE, _MARGIN = 95, 1.2  # the threshold is this margin over the held-out percentile


def choose_image_budget(step_count: int) -> int:
    return min(max(step_count // _STEPS_PER_IMAGE, _MIN_IMAGES), _MAX_IMAGES)


def compute_domain_statistics(
    network: PSGCNet,
    metadata: Metadata,
    training_samples: Sequence[Sample],
    validation_samples: Sequence[Sample],
    max_images: int = _MAX_IMAGES,
) -> dict[str, Any]:
    """Return the `domain` record of the metadata; empty if there are too few images."""
    if len(training_samples) < _MIN_IMAGES:
        return {}
    counter = Counter(
        create_torch_runner(network, replace(metadata, domain={}), network.mean.device)
    )
    embeddings, groups = _embed(counter, training_samples, max_images)
    if len(embeddings) < _MIN_IMAGES // 2 or not np.isfinite(embeddings).all():
        return {}

    # Distances of images that the fit has not seen. The frames of one clip are held out together.
    group_indices = np.unique(groups, return_inverse=True)[1]
    folds = (group_indices if group_indices.max() >= 2 else np.arange(len(groups))) % _FOLD_COUNT
    distances = [
        DomainModel.fit(embeddings[folds != fold]).compute_distances(embeddings[folds == fold])
        for fold in np.unique(folds)
    ]
    model = DomainModel.fit(embeddings)
    validation_embeddings, _ = _embed(counter, validation_samples, max_images // 3)
    if len(validation_embeddings):
        distances.append(model.compute_distances(validation_embeddings))
    threshold = _MARGIN * float(np.percentile(np.concatenate(distances), _PERCENTILE))
    resolutions = [max(sample.image.ground_resolution or (0,)) for sample in training_samples]
    model = replace(model, threshold=threshold, max_ground_resolution=max(resolutions) or None)
    return model.to_dict() if threshold > 0 else {}


def _embed(
    counter: Counter, samples: Sequence[Sample], max_count: int
) -> tuple[NDArray, list[str]]:
    """Return the embeddings and groups of evenly spaced samples, except entirely blank ones."""
    selected = [samples[index] for index in choose_even_indices(len(samples), max_count)]
    results = counter.count_many(CountRequest(sample.image, sample.box) for sample in selected)
    pairs = [
        (result.embedding, sample.group or f"{sample.name} {sample.box}")
        for result, sample in zip(results, selected, strict=True)
        if result.embedding is not None
    ]
    return np.array([embedding for embedding, _ in pairs]), [group for _, group in pairs]
