"""Evaluation of a counter on labeled images: counting and localization metrics."""

import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.count.ignored_regions import exclude_ignored_regions
from psgcnet.count.matching import choose_match_radius, count_matches
from psgcnet.data.classes import index_classes
from psgcnet.data.records import Sample
from psgcnet.inference.counter import Counter
from psgcnet.inference.intervals import index_groups
from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.parallel import map_in_threads, zip_with_outputs

WORST_IMAGE_COUNT = 5

_GAME_LEVELS = (1, 2, 3)  # the grid average mean absolute error, on 2^L x 2^L regions
_BOOTSTRAP_RESAMPLES = 2000
# Even the range of fewer values covers their median under 95% of the time.
_MIN_BOOTSTRAP_GROUPS = 6

# DroneCrowd's test sequences by attribute, from its evaluation toolkit.
_LARGE = {11, 15, 16, 22, 23, 24, 34, 35, 42, 43, 44, 61, 62, 63, 65, 69, 70, 74}
_SMALL = {17, 18, 75, 82, 88, 95, 101, 103, 105, 108, 111, 112}
_CROWDED = {11, 15, 22, 23, 24, 88, 101, 105, 108, 111, 112}
_DRONECROWD_SUBSETS = {
    "large": _LARGE,
    "small": _SMALL,
    "cloudy": {11, 22, 23, 24, 43, 61, 62, 63, 65, 75, 82, 88, 95, 101, 108},
    "sunny": {15, 16, 34, 35, 42, 44, 103, 105, 111, 112},
    "night": {17, 18, 69, 70, 74},
    "crowded": _CROWDED,
    "sparse": (_LARGE | _SMALL) - _CROWDED,
}


class Prediction(NamedTuple):
    """A result with its request, which holds the decoded pixels."""

    request: CountRequest
    result: Result
    radius: float  # within which points match


@dataclass(frozen=True)
class ImageMetrics:
    sample: Sample
    count: float
    interval: tuple[float, float] | None
    game: tuple[float, ...]  # for each of _GAME_LEVELS
    point_count: int  # predicted points
    match_count: int  # predicted points that are matched one-to-one with a ground truth point
    out_of_domain: bool | None = None
    prediction: Prediction | None = None  # retained only for the WORST_IMAGE_COUNT largest errors
    classes: dict[str, "ImageMetrics"] = field(default_factory=dict)  # if the model has several

    @property
    def true_count(self) -> int:
        return len(self.sample.points)

    @property
    def error(self) -> float:
        return self.count - self.true_count


def evaluate(
    counter: Counter,
    samples: Sequence[Sample],
    radius: float | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
    *,
    classes: Sequence[str] | None = None,
) -> list[ImageMetrics]:
    """Return the metrics of each sample, in order.

    Points match within `radius` pixels: by default 6 m in a georeferenced image, and 16 pixels in
    any other. `classes` restricts the predictions to some of the model's classes.
    """
    metadata = counter.runner.metadata
    groups = {name: metadata.classes[name] for name in classes or metadata.classes}

    def count(items: Iterator[tuple[Sample, CountRequest]]) -> Iterator[Result]:
        return counter.count_many(request for _, request in items)

    def measure(
        item: tuple[tuple[Sample, CountRequest], Result],
    ) -> tuple[ImageMetrics, Prediction]:
        (sample, request), result = item
        result = exclude_ignored_regions(result, sample, metadata)
        if len(groups) < len(metadata.classes):
            result = result.select_classes(list(groups))
        match_radius = radius or choose_match_radius(sample)
        metrics = _compute_image_metrics(sample, result, match_radius)
        if len(metadata.classes) > 1:
            class_indices = index_classes(sample, groups)
            for index, name in enumerate(groups):
                metrics.classes[name] = _compute_class_metrics(
                    sample.select_points(class_indices == index), result, name, match_radius
                )
        return metrics, Prediction(request, result, match_radius)

    items = ((sample, CountRequest(sample.image, sample.box)) for sample in samples)
    measurements = map_in_threads(measure, zip_with_outputs(count, items))
    all_metrics = []
    worst: list[tuple[float, int, Prediction]] = []  # a min-heap; ties evict the later image
    for index, (metrics, prediction) in enumerate(measurements):
        all_metrics.append(metrics)
        heapq.heappush(worst, (abs(metrics.error), -index, prediction))
        if len(worst) > WORST_IMAGE_COUNT:
            heapq.heappop(worst)
        on_progress(len(all_metrics) / len(samples))

    for _, negated_index, prediction in worst:
        index = -negated_index
        all_metrics[index] = replace(all_metrics[index], prediction=prediction)
    return all_metrics


def _compute_image_metrics(sample: Sample, result: Result, radius: float) -> ImageMetrics:
    return ImageMetrics(
        sample,
        result.count,
        result.interval,
        game=compute_game(sample, result),
        point_count=len(result.points),
        match_count=count_matches(result.points, sample.points, radius),
        out_of_domain=result.out_of_domain,
    )


