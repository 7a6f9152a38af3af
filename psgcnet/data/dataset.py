"""Reading a dataset from disk into validated samples."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from psgcnet.data.annotation_validation import check_point_extent
from psgcnet.data.classes import parse_class_groups
from psgcnet.data.coverage import check_coverage
from psgcnet.data.declared_splits import read_declared_splits
from psgcnet.data.discovery import discover_dataset
from psgcnet.data.groups import assign_groups, check_declared_splits
from psgcnet.data.omissions import Omission, Reason, sum_omissions
from psgcnet.data.records import Problem, Sample
from psgcnet.data.samples import ClassifiedPoints, count_points_by_class, load_samples
from psgcnet.data.splits import (
    assign_test_fold,
    find_cross_split_duplicates,
    split_train_validation,
)
from psgcnet.errors import InputError, ParameterError
from psgcnet.media.files import normalize_name

SPLITS = ("train", "val", "test", "all")


@dataclass(frozen=True)
class Dataset:
    path: Path
    format: str
    samples: list[Sample]  # with the points of `counted_classes`
    classes: dict[str, int]  # the point count of every class in `samples`
    counted_classes: list[str]
    problems: list[Problem]
    fold: int | None = None
    part_classes: frozenset[str] = frozenset()  # parts of other objects; not counted by default
    points_by_image: dict[Path, ClassifiedPoints] = field(default_factory=dict, repr=False)
    found_image_count: int = 0  # all images and labeled points, including the omitted ones
    found_point_count: int = 0
    load_omissions: list[Omission] = field(default_factory=list)  # what is not in `samples`
    unused_reasons: dict[Path, Reason] = field(default_factory=dict, repr=False)
    class_groups: dict[str, list[str]] = field(default_factory=dict)  # of `counted_classes`

    def split(self, name: str) -> list[Sample]:
        """Return one of SPLITS. "train" and "val" are the samples that training uses."""
        if name not in SPLITS:
            raise ParameterError(f"unknown split {name!r}", f"choose from {', '.join(SPLITS)}")
        if name == "all":
            return [sample for sample in self.samples if sample.split != "unused"]
        if name == "test":
            return [sample for sample in self.samples if sample.split == "test"]
        train_samples, validation_samples = split_train_validation(self.samples)
        return train_samples if name == "train" else validation_samples

    def select_classes(self, names: Sequence[str]) -> Self:
        """Return the dataset that `read_dataset(labels=names)` gives, without reading any file.

        `names` ignores letter case, and replaces any earlier selection. If it is empty, all classes
        but `part_classes` are selected.
        """
        names = names or list(self.classes.keys() - self.part_classes)
        class_groups = parse_class_groups(names, self.classes, self.path)
        counted_classes = sorted(name for members in class_groups.values() for name in members)
        if not self.classes:
            return self
        counted_keys = set(map(normalize_name, counted_classes))
        samples = []
        for sample in self.samples:
            points, class_names = self.points_by_image[sample.path]
            sample = replace(sample, points=points, class_names=class_names)
            if len(counted_classes) < len(self.classes):
                spellings = set(class_names.tolist())
                spellings = {name for name in spellings if normalize_name(name) in counted_keys}
                sample = sample.select_points(np.isin(class_names, list(spellings)))
            samples.append(sample)

        # The extent check is the only one that depends on the selected points.
        stale_problems = check_point_extent(self.samples, self.path)
        problems = [problem for problem in self.problems if problem not in stale_problems]
        problems += check_point_extent(samples, self.path)
        return replace(
            self,
            samples=samples,
            counted_classes=counted_classes,
            class_groups=class_groups,
            problems=problems,
        )

    def list_omissions(self) -> list[Omission]:
        """Return what is in no split. With the splits, it sums to the found images and points."""
        omissions = list(self.load_omissions)
        used_paths = {
            sample.path for name in ("train", "val", "test") for sample in self.split(name)
        }
        for sample in self.samples:
            if classified := self.points_by_image.get(sample.path):
                point_count = len(classified.points) - len(sample.points)
                omissions.append(Omission(Reason.OTHER_CLASS, 0, point_count))
            if sample.path not in used_paths:
                reason = self.unused_reasons.get(sample.path, Reason.ADJACENT_FRAMES)
                omissions.append(Omission(reason, 1, len(sample.points)))
        return sum_omissions(omissions)

    def find_training_error(self) -> Problem | None:
        """Return an error if there is nothing to train on. Evaluation is still possible then."""
        train_samples = self.split("train")
        if not self.samples or any(len(sample.points) for sample in train_samples):
            return None
        if not train_samples:
            cause = "there is nothing to train on, because no image is in the training split"
            return Problem("error", self.path, cause, "add some, or use it only for 'psgcnet eval'")
        cause = "there is nothing to train on, because the training images have no points"
        remedy = "label the objects, or export them in a format that has their shapes"
        return Problem("error", self.path, cause, remedy)

    def raise_for_errors(self, *, for_training: bool = False) -> None:
        """Raise InputError for the first problem whose severity is "error"."""
        errors = [problem for problem in self.problems if problem.severity == "error"]
        if for_training and not errors and (training_error := self.find_training_error()):
            errors = [training_error]
        if not errors:
            return
        first = errors[0]
        remedies = [first.remedy] if first.remedy else []
        if len(errors) > 1:
            remedies.append(f"'psgcnet check' lists {len(errors) - 1} more")
        raise InputError(first.cause, "; ".join(remedies) or None, path=first.file, row=first.row)

    def compute_fingerprint(self) -> str:
        """Hash the file names and points of the training and validation data, but not its path.

        Checkpoints store this value, so the algorithm must not change.
        """
        digest = hashlib.sha1()
        for sample in self.samples:
            if sample.split in ("train", "val", None):
                digest.update(normalize_name(sample.path.name).encode())
                digest.update(sample.points.round(2).tobytes())
        return digest.hexdigest()[:16]

    def compute_image_keys(self) -> dict[str, list[str]]:
        """Return `Sample.compute_key` for each sample of "train" and "val", in `split`'s order."""
        return {
            name: [sample.compute_key() for sample in self.split(name)] for name in ("train", "val")
        }


