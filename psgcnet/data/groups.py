"""Grouping images that are not independent: frames of a clip, duplicates and augmented copies."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np

from psgcnet.data.records import Problem, Sample
from psgcnet.data.similarity import compute_spectrum, is_same_scene
from psgcnet.hashing import hash_file

_SEGMENT_COUNT = 10
_MAX_COMPARED_PAIRS = 7  # per numbered sequence
_MIN_POINTS_FOR_LABEL_MATCH = 3

_NUMBERED_STEM_PATTERN = re.compile(
    r"(?P<prefix>.*?)(?P<number>frame[-_ ]?\d+|(?<!\d)\d+)", re.IGNORECASE
)
_ZERO_PADDED_PATTERN = re.compile(r"0\d\d")
_VIDEO_STEM_PATTERN = re.compile(
    r"(frame|[._-](mp4|mov|avi|mkv|mts)[-_ ])[-_ ]?\d+$", re.IGNORECASE
)
_CAMERA_PREFIX_PATTERN = re.compile(
    r"_?(img|image|dsc.?|dji|gopr|p|pxl|photo|pic|tile)[-_ ]?", re.IGNORECASE
)
_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"(_(jpe?g|png|tiff?|bmp|webp))?\.rf\.\w+$", re.IGNORECASE)


def assign_groups(samples: list[Sample]) -> list[Sample]:
    """Set `group`, `split_key` and `segment`. Each declared split is grouped separately."""
    has_validation_split = any(sample.split == "val" for sample in samples)
    grouped: dict[Sample, Sample] = {}
    for split_samples in _bucket(samples, lambda sample: sample.split):
        is_divided = split_samples[0].split in ("train", None) and not has_validation_split
        grouped |= zip(split_samples, _group(split_samples, is_divided=is_divided), strict=True)
    return [grouped[sample] for sample in samples]


def find_identical_files(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """Yield each set of two or more images that have the same bytes."""
    for candidates in _bucket(samples, lambda sample: sample.path.stat().st_size):
        if len(candidates) > 1:
            for similar in _bucket(candidates, Sample.read_middle_bytes):
                if len(similar) > 1:
                    buckets = _bucket(similar, lambda sample: hash_file(sample.path))
                    yield from (bucket for bucket in buckets if len(bucket) > 1)


def check_declared_splits(samples: list[Sample]) -> list[Problem]:
    """Warn of held-out images whose names mark them as copies or clips of training images."""
    sources = {sample: _get_named_source(sample) for sample in samples}
    training_sources = {sources[sample] for sample in samples if sample.split == "train"} - {None}
    warnings = []
    for split in ("val", "test"):
        held_out = [sample for sample in samples if sample.split == split]
        if leaked := [sample for sample in held_out if sources[sample] in training_sources]:
            cause = (
                f"{len(leaked):,} of {len(held_out):,} {split} images, such as this one, share a "
                "clip or an original with training images, so their errors are underestimated"
            )
            warnings.append(Problem("warning", leaked[0].path, cause, "split by flight or clip"))
    return warnings


def _group(samples: list[Sample], *, is_divided: bool) -> list[Sample]:
    """`is_divided` means that the validation split is taken from `samples`."""
    # The keys are hashed, so changing their format would change every existing split.
    stems = {sample: _get_original_stem(sample) for sample in samples}
    copies = list(find_identical_files(samples))
    if is_divided:
        copies += _find_reencoded_copies(samples)
    clip_keys = _find_clips(samples, stems)
    keys = _merge_keys(stems | clip_keys, copies)

    segments: dict[Sample, int] = {}
    if is_divided and clip_keys and len(set(keys.values())) == 1:
        segments = _divide_clip(_merge_keys(stems, copies))
        keys = {sample: f"{keys[sample]} segment {segments[sample]}" for sample in samples}

    # Independent images in different directories can have the same stem, and so the same key.
    key_counts = Counter(keys.values())
    dependent_keys = {keys[bucket[0]] for bucket in copies}
    dependent_keys |= {keys[sample] for sample in clip_keys}
    dependent_keys |= {keys[sample] for sample in samples if stems[sample] != sample.path.stem}
    return [
        replace(
            sample,
            split_key=key,
            group=key if key in dependent_keys and key_counts[key] > 1 else None,
            segment=segments.get(sample),
        )
        for sample, key in keys.items()
    ]


def _find_clips(samples: list[Sample], stems: dict[Sample, str]) -> dict[Sample, str]:
    """Return the clip of each video frame: from the labels, the names or the pixels."""
    clip_keys = {sample: sample.video for sample in samples if sample.video}
    matches_by_sequence: dict[str, dict[Sample, re.Match[str]]] = defaultdict(dict)
    for sample in samples:
        if not sample.video and (match := _NUMBERED_STEM_PATTERN.fullmatch(stems[sample])):
            directory_name = PurePosixPath(sample.name).parent.name
            matches_by_sequence[f"{directory_name}/{match['prefix']}"][sample] = match

    for key, matches in matches_by_sequence.items():
        is_camera_name = _CAMERA_PREFIX_PATTERN.fullmatch(next(iter(matches.values()))["prefix"])
        is_zero_padded = any(_ZERO_PADDED_PATTERN.match(m["number"]) for m in matches.values())
        # Many datasets number their still images, so zero padding counts only beside other names.
        is_named_as_clip = any(_VIDEO_STEM_PATTERN.search(stems[sample]) for sample in matches) or (
            is_zero_padded and not is_camera_name and len(matches) < len(samples)
        )
        frames = list({stems[sample]: sample for sample in matches}.values())
        if is_named_as_clip or _has_similar_neighbors(frames):
            clip_keys |= dict.fromkeys(matches, key)
    return clip_keys


def _has_similar_neighbors(frames: list[Sample]) -> bool:
    """Return whether most of a few evenly spaced pairs of neighbors show the same scene."""
    pairs = list(pairwise(frames))
    indices = np.linspace(0, len(pairs) - 1, min(len(pairs), _MAX_COMPARED_PAIRS)).astype(int)
    get_spectrum = cache(lambda sample: compute_spectrum(sample.image))
    votes: Counter[bool] = Counter()
    for first, second in (pairs[index] for index in indices):
        votes[is_same_scene(get_spectrum(first), get_spectrum(second))] += 1
        if max(votes.values()) > len(indices) / 2:
            break
    return votes[True] > votes[False]


def _find_reencoded_copies(samples: list[Sample]) -> Iterator[list[Sample]]:
    """Yield the images that have the same labels and the same scene."""
    labeled = [sample for sample in samples if len(sample.points) >= _MIN_POINTS_FOR_LABEL_MATCH]
    for first, *others in _bucket(labeled, _get_label_key):
        if others:
            spectrum = compute_spectrum(first.image)
            for other in others:
                if is_same_scene(spectrum, compute_spectrum(other.image)):
                    yield [first, other]


def _get_label_key(sample: Sample) -> bytes:
    return (sample.points / sample.image.size).round(2).tobytes()


def _merge_keys(keys: dict[Sample, str], copies: list[list[Sample]]) -> dict[Sample, str]:
    """Replace all keys that `copies` connects by the smallest one."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    for bucket in copies:
        root, *others = sorted({find_root(keys[sample]) for sample in bucket})
        parents |= dict.fromkeys(others, root)
    return {sample: find_root(key) for sample, key in keys.items()}


def _divide_clip(frame_keys: dict[Sample, str]) -> dict[Sample, int]:
    """Number runs of consecutive frames. The copies of a frame have one key."""
    positions = {key: position for position, key in enumerate(dict.fromkeys(frame_keys.values()))}
    return {
        sample: positions[key] * _SEGMENT_COUNT // len(positions)
        for sample, key in frame_keys.items()
    }


def _get_original_stem(sample: Sample) -> str:
    return _ROBOFLOW_SUFFIX_PATTERN.sub("", sample.path.stem)


def _get_named_source(sample: Sample) -> str | None:
    """Return the clip or the original that the labels or the file name state."""
    stem = _get_original_stem(sample)
    if sample.video:
        return sample.video
    if (match := _VIDEO_STEM_PATTERN.search(stem)) and match.start():
        return stem[: match.start()]
    return stem if stem != sample.path.stem else None


def _bucket(samples: Iterable[Sample], get_key: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    buckets = defaultdict(list)
    for sample in samples:
        buckets[get_key(sample)].append(sample)
    return list(buckets.values())
