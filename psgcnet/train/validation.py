"""Validation and bias correction on whole images, during training."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from psgcnet.count.evaluation import compute_game
from psgcnet.count.ignored_regions import exclude_ignored_regions
from psgcnet.data.classes import index_classes
from psgcnet.data.records import Sample
from psgcnet.inference.counter import Counter
from psgcnet.inference.intervals import calibrate_interval
from psgcnet.inference.request import CountRequest
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet
from psgcnet.runtime.torch_runner import create_torch_runner

_MAX_OUTPUT_SCALE = 1.25
_GAME_LEVEL = 2
_MIN_IMAGES, _MAX_IMAGES = 50, 300  # bounds of the limit on validation images
_FRAMES_PER_CLIP = 5


def subsample_evenly(samples: Sequence[Sample], max_count: int) -> Sequence[Sample]:
    step = max(-(-len(samples) // max_count), 1)
    return samples[::step]


def choose_even_indices(length: int, max_count: int) -> list[int]:
    """Return min(length, max_count) evenly spaced indices, from the first to the last."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int).tolist()


def select_validation_samples(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The frames of one clip are nearly equal, so a few of each give the same metrics sooner."""
    clip_count = len({sample.group or id(sample) for sample in samples})
    max_count = min(max(_FRAMES_PER_CLIP * clip_count, _MIN_IMAGES), _MAX_IMAGES)
    return subsample_evenly(samples, max_count)


def compute_validation_metrics(
    network: PSGCNet, metadata: Metadata, samples: Sequence[Sample]
) -> dict[str, Any]:
    """Return the `validation` record of the metadata; empty if there are no samples."""
    if not samples:
        return {}
    predicted, true, games = _count_samples(network, metadata, samples)
    groups = [sample.group for sample in samples]
    metrics = {
        "images": len(samples),
        **_summarize_errors((predicted - true).sum(1)),
        "game": float(games.sum(1).mean()),
        "interval": calibrate_interval(predicted.sum(1), true.sum(1), groups),
    }
    if len(metadata.classes) > 1:
        class_metrics = map(_summarize_errors, (predicted - true).T)
        metrics["classes"] = dict(zip(metadata.classes, class_metrics, strict=True))
    return metrics


def is_improvement(metrics: dict[str, Any], best: dict[str, Any]) -> bool:
    """Compare by GAME, in which errors in different parts of an image cannot cancel."""
    if "game" not in best:  # stored by an earlier release
        return sum_class_errors(metrics) <= sum_class_errors(best)
    return metrics["game"] <= best["game"]


def sum_class_errors(metrics: dict[str, Any]) -> float:
    """Return the MAE, summed over the classes. The total's would not show confused classes."""
    return sum(part["mae"] for part in metrics.get("classes", {"": metrics}).values())


def _summarize_errors(errors: NDArray[np.float64]) -> dict[str, Any]:
    return {"mae": float(np.abs(errors).mean()), "bias": float(errors.mean())}


def calibrate_output_scale(
    network: PSGCNet, metadata: Metadata, samples: Sequence[Sample]
) -> PSGCNet:
    """Return a copy of `network` whose total of each class on `samples` equals the ground truth.

    An L1 loss on rescaled crops leaves a bias of a few percent on whole images, of either sign.
    """
    predicted, true, _ = _count_samples(network, metadata, samples)
    ratios = (true.sum(0) + 1) / (predicted.sum(0) + 1)
    scales = ratios.clip(1 / _MAX_OUTPUT_SCALE, _MAX_OUTPUT_SCALE)
    network = copy.deepcopy(network)
    with torch.no_grad():
        if network.classifier is None:
            for parameter in network.output.parameters():
                parameter.mul_(float(scales[0]))
        else:
            network.class_scales *= network.class_scales.new_tensor(scales)[:, None, None]
    return network


def _count_samples(
    network: PSGCNet, metadata: Metadata, samples: Sequence[Sample]
) -> NDArray[np.float64]:
    """Return the predicted counts, the true counts and the GAME, as (3, samples, classes)."""
    counter = Counter(create_torch_runner(network, metadata, network.mean.device))
    results = counter.count_many(CountRequest(sample.image, sample.box) for sample in samples)
    rows = []
    for result, sample in zip(results, samples, strict=True):
        result = exclude_ignored_regions(result, sample, metadata)
        class_indices = index_classes(sample, metadata.classes)
        for index, (name, count) in enumerate(result.class_counts.items()):
            part = (
                sample
                if len(metadata.classes) == 1
                else sample.select_points(class_indices == index)
            )
            (game,) = compute_game(part, result.select_classes([name]), [_GAME_LEVEL])
            rows.append((count, len(part.points), game))
    return np.transpose(rows).reshape(3, len(samples), -1)
