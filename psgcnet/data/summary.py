"""Dataset statistics and example selection, for `psgcnet check`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from psgcnet.data.dataset import Dataset
from psgcnet.data.omissions import Omission
from psgcnet.data.records import Problem, Sample
from psgcnet.data.spacing import compute_spacing, suggest_scale


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the document that `psgcnet check --json` prints."""
    samples = dataset.samples
    splits = {name: dataset.split(name) for name in ("train", "val", "test")}
    used_paths = {sample.path for split_samples in splits.values() for sample in split_samples}
    splits["unused"] = [sample for sample in samples if sample.path not in used_paths]
    training_error = dataset.find_training_error()
    problems = dataset.problems + ([training_error] if training_error else [])
    sizes = sorted((sample.image.size for sample in samples), key=math.prod)
    resolutions = [gsd for sample in samples if (gsd := sample.image.ground_resolution)]
    return {
        "format": dataset.format,
        "images": len(samples),
        "points": sum(len(sample.points) for sample in samples),
        "images_without_objects": len([sample for sample in samples if not len(sample.points)]),
        "splits": _count_splits(splits),
        "found": {"images": dataset.found_image_count, "points": dataset.found_point_count},
        "left_out": [_serialize_omission(omission) for omission in dataset.list_omissions()],
        "ignored_regions": sum(len(sample.ignored_regions) for sample in samples),
        "classes": dataset.classes,
        "counted": dataset.counted_classes,
        "smallest": sizes[0] if sizes else None,
        "largest": sizes[-1] if sizes else None,
        "ground_resolution": float(np.median(resolutions)) if resolutions else None,
        "spacing": compute_spacing(splits["train"] or samples),
        "scale": suggest_scale(splits["train"]),
        "problems": [_serialize_problem(problem) for problem in problems],
    }


def select_examples(dataset: Dataset, max_count: int = 8) -> dict[str, Sample]:
    """Return samples by output file stem, evenly spaced from the most points to the fewest."""
    ranked = sorted(dataset.samples, key=lambda sample: -len(sample.points))
    indices = np.linspace(0, len(ranked) - 1, min(max_count, len(ranked))).round().astype(int)
    examples = [ranked[index] for index in indices]
    return {f"{number}-{sample.path.stem}": sample for number, sample in enumerate(examples, 1)}


def _count_splits(splits: dict[str, list[Sample]]) -> dict[str, dict[str, int]]:
    """An image that is divided into regions counts once, in the first split that has one."""
    counted_paths: set[Path] = set()
    counts = {}
    for name, samples in splits.items():
        if not samples:
            continue
        paths = {sample.path for sample in samples} - counted_paths
        counted_paths |= paths
        counts[name] = {"images": len(paths), "points": sum(len(item.points) for item in samples)}
        if len(samples) != len(paths):
            counts[name]["regions"] = len(samples)
    return counts


def _serialize_omission(omission: Omission) -> dict[str, Any]:
    return {
        "reason": omission.reason.name.lower(),
        "images": omission.image_count,
        "points": omission.point_count,
        "message": str(omission),
    }


def _serialize_problem(problem: Problem) -> dict[str, Any]:
    return {
        "severity": problem.severity,
        "file": str(problem.file),
        "row": problem.row,
        "message": problem.message,
    }
