"""Converting matched annotations and images to validated samples."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.annotation_validation import convert_annotations_to_pixels
from psgcnet.data.declared_splits import infer_split
from psgcnet.data.omissions import Omission, Reason
from psgcnet.data.records import Match, Points, Problem, Sample
from psgcnet.errors import InputError
from psgcnet.media.files import normalize_name
from psgcnet.media.images import open_image

# Large public datasets have isolated images whose labels do not fit. More imply a common cause.
_MAX_SKIPPED_FRACTION = 0.001


class ClassifiedPoints(NamedTuple):
    """The valid points of all classes in one image."""

    points: Points
    class_names: NDArray[np.str_]  # (N,)


@dataclass
class LoadedSamples:
    samples: list[Sample] = field(default_factory=list)  # with the points of all classes
    points_by_image: dict[Path, ClassifiedPoints] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    bounds_errors: dict[Path, Problem] = field(default_factory=dict)  # by image


def load_samples(root: Path, image_paths: Sequence[Path], matches: list[Match]) -> LoadedSamples:
    """Open and validate each matched image, in the order of `image_paths`."""
    matches_by_image = defaultdict(list)
    for match in matches:
        matches_by_image[match.image_path].append(match)

    loaded = LoadedSamples()
    for image_path in image_paths:
        if image_path not in matches_by_image:
            continue
        try:
            _add_sample(loaded, root, image_path, matches_by_image[image_path])
        except (InputError, OSError) as error:
            loaded.problems.append(Problem.from_error(error, image_path))
            records = (match.annotations for match in matches_by_image[image_path])
            point_count = sum(len(record.points) for record in records)
            loaded.omissions.append(Omission(Reason.INVALID, 1, point_count))
    if len(loaded.bounds_errors) <= _MAX_SKIPPED_FRACTION * len(loaded.samples):
        _skip_images_with_bounds_errors(loaded)
    return loaded


def count_points_by_class(points_by_image: dict[Path, ClassifiedPoints]) -> dict[str, int]:
    """Return the point counts in descending order, or nothing if no point has a class.

    Names that differ only in letter case are one class, with the most frequent spelling.
    """
    counts: Counter[str] = Counter()
    for _, class_names in points_by_image.values():
        counts.update(class_names.tolist())
    spellings: dict[str, str] = {}
    merged_counts: Counter[str] = Counter()
    for name, count in counts.most_common():
        merged_counts[spellings.setdefault(normalize_name(name), name)] += count
    return dict(merged_counts.most_common()) if any(merged_counts) else {}


def _add_sample(loaded: LoadedSamples, root: Path, image_path: Path, matches: list[Match]) -> None:
    match, *duplicates = matches
    if duplicates:
        cause = f"is labeled twice, in {match.label_path} and in {duplicates[0].label_path}"
        raise InputError(cause, "remove one", path=image_path)
    image = open_image(image_path)
    image.verify()
    converted = convert_annotations_to_pixels(match.annotations, match.label_path, image)

    is_ignored = converted.is_valid & _find_points_in_regions(converted.points, converted.regions)
    is_used = converted.is_valid & ~is_ignored
    points = converted.points[is_used]
    class_names = match.annotations.get_class_names()[is_used]
    loaded.points_by_image[image_path] = ClassifiedPoints(points, class_names)
    loaded.problems += converted.problems
    if converted.bounds_error is not None:
        loaded.bounds_errors[image_path] = converted.bounds_error
    loaded.omissions += [
        Omission(Reason.OUT_OF_BOUNDS, 0, int((~converted.is_valid).sum())),
        Omission(Reason.IN_IGNORED_REGION, 0, int(is_ignored.sum())),
    ]
    relative_path = Path(os.path.relpath(image_path, root))
    sample = Sample(
        path=image_path,
        name=relative_path.as_posix(),
        image=image,
        points=points,
        box=(0, 0, *image.size),
        split=_infer_sample_split(match, relative_path, root),
        video=match.annotations.video,
        ignored_regions=converted.regions,
    )
    loaded.samples.append(sample)


def _skip_images_with_bounds_errors(loaded: LoadedSamples) -> None:
    for image_path, error in loaded.bounds_errors.items():
        warning = replace(error, severity="warning", cause=f"{error.cause}, so it is not used")
        loaded.problems[loaded.problems.index(error)] = warning
        points, _ = loaded.points_by_image.pop(image_path)
        loaded.omissions.append(Omission(Reason.INVALID, 1, len(points)))
    loaded.samples = [item for item in loaded.samples if item.path not in loaded.bounds_errors]


def _find_points_in_regions(points: Points, regions: list[Points]) -> NDArray[np.bool_]:
    is_inside = np.zeros(len(points), bool)
    for vertices in regions:
        import shapely

        is_inside |= shapely.contains_xy(shapely.Polygon(vertices), points)
    return is_inside


def _infer_sample_split(match: Match, relative_image_path: Path, root: Path) -> str | None:
    """Infer the split from the annotations, else the image's path, else the label file's path."""
    label_path, annotations, image_path = match
    if annotations.split == "unused":
        return "unused"

    names = []  # in ascending priority
    is_per_image_file = normalize_name(relative_image_path.stem) in normalize_name(label_path.stem)
    if not is_per_image_file:  # such as instances_train2017.json
        names += re.split(r"[\W_]", label_path.stem)
    if label_path != image_path:
        names += label_path.parent.parts[len(root.parts) :]
    names += relative_image_path.parent.parts
    names.append(annotations.split or "")
    return infer_split(names)
