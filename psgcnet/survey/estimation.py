"""A survey's total from its labeled samples, by class and by region."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.count.regions import Regions
from psgcnet.errors import InputError
from psgcnet.media.images import open_image
from psgcnet.survey.design import Design
from psgcnet.survey.estimator import MIN_SAMPLES, Vector, count_samples_to_halve, estimate_total
from psgcnet.survey.window_files import read_points

if TYPE_CHECKING:
    from shapely import Geometry

logger = logging.getLogger(__name__)


class _SampleLabels(NamedTuple):
    points: NDArray[np.float64]  # (N, 2), in the input's pixels
    class_indices: NDArray[np.intp]  # (N,)


def estimate_survey(
    directory: str | os.PathLike[str], regions: Regions | None = None
) -> dict[str, Any]:
    """Return what `psgcnet survey estimate --json` prints."""
    directory = Path(directory)
    design = Design.load(directory)
    labels = [_read_labels(design, directory, index) for index in range(design.sample_count)]
    while labels and labels[-1] is None:  # any prefix of the draws is a valid sample
        labels.pop()
    labeled_count = sum(item is not None for item in labels)
    required_count = min(MIN_SAMPLES, len(design.boxes))
    if labeled_count < required_count:
        cause = f"has {labeled_count} labeled samples, and an estimate requires {required_count}"
        remedy = "label them with 'psgcnet label' on this directory, or see docs/survey.md"
        raise InputError(cause, remedy, path=directory)
    skipped = [design.get_sample_name(index) for index, item in enumerate(labels) if item is None]
    if skipped:
        logger.warning(
            "%s: skipped samples, such as %s: %d. The interval is widened for them, but can still "
            "miss if they are unlike all others; label them",
            directory,
            skipped[0],
            len(skipped),
        )
    if len(labels) < design.sample_count:
        logger.warning(
            "%s: %s and later samples are not labeled, and are not used",
            directory,
            design.get_sample_name(len(labels)),
        )

    class_count = len(design.classes)
    true_counts = _count_labels(labels, class_count)
    summary = _summarize(design, design.class_counts, true_counts, is_part=False)
    summary |= {
        "labeled_samples": labeled_count,
        "skipped_samples": skipped,
        "samples": design.sample_count,
        "windows": len(design.boxes),
        "samples_to_halve_interval": count_samples_to_halve(len(labels), len(design.boxes)),
    }
    if regions is not None:
        summary["regions"] = dict(_estimate_regions(design, labels, regions))
    return summary


def _read_labels(design: Design, directory: Path, index: int) -> _SampleLabels | None:
    name = design.get_sample_name(index)
    path = directory / f"{name}.csv"
    if not path.exists():
        return None
    labeled_points = read_points(path, directory / f"{name}.png", design.classes)
    class_indices = np.array([design.classes.index(item.label) for item in labeled_points], np.intp)
    points = np.reshape([point[:2] for point in labeled_points], (-1, 2)).astype(float)
    points += design.boxes[index, :2]
    return _select_inside(_SampleLabels(points, class_indices), design.get_input(index).get_area())


def _select_inside(labels: _SampleLabels, area: "Geometry") -> _SampleLabels:
    import shapely

    is_inside = shapely.intersects_xy(area, labels.points)
    return _SampleLabels(labels.points[is_inside], labels.class_indices[is_inside])


def _count_labels(labels: Sequence[_SampleLabels | None], class_count: int) -> Vector:
    """Return (samples, classes) counts, which are NaN for a skipped sample."""
    counts = np.full((len(labels), class_count), np.nan)
    for index, item in enumerate(labels):
        if item is not None:
            counts[index] = np.bincount(item.class_indices, minlength=class_count)
    return counts


def _summarize(
    design: Design, model_counts: Vector, true_counts: Vector, *, is_part: bool
) -> dict[str, Any]:
    def summarize(model: Vector, true: Vector, *, is_part: bool) -> dict[str, Any]:
        total, interval = estimate_total(model, design.probabilities, true)
        # Most samples miss a rare class or a small region, and so show nothing of its error.
        informative_count = np.count_nonzero((true > 0) | (model[: len(true)] > true + 0.5))
        is_known = not is_part or informative_count >= MIN_SAMPLES or interval[0] == interval[1]
        return {
            "total": total,
            "interval": list(interval) if is_known else None,
            "model_total": float(model.sum()),
        }

    has_parts = is_part or len(design.classes) > 1
    classes = {
        name: summarize(model, true, is_part=has_parts)
        for name, model, true in zip(design.classes, model_counts.T, true_counts.T, strict=True)
    }
    summary = summarize(model_counts.sum(1), true_counts.sum(1), is_part=is_part)
    return summary | {"classes": classes}


def _estimate_regions(
    design: Design, labels: Sequence[_SampleLabels | None], regions: Regions
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A window's model count is divided by area. The estimate is unbiased for any division."""
    import shapely

    polygons = [regions.convert_to_pixels(open_image(item.path)) for item in design.inputs]
    areas = np.array([item.get_area() for item in design.inputs])
    windows = shapely.intersection(shapely.box(*design.boxes.T), areas[design.input_indices])
    window_areas = shapely.area(windows)
    for name in regions.polygons:
        region = np.array([item[name] for item in polygons])[design.input_indices]
        shapely.prepare(region)
        fractions = shapely.contains(region, windows).astype(float)
        is_cut = shapely.intersects(region, windows) & (fractions == 0)
        parts = shapely.intersection(region[is_cut], windows[is_cut])
        fractions[is_cut] = shapely.area(parts) / window_areas[is_cut]
        if not fractions.any():
            yield name, {"outside": True}
            continue
        inside = [item and _select_inside(item, region[index]) for index, item in enumerate(labels)]
        true_counts = _count_labels(inside, len(design.classes))
        true_counts[fractions[: len(labels)] == 0] = 0
        model_counts = design.class_counts * fractions[:, None]
        yield name, _summarize(design, model_counts, true_counts, is_part=True)
