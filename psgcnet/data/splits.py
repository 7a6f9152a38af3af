"""Training, validation and test splits, for datasets that do not declare them."""

import hashlib
import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np

from psgcnet.data.declared_splits import SPLIT_PRIORITY
from psgcnet.data.groups import find_identical_files
from psgcnet.data.records import Problem, Sample
from psgcnet.errors import ParameterError
from psgcnet.media.files import normalize_name

VALIDATION_FRACTION = 0.1

_FOLD_COUNT = 5
_REGION_SIZE = 2048  # the maximum side of the regions into which large images are divided
_MAX_UNDIVIDED_SIZE = 8 * _REGION_SIZE
_MIN_IMAGES_FOR_IMAGE_SPLIT = 10  # with fewer, the validation split consists of regions
_GAP_FRACTION = 0.02  # of a clip's frames, between its training and held-out frames


def find_cross_split_duplicates(samples: list[Sample]) -> dict[Sample, Problem]:
    """Prevent leakage: of identical files in several splits, use only those of the first split."""
    warnings = {}
    for copies in find_identical_files(s for s in samples if s.split in SPLIT_PRIORITY):
        original = min(copies, key=lambda sample: SPLIT_PRIORITY.index(sample.split))
        cause = f"is the same image as {original.name} in {original.split}, and is not used"
        for sample in copies:
            if sample.split != original.split:
                warnings[sample] = Problem("warning", sample.path, cause)
    return warnings