def read_dataset(
    data: str | os.PathLike[str],
    format: str | None = None,
    labels: Sequence[str] = (),
    unlabelled: str | None = None,
    fold: int | None = None,
    *,
    frame_step: int | None = None,
    include_unreviewed: bool = False,
) -> Dataset:
    """Read and validate a dataset. Problems in individual files go to `Dataset.problems`.

    Args:
        data: a dataset directory, or a label file.
        format: a key of `FORMATS`. It is required only if the dataset has several formats.
        labels: the classes to count, by default all. "NAME=CLASS+CLASS" counts several as one.
        unlabelled: "empty" if images without labels have no objects, or "skip" to ignore them.
            The default is the convention of the format.
        fold: the test fold (1 to 5) of 5-fold cross-validation, for a dataset without splits.
        frame_step: for sequences with at least twice as many label frames as images: image k is
            label frame `frame_step` * (k - 1) + 1.
        include_unreviewed: also read the points files that psgcnet wrote and nobody has changed.
    """
    if frame_step is not None and frame_step < 1:
        raise ParameterError(f"`frame_step` must be at least 1, got {frame_step}")
    if unlabelled not in (None, "empty", "skip"):
        raise ParameterError(f"`unlabelled` must be 'empty' or 'skip', got {unlabelled!r}")
    path = Path(data)
    discovery = discover_dataset(
        path, format, frame_step=frame_step, include_unreviewed=include_unreviewed
    )
    index = discovery.image_index
    listed_splits, list_warnings = read_declared_splits(
        discovery.list_paths, discovery.yolo_configs, index, discovery.root
    )
    coverage = check_coverage(path, discovery, listed_splits, unlabelled)
    loaded = load_samples(discovery.root, index.paths, discovery.matches + coverage.empty_matches)
    problems = [*discovery.problems, *list_warnings, *coverage.warnings, *loaded.problems]
    if not loaded.samples:
        remedy = "put the images in this directory or in a sibling directory"
        if discovery.unpaired_images_by_label:
            remedy = "set `frame_step`, because its sequences have more label frames than images"
        problems.append(Problem("error", path, "no label has a readable image", remedy))

    samples, unused_reasons, split_warnings = _assign_splits(loaded.samples, listed_splits)
    samples = assign_groups(samples)
    if fold is not None:
        samples = assign_test_fold(samples, fold)
    problems += split_warnings + check_point_extent(samples, path)

    records = [match.annotations for match in discovery.matches]
    classes = count_points_by_class(loaded.points_by_image)
    dataset = Dataset(
        path=path,
        format=discovery.format,
        samples=samples,
        classes=classes,
        counted_classes=sorted(classes),
        problems=problems,
        fold=fold,
        part_classes=frozenset(name for record in records for name in record.part_classes),
        points_by_image=loaded.points_by_image,
        found_image_count=len(index.paths),
        found_point_count=sum(len(item.points) + item.repeated_row_count for item in records),
        load_omissions=sum_omissions(coverage.omissions + loaded.omissions),
        unused_reasons=unused_reasons,
    )
    return dataset.select_classes(labels)


def _assign_splits(
    samples: list[Sample], listed_splits: dict[Path, str]
) -> tuple[list[Sample], dict[Path, Reason], list[Problem]]:
    """Return the samples, why some are unused, and the warnings. All have a split, or none has."""
    samples = [
        replace(sample, split=listed_splits.get(sample.path, sample.split)) for sample in samples
    ]
    if not any(sample.split for sample in samples):
        return samples, {}, []

    reasons = {item.path: Reason.SAMPLED_FROM_TEST for item in samples if item.split == "unused"}
    warnings = []
    unlisted_paths = [sample.path for sample in samples if sample.split is None]
    if unlisted_paths and "train" in listed_splits.values():
        reasons |= dict.fromkeys(unlisted_paths, Reason.UNLISTED)
        cause = f"images in no split list, such as this one: {len(unlisted_paths)}, not used"
        remedy = "add them to a list such as train.txt, or delete the lists"
        warnings.append(Problem("warning", unlisted_paths[0], cause, remedy))

    def apply_reasons() -> list[Sample]:
        return [
            replace(sample, split="unused" if sample.path in reasons else sample.split or "train")
            for sample in samples
        ]

    for duplicate, warning in find_cross_split_duplicates(apply_reasons()).items():
        reasons[duplicate.path] = Reason.DUPLICATE
        warnings.append(warning)
    samples = apply_reasons()
    return samples, reasons, warnings + check_declared_splits(samples)
