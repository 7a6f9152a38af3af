"""Selecting the format to read, if a dataset has label files in several."""

from collections import Counter
from pathlib import Path

from psgcnet.data.formats import FORMATS
from psgcnet.data.records import Match, Problem
from psgcnet.errors import InputError


def select_format(
    path: Path, matches_by_format: dict[str, list[Match]]
) -> tuple[str, list[Match], list[Problem]]:
    """Return the format, its matches and the warnings.

    Every other format must cover fewer of its images, have equal counts, or be a conversion of it.
    """
    directories_by_format = {
        name: {match.label_path.parent for match in matches if _has_shapes(match)}
        for name, matches in matches_by_format.items()
    }
    names = [name for name in FORMATS if directories_by_format.get(name)]
    if not names:  # no file has a point, so all formats give the same result
        name = next(name for name, matches in matches_by_format.items() if matches)
        return name, matches_by_format[name], []
    text_names = [name for name in names if ".txt" in FORMATS[name].suffixes]
    text_directories = set().union(*(directories_by_format[name] for name in text_names))
    matches_by_format = {
        name: _drop_foreign_files(
            matches_by_format[name], directories_by_format[name], text_directories
        )
        for name in names
    }

    counts_by_format = {name: _count_points(matches_by_format[name]) for name in names}
    ranked = sorted(
        names,
        key=lambda name: (-len(counts_by_format[name]), FORMATS[name].supersedes not in names),
    )
    selected, *others = ranked
    selected_counts = counts_by_format[selected]
    warnings = []
    for name in others:
        counts = counts_by_format[name]
        if not counts or counts.keys() < selected_counts.keys():
            reason = "cover fewer images"
        elif counts.keys() == selected_counts.keys() and FORMATS[selected].supersedes == name:
            reason = f"are assumed to be converted from its {selected} labels"
        elif dict(counts) == dict(selected_counts):
            reason = f"have the same counts as its {selected} labels"
        else:
            cause = f"has {' and '.join(sorted(names))} labels"
            example = next(filter(_has_shapes, matches_by_format[name])).label_path
            remedy = f"choose with `format`, or remove the {name} files, such as {example}"
            raise InputError(cause, remedy, path=path)
        cause = f"its {name} labels {reason}, and are not read"
        warnings.append(Problem("warning", path, cause, f'`format="{name}"` reads them'))
    return selected, matches_by_format[selected], warnings


def _drop_foreign_files(
    matches: list[Match], directories: set[Path], text_directories: set[Path]
) -> list[Match]:
    """A text file without rows matches every text format. Drop those of other formats.

    `directories` has this format's files with shapes, and `text_directories` those of any.
    """
    labeled_images = {
        match.image_path for match in matches if match.label_path.parent in directories
    }

    def is_foreign(match: Match) -> bool:
        directory = match.label_path.parent
        if match.label_path.suffix.lower() != ".txt" or directory in directories:
            return False
        return directory in text_directories or match.image_path in labeled_images

    return [match for match in matches if not is_foreign(match)]


def _has_shapes(match: Match) -> bool:
    return bool(len(match.annotations.points) or match.annotations.ignored_regions)


def _count_points(matches: list[Match]) -> Counter[Path]:
    """Return the point count of each image, including those that have none."""
    counts: Counter[Path] = Counter()
    for match in matches:
        if match.image_path is not None:
            counts[match.image_path] += len(match.annotations.points)
    return counts