def _compute_class_metrics(
    sample: Sample, result: Result, name: str, radius: float
) -> ImageMetrics:
    """`sample` has only the points of the class `name`, and `result` has all classes."""
    points = result.points[np.array([label == name for label in result.point_classes], bool)]
    return ImageMetrics(
        sample,
        result.class_counts[name],
        interval=None,
        game=compute_game(sample, result.select_classes([name])),
        point_count=len(points),
        match_count=count_matches(points, sample.points, radius),
    )


def compute_game(
    sample: Sample, result: Result, levels: Sequence[int] = _GAME_LEVELS
) -> tuple[float, ...]:
    """Return, for each level, the sum of the absolute errors in 4 ** level equal regions."""
    left, top, right, bottom = sample.box
    game = []
    for level in levels:
        side = 2**level
        true_counts, _ = np.histogramdd(sample.points, side, [(left, right), (top, bottom)])
        game.append(float(np.abs(result.resized((side, side)) - true_counts.T).sum()))
    return tuple(game)


def summarise(metrics: Sequence[ImageMetrics]) -> dict[str, Any]:
    """Aggregate per-image metrics into the record that `psgcnet eval --json` prints."""
    true_counts = np.array([image.true_count for image in metrics], float)
    errors = np.array([image.error for image in metrics])
    videos = np.array([image.sample.video or "" for image in metrics])
    groups = index_groups([image.sample.group or image.sample.video for image in metrics])
    flags = [image.out_of_domain for image in metrics if image.out_of_domain is not None]
    games = np.mean([image.game for image in metrics], axis=0).tolist()

    match_count = sum(image.match_count for image in metrics)
    point_count = sum(image.point_count for image in metrics)
    true_point_count = float(true_counts.sum())
    is_covered = [
        image.interval[0] <= image.true_count <= image.interval[1]
        for image in metrics
        if image.interval is not None
    ]
    return {
        "images": len(metrics),
        "mean_count": float(true_counts.mean()),
        **_compute_count_metrics(errors, true_counts),
        "confidence": _bootstrap_count_metrics(errors, true_counts, groups),
        "game": dict(zip(map(str, _GAME_LEVELS), games, strict=True)),
        "precision": match_count / max(point_count, 1),
        "recall": match_count / max(true_point_count, 1),
        "f_score": 2 * match_count / max(point_count + true_point_count, 1),
        "coverage": float(np.mean(is_covered)) if is_covered else None,
        "out_of_domain": sum(flags) if flags else None,
        "subsets": _compute_dronecrowd_subsets(errors, true_counts, videos),
        "classes": {
            name: summarise([image.classes[name] for image in metrics])
            for name in metrics[0].classes
        },
    }


def _compute_count_metrics(errors: NDArray, true_counts: NDArray) -> dict[str, float]:
    return {
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "bias": float(errors.mean()),
        "relative_error": float((np.abs(errors) / np.maximum(true_counts, 1)).mean()),
    }


def _bootstrap_count_metrics(
    errors: NDArray, true_counts: NDArray, groups: NDArray
) -> dict[str, list[float] | None]:
    """Return 95% percentile intervals. Whole groups are resampled, as their errors correlate.

    An interval is None if there are too few groups, or if all of them have the same error.
    """
    from scipy.special import ndtr, stdtrit

    order = groups.argsort(kind="stable")
    _, group_starts = np.unique(groups[order], return_index=True)
    group_indices = np.split(order, group_starts[1:])
    group_count = len(group_indices)
    intervals: dict[str, list[float] | None]
    intervals = dict.fromkeys(_compute_count_metrics(errors, true_counts))
    if group_count < _MIN_BOOTSTRAP_GROUPS:
        return intervals

    generator = np.random.default_rng(0)
    resamples = []
    for _ in range(_BOOTSTRAP_RESAMPLES):
        choices = generator.integers(group_count, size=group_count)
        indices = np.concatenate([group_indices[choice] for choice in choices])
        resamples.append(_compute_count_metrics(errors[indices], true_counts[indices]))

    # Plain percentiles are too narrow for few groups, so they are widened to match a t interval.
    tail = ndtr(np.sqrt(group_count / (group_count - 1)) * stdtrit(group_count - 1, 0.025))
    for name in intervals:
        low, high = np.quantile([resample[name] for resample in resamples], [tail, 1 - tail])
        if not np.isclose(low, high):
            intervals[name] = [float(low), float(high)]
    return intervals


def _compute_dronecrowd_subsets(
    errors: NDArray, true_counts: NDArray, videos: NDArray
) -> dict[str, dict[str, float]]:
    """Empty unless every video is a test sequence: 011 in DroneCrowd, or 00011 in VisDrone-CC."""
    numbers = [int(video) if re.fullmatch(r"(00)?\d{3}", video) else 0 for video in videos]
    if not set(numbers) <= _LARGE | _SMALL:
        return {}
    subsets = {}
    for name, sequences in _DRONECROWD_SUBSETS.items():
        is_member = np.isin(numbers, list(sequences))
        if is_member.any():
            metrics = _compute_count_metrics(errors[is_member], true_counts[is_member])
            subsets[name] = {
                "images": int(is_member.sum()),
                "mae": metrics["mae"],
                "rmse": metrics["rmse"],
            }
    return subsets