def split_train_validation(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the training and validation samples.

    Without a declared validation split, each group or image is assigned by the hash of its name,
    so adding images does not reassign the others. With few images, large ones are split by region.
    A single clip is split by time.
    """
    images = [sample for sample in samples if sample.split in ("train", None)]
    has_few_images = len(images) < _MIN_IMAGES_FOR_IMAGE_SPLIT
    max_size = _REGION_SIZE if has_few_images else _MAX_UNDIVIDED_SIZE
    candidates = [region for sample in images for region in _divide_into_regions(sample, max_size)]
    if declared_validation := [sample for sample in samples if sample.split == "val"]:
        return candidates, declared_validation

    if any(sample.segment is not None for sample in images):
        train_samples, validation_samples = _split_clip(candidates, samples)
    else:
        by_region = has_few_images and len(candidates) > len(images)
        train_samples, validation_samples = _split_by_hash(candidates, by_region=by_region)
    if _has_points(validation_samples) and not _has_points(train_samples):
        return candidates, []
    return train_samples, validation_samples


def _has_points(samples: list[Sample]) -> bool:
    return any(len(sample.points) for sample in samples)


def _split_by_hash(
    candidates: list[Sample], *, by_region: bool
) -> tuple[list[Sample], list[Sample]]:
    # The keys are hashed, so changing their format would change every existing split.
    group_keys = [_get_split_key(sample) for sample in candidates]
    if by_region:
        has_one_group = len(set(group_keys)) == 1
        group_keys = [_get_region_key(sample, has_one_group=has_one_group) for sample in candidates]
    validation_keys = _select_validation_groups(candidates, group_keys)

    train_samples = []
    validation_samples = []
    for sample, key in zip(candidates, group_keys, strict=True):
        if key in validation_keys:
            validation_samples.append(sample)
        else:
            train_samples.append(sample)
    return train_samples, validation_samples


def _split_clip(
    candidates: list[Sample], samples: list[Sample]
) -> tuple[list[Sample], list[Sample]]:
    """Validate on the last segment, and leave a gap around it and around a test fold."""
    last_segment = max(sample.segment or 0 for sample in candidates)
    train_samples = [sample for sample in candidates if sample.segment != last_segment]
    validation_samples = [sample for sample in candidates if sample.segment == last_segment]
    if not train_samples:
        return candidates, []

    frames = [sample.path for sample in samples if sample.segment is not None]
    train_paths = {sample.path for sample in train_samples}
    gap = math.ceil(_GAP_FRACTION * len(frames))
    distant_paths = {
        path
        for index, path in enumerate(frames)
        if train_paths.issuperset(frames[max(index - gap, 0) : index + gap + 1])
    }
    distant_samples = [sample for sample in train_samples if sample.path in distant_paths]
    return distant_samples or train_samples, validation_samples


def _get_split_key(sample: Sample) -> str:
    return sample.split_key or sample.path.stem


def _get_region_key(sample: Sample, *, has_one_group: bool) -> str:
    """A group stays whole. If it is the only one, each region is in one split for all copies."""
    if sample.group is None:
        return f"{sample.name} {sample.box}"
    return f"{sample.group} {sample.box}" if has_one_group else sample.group


def _select_validation_groups(samples: list[Sample], group_keys: list[str]) -> set[str]:
    group_sizes = Counter(group_keys)
    if len(group_sizes) < 2:
        return set()
    hashes = {key: _hash_to_unit_interval(key) for key in group_sizes}
    selected_keys = {key for key in group_sizes if hashes[key] < VALIDATION_FRACTION}
    max_sample_count = len(samples) / 2
    if 0 < sum(group_sizes[key] for key in selected_keys) <= max_sample_count:
        return selected_keys

    # The hash selected nothing or too much. Take one group, preferably a small one with points.
    keys_with_points = {
        key for key, sample in zip(group_keys, samples, strict=True) if len(sample.points)
    }

    def get_rank(key: str) -> tuple[bool, bool, float]:
        return key not in keys_with_points, group_sizes[key] > max_sample_count, hashes[key]

    return {min(group_sizes, key=get_rank)}


def assign_test_fold(samples: list[Sample], fold: int) -> list[Sample]:
    """Divide the groups into five equal folds, and make `fold` (from 1) the test split."""
    if fold not in range(1, _FOLD_COUNT + 1):
        raise ParameterError(f"`fold` must be from 1 to {_FOLD_COUNT}, got {fold}")
    if any(sample.split for sample in samples):
        raise ParameterError("`fold` requires a dataset without splits, and this one has splits")
    group_keys = [_get_split_key(sample) for sample in samples]
    shuffled_keys = sorted(set(group_keys), key=lambda key: _hash_to_unit_interval(f"fold {key}"))
    test_keys = set(shuffled_keys[fold - 1 :: _FOLD_COUNT])
    return [
        replace(sample, split="test" if key in test_keys else "train")
        for sample, key in zip(samples, group_keys, strict=True)
    ]


def _hash_to_unit_interval(key: str) -> float:
    """Map `key` to a pseudorandom number in [0, 1) that is the same on every machine."""
    digest = hashlib.sha1(normalize_name(key).encode()).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def _divide_into_regions(sample: Sample, max_size: int) -> list[Sample]:
    """Divide an image longer than `max_size` into a grid, so that crops cover it uniformly."""
    width, height = sample.image.size
    if max(width, height) <= max_size:
        return [sample]
    column_count = math.ceil(width / _REGION_SIZE)
    row_count = math.ceil(height / _REGION_SIZE)
    x_edges = np.linspace(0, width, column_count + 1).round().tolist()
    y_edges = np.linspace(0, height, row_count + 1).round().tolist()
    boxes = [
        (left, top, right, bottom)
        for top, bottom in pairwise(y_edges)
        for left, right in pairwise(x_edges)
    ]

    columns = np.searchsorted(x_edges[1:-1], sample.points[:, 0], side="right")
    rows = np.searchsorted(y_edges[1:-1], sample.points[:, 1], side="right")
    region_indices = rows * column_count + columns
    order = region_indices.argsort(kind="stable")
    boundaries = region_indices[order].searchsorted(range(1, len(boxes)))
    return [
        replace(sample.select_points(indices), box=box)
        for indices, box in zip(np.split(order, boundaries), boxes, strict=True)
    ]
