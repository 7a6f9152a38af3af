"""Accounting for images without labels, labels without images, and repeated rows."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psgcnet.data.declared_splits import infer_split
from psgcnet.data.discovery import Discovery
from psgcnet.data.omissions import Omission, Reason
from psgcnet.data.records import ImageAnnotations, Match, Problem

_MIN_REPEATED_FRACTION = 0.25  # dense crowds have a few identical points by chance
_MIN_REPEATED_POINTS = 2


class Coverage(NamedTuple):
    empty_matches: list[Match]  # for the unlabeled images that are assumed to have no objects
    warnings: list[Problem]
    omissions: list[Omission]


def check_coverage(
    path: Path, discovery: Discovery, listed_splits: dict[Path, str], unlabelled: str | None
) -> Coverage:
    coverage = Coverage([], [], [])
    _check_labels(coverage, discovery)
    _check_repeated_points(coverage, discovery.matches)
    _check_images(coverage, path, discovery, listed_splits, unlabelled)
    return coverage


def _check_labels(coverage: Coverage, discovery: Discovery) -> None:
    """Report annotations without an image, then each distinct reader warning once."""
    paired_label_paths = {match.label_path for match in discovery.matches if match.image_path}
    first_paths_by_warning: dict[str, Path] = {}
    missing_point_counts: dict[tuple[Path, str], int] = defaultdict(int)
    for label_path, annotations, image_path in discovery.matches:
        if annotations.warning:
            first_paths_by_warning.setdefault(annotations.warning, label_path)
        point_count = len(annotations.points)
        if image_path is not None or not point_count:
            continue
        if label_path in discovery.unpaired_images_by_label:
            reason = Reason.UNPAIRED_FRAMES
        elif annotations.frame is not None and label_path in paired_label_paths:
            reason = Reason.SKIPPED_FRAMES
        else:
            reason = Reason.MISSING_IMAGE
            missing_point_counts[label_path, annotations.image_name] += point_count
        coverage.omissions.append(Omission(reason, 0, point_count))

    for (label_path, image_name), point_count in missing_point_counts.items():
        cause = f"{point_count} points are ignored, because their image {image_name} was not found"
        coverage.warnings.append(Problem("warning", label_path, cause))
    for cause, label_path in first_paths_by_warning.items():
        coverage.warnings.append(Problem("warning", label_path, cause))


def _check_repeated_points(coverage: Coverage, matches: list[Match]) -> None:
    if deduplicated := [match for match in matches if match.annotations.repeated_row_count]:
        row_count = sum(match.annotations.repeated_row_count for match in deduplicated)
        cause = f"duplicate rows, such as in this file: {row_count:,}, removed as Ultralytics does"
        coverage.warnings.append(Problem("warning", deduplicated[0].label_path, cause))
        coverage.omissions.append(Omission(Reason.REPEATED, 0, row_count))

    if repeated := [match for match in matches if _has_many_repeated_points(match.annotations)]:
        cause = (
            f"images with many duplicate points, such as {repeated[0].annotations.image_name}: "
            f"{len(repeated):,}, and every duplicate is counted"
        )
        remedy = "delete the rows that were saved twice"
        coverage.warnings.append(Problem("warning", repeated[0].label_path, cause, remedy))


def _has_many_repeated_points(annotations: ImageAnnotations) -> bool:
    points = np.ascontiguousarray(annotations.points).view(np.complex128).ravel()
    points = np.sort(points)
    repeated_count = (points[1:] == points[:-1]).sum()
    return repeated_count >= max(_MIN_REPEATED_FRACTION * len(points), _MIN_REPEATED_POINTS)


def _check_images(
    coverage: Coverage,
    path: Path,
    discovery: Discovery,
    listed_splits: dict[Path, str],
    unlabelled: str | None,
) -> None:
    labeled_paths = {match.image_path for match in discovery.matches if match.image_path}
    unpaired_paths = set().union(*discovery.unpaired_images_by_label.values()) - labeled_paths
    unreviewed_paths = discovery.unreviewed_images - labeled_paths - unpaired_paths
    coverage.omissions.append(Omission(Reason.UNPAIRED_FRAMES, len(unpaired_paths)))
    coverage.omissions.append(Omission(Reason.UNREVIEWED, len(unreviewed_paths)))
    if unreviewed_paths:
        cause = (
            "images whose labels are predictions that nobody has changed, such as this one: "
            f"{len(unreviewed_paths)}, skipped"
        )
        remedy = "correct them, or accept them with `include_unreviewed`"
        coverage.warnings.append(Problem("warning", min(unreviewed_paths), cause, remedy))

    def is_in_test_split(image_path: Path) -> bool:
        directory_names = image_path.parent.parts[len(discovery.root.parts) :]
        return (listed_splits.get(image_path) or infer_split(directory_names)) == "test"

    has_test_labels = any(map(is_in_test_split, labeled_paths))

    def is_empty(image_path: Path) -> bool:
        if unlabelled is not None:
            return unlabelled == "empty"
        # Benchmarks withhold the labels of their test split.
        if not path.is_dir() or (not has_test_labels and is_in_test_split(image_path)):
            return False
        if discovery.format == "csv":
            return image_path in listed_splits
        return discovery.format == "yolo"

    accounted_paths = labeled_paths | unpaired_paths | unreviewed_paths
    empty_paths = []
    skipped_paths = []
    for image_path in discovery.image_index.paths:
        if image_path in accounted_paths:
            continue
        if is_empty(image_path):
            empty_paths.append(image_path)
        else:
            skipped_paths.append(image_path)

    prefix = "images without labels, such as this one"
    if empty_paths:
        cause = f"{prefix}: {len(empty_paths)}, assumed to have no objects"
        remedy = '`unlabelled="skip"` skips them'
        coverage.warnings.append(Problem("warning", empty_paths[0], cause, remedy))
    if skipped_paths:
        cause = f"{prefix}: {len(skipped_paths)}, skipped"
        remedy = '`unlabelled="empty"` assumes that they have no objects'
        coverage.warnings.append(Problem("warning", skipped_paths[0], cause, remedy))
        coverage.omissions.append(Omission(Reason.UNLABELED, len(skipped_paths)))

    # These images have no label file, so the image path takes its role.
    coverage.empty_matches.extend(
        Match(image_path, ImageAnnotations.from_points(image_path.name, []), image_path)
        for image_path in empty_paths
    )
