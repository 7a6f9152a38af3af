"""Dataset discovery: finding the label files, detecting their format and matching their images."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from psgcnet.data.declared_splits import get_list_file_split
from psgcnet.data.format_selection import select_format
from psgcnet.data.formats import FORMATS, read_annotations
from psgcnet.data.formats.yolo_config import YoloConfig, clear_yolo_config_cache, read_yolo_config
from psgcnet.data.image_index import ImageIndex, find_images_near, is_dataset_image
from psgcnet.data.records import ImageAnnotations, Match, Problem
from psgcnet.data.sequences import pair_frames
from psgcnet.errors import (
    InputError,
    MissingDependencyError,
    MissingFileError,
    ParameterError,
    PsgcnetError,
)
from psgcnet.media.files import walk_files
from psgcnet.output_directory import is_unmodified_output

# Label Studio prefixes the name of each uploaded file with eight random hexadecimal digits.
_UPLOAD_PREFIX_PATTERN = re.compile(r"(^|/)[0-9a-f]{8}(-|__)(?=[^/]*$)")
_LABEL_SUFFIXES = {suffix for entry in FORMATS.values() for suffix in entry.suffixes}
_SIDECAR_SUFFIXES = (".aux.xml", ".density.npy")


@dataclass(frozen=True)
class Discovery:
    root: Path
    format: str
    matches: list[Match]
    image_index: ImageIndex
    list_paths: list[Path]  # split lists, such as train.txt
    yolo_configs: list[YoloConfig]
    unreviewed_images: set[Path]  # those that have predictions that nobody has changed
    unpaired_images_by_label: dict[Path, list[Path]]  # the sequences that require `frame_step`
    problems: list[Problem]


@dataclass
class _LabelFiles:
    matches_by_format: dict[str, list[Match]] = field(default_factory=lambda: defaultdict(list))
    errors: dict[Path, PsgcnetError] = field(default_factory=dict)
    unrecognized_paths: list[Path] = field(default_factory=list)  # in no known format
    unpaired_images_by_label: dict[Path, list[Path]] = field(default_factory=dict)

    def list_matches(self) -> list[Match]:
        return [match for matches in self.matches_by_format.values() for match in matches]


def discover_dataset(
    path: Path, format: str | None, *, frame_step: int | None, include_unreviewed: bool
) -> Discovery:
    """Read the labels of a directory or a label file, in `format` or else the detected format."""
    if format is not None and format not in FORMATS:
        raise ParameterError(f"unknown format {format!r}", f"choose from {', '.join(FORMATS)}")
    if not path.exists():
        raise MissingFileError("no such file or directory", "check the path", path=path)
    clear_yolo_config_cache()

    if path.is_dir():
        root, file_paths = path, list(walk_files(path))
        index = ImageIndex(filter(is_dataset_image, file_paths))
    else:
        root, file_paths = path.parent, [path]
        index = ImageIndex(find_images_near(path))

    is_output_by_path = {
        file_path: is_unmodified_output(file_path)
        for file_path in filter(_has_label_suffix, file_paths)
    }
    label_paths = [file_path for file_path, is_output in is_output_by_path.items() if not is_output]
    output_paths = [file_path for file_path, is_output in is_output_by_path.items() if is_output]
    predictions = _read_label_files(output_paths, format, index, frame_step).list_matches()
    if include_unreviewed:
        label_paths += dict.fromkeys(match.label_path for match in predictions)
        predictions = []

    label_files = _read_label_files(label_paths, format, index, frame_step)
    if not any(label_files.matches_by_format.values()):
        raise _create_no_labels_error(path, file_paths, label_files, predictions)
    format, matches, problems = select_format(path, label_files.matches_by_format)
    problems += _report_unread_files(label_files, format, matches, index)

    configs = {}
    if format == "yolo" and path.is_dir():
        matches = _drop_unconventional_labels(matches, problems)
        for directory in dict.fromkeys(match.label_path.parent for match in matches):
            config = read_yolo_config(directory)
            configs[config.path] = config
    return Discovery(
        root=root,
        format=format,
        matches=matches,
        image_index=index,
        list_paths=[file_path for file_path in file_paths if get_list_file_split(file_path)],
        yolo_configs=list(configs.values()),
        unreviewed_images={match.image_path for match in predictions if match.image_path},
        unpaired_images_by_label=label_files.unpaired_images_by_label,
        problems=problems,
    )


def _has_label_suffix(path: Path) -> bool:
    return path.suffix.lower() in _LABEL_SUFFIXES and not path.name.endswith(_SIDECAR_SUFFIXES)


def _read_label_files(
    paths: list[Path], format: str | None, index: ImageIndex, frame_step: int | None
) -> _LabelFiles:
    files = _LabelFiles()
    for path in paths:
        try:
            records_by_format = read_annotations(path, format)
            for name, records in records_by_format.items():
                if records and records[0].frame is not None:
                    matches, unpaired_paths = pair_frames(path, records, index, frame_step)
                    if unpaired_paths:
                        files.unpaired_images_by_label[path] = unpaired_paths
                else:
                    matches = [_match_image(path, record, index) for record in records]
                files.matches_by_format[name] += matches
        except (InputError, MissingDependencyError) as error:
            files.errors[path] = error
            continue
        if not records_by_format and not get_list_file_split(path):
            files.unrecognized_paths.append(path)
    return files


def _match_image(label_path: Path, annotations: ImageAnnotations, index: ImageIndex) -> Match:
    # Label Studio's YOLO export percent-encodes the names of its label files.
    names = [annotations.image_name, unquote(annotations.image_name)]
    names += [_UPLOAD_PREFIX_PATTERN.sub(r"\1", name) for name in names]
    for name in dict.fromkeys([*names, annotations.fallback_name]):
        if name and (image_path := index.find_image(name, label_path)):
            return Match(label_path, annotations, image_path)
    if annotations.crs is not None and len(index.paths) == 1:
        return Match(label_path, annotations, index.paths[0])
    return Match(label_path, annotations, None)


def _drop_unconventional_labels(matches: list[Match], problems: list[Problem]) -> list[Match]:
    """Ultralytics reads images/X from labels/X, and no other label file of that image."""

    def is_conventional(match: Match) -> bool:
        parts = match.image_path.parent.parts if match.image_path else ()
        expected = tuple("labels" if part == "images" else part for part in parts)
        return expected != parts and match.label_path.parent.parts == expected

    conventional_images = {match.image_path for match in matches if is_conventional(match)}
    retained_matches = []
    dropped = []
    for match in matches:
        if match.image_path in conventional_images and not is_conventional(match):
            dropped.append(match)
        else:
            retained_matches.append(match)
    if dropped:
        cause = f"second label files of an image, such as this one: {len(dropped):,}, not read"
        problems.append(Problem("warning", dropped[0].label_path, cause))
    return retained_matches


def _report_unread_files(
    label_files: _LabelFiles, format: str, matches: list[Match], index: ImageIndex
) -> list[Problem]:
    """Ignore unrelated files, but report each unread file with a suffix of the selected labels."""
    suffixes = {match.label_path.suffix.lower() for match in matches}
    directories = {match.label_path.parent for match in matches}
    other_directories = {
        match.label_path.parent for match in label_files.list_matches()
    } - directories

    labeled_paths = {match.image_path for match in matches}

    @cache
    def has_labels(stem: str) -> bool:
        image_paths = index.list_stem(stem)
        return bool(image_paths) and labeled_paths.issuperset(image_paths)

    def is_relevant(path: Path) -> bool:
        if path.suffix.lower() not in suffixes or path.parent in other_directories:
            return False
        # With `format`, the files of other formats are not recognized as such.
        return path.parent in directories or not has_labels(path.stem)

    problems = [
        Problem.from_error(error, path)
        for path, error in label_files.errors.items()
        if is_relevant(path)
    ]
    for path in filter(is_relevant, label_files.unrecognized_paths):
        if index.list_stem(path.stem):
            cause = f"is not in {format} format like the other label files"
            problems.append(Problem("error", path, cause, "fix it, or remove it from the dataset"))
        elif path.suffix.lower() != ".txt":
            problems.append(Problem("warning", path, f"is not in {format} format, and is not read"))
    return problems


def _create_no_labels_error(
    path: Path, file_paths: list[Path], label_files: _LabelFiles, predictions: list[Match]
) -> PsgcnetError:
    if label_files.errors:
        return next(iter(label_files.errors.values()))
    if predictions:
        cause = "its only labels are psgcnet's own predictions, which nobody has changed"
        remedy = "correct them, or accept them with `include_unreviewed`"
        return InputError(cause, remedy, path=path)
    for unrecognized_path in label_files.unrecognized_paths:
        if unrecognized_path.suffix.lower() in (".csv", ".tsv"):
            cause = "has no header with x and y, or with xmin, ymin, xmax and ymax"
            return InputError(cause, "add these column names", path=unrecognized_path)

    suffix_counts = Counter(file_path.suffix.lower() or "other" for file_path in file_paths)
    inventory = ", ".join(f"{count} {suffix}" for suffix, count in suffix_counts.most_common(6))
    return InputError(
        f"found {inventory or 'no'} files, and no labels in a known format",
        "use images with CSV files of the same name, with columns x and y (see docs/data.md)",
        path=path,
    )
