"""The splits that a dataset declares: in directory names, split lists and YOLO's data.yaml."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from psgcnet.data.formats.parsing import read_text
from psgcnet.data.formats.yolo_config import YoloConfig
from psgcnet.data.image_index import ImageIndex
from psgcnet.data.records import Problem

SPLIT_PRIORITY = ("test", "val", "train")  # an image in several splits stays in the first

_SPLIT_PATTERN = re.compile(
    r"(visdrone\d*-[a-z]+-|autosplit_)?(?P<split>train|val|test)(ing|id|idation)?"
    r"[-_ ]?(data|set|list|images|dev|challenge|\d{4})?",
    re.IGNORECASE,
)
_LIST_SUFFIXES = (".txt", ".list")


def infer_split(names: Iterable[str]) -> str | None:
    """Return the split of the last name that denotes one, such as train_data, Valid or test2017."""
    splits = [match["split"].lower() for name in names if (match := _SPLIT_PATTERN.fullmatch(name))]
    return splits[-1] if splits else None


def get_list_file_split(path: Path) -> str | None:
    """Return the split of a list file such as train.txt, or None for any other file."""
    return infer_split([path.stem]) if path.suffix.lower() in _LIST_SUFFIXES else None


def read_declared_splits(
    list_paths: list[Path], configs: list[YoloConfig], index: ImageIndex, root: Path
) -> tuple[dict[Path, str], list[Problem]]:
    """Return the split of each image that a list or a YOLO config names, and the warnings."""
    warnings: list[Problem] = []
    sources = dict(source for config in configs for source in _list_sources(config, root, warnings))
    # A config replaces the lists of the splits that it names.
    named_splits = set(sources.values())
    for path in list_paths:
        split = get_list_file_split(path)
        if split and split not in named_splits:
            sources.setdefault(path, split)

    splits: dict[Path, str] = {}
    for path, split in sorted(sources.items(), key=lambda item: SPLIT_PRIORITY.index(item[1])):
        if path.is_dir():
            for image_path in index.paths:
                if image_path.parts[: len(path.parts)] == path.parts:
                    splits.setdefault(image_path, split)
            continue
        for row, image_path in _read_list(path, index, warnings):
            first_split = splits.setdefault(image_path, split)
            if first_split != split:
                cause = f"{image_path.name} is in two splits, and is used only for {first_split}"
                warnings.append(Problem("warning", path, cause, row=row))
    return splits, warnings


def _list_sources(
    config: YoloConfig, root: Path, warnings: list[Problem]
) -> Iterator[tuple[Path, str]]:
    """Yield each directory or list file of a config that is in the dataset, with its split."""
    if config.path is None or not config.path.is_relative_to(root):
        return
    splits_by_source: dict[Path, str] = {}
    for split, entries in config.split_entries.items():
        for entry in entries:
            source = _resolve_entry(entry, config.path.parent, config.base_directory)
            if source is None:
                cause = f"its {split} path {entry[:80]!r} was not found"
                warnings.append(Problem("warning", config.path, cause))
            elif splits_by_source.setdefault(source, split) != split:
                cause = f"its {split} images are also its {splits_by_source[source]} images"
                warnings.append(
                    Problem("warning", config.path, f"{cause}, so '{split}' is ignored")
                )
    yield from splits_by_source.items()


def _resolve_entry(entry: str, directory: Path, base_directory: str) -> Path | None:
    """Paths often come from another machine, so find the longest trailing part that exists."""
    path = PureWindowsPath(base_directory, entry)
    parts = [part for part in path.parts if part not in ("..", path.anchor)]
    candidates = (directory.joinpath(*parts[start:]) for start in range(max(len(parts), 1)))
    return next(filter(os.path.exists, candidates), None)


def _read_list(
    list_path: Path, index: ImageIndex, warnings: list[Problem]
) -> Iterator[tuple[int, Path]]:
    for row, raw_line in enumerate(read_text(list_path).splitlines(), 1):
        line = raw_line.strip()
        if not line or line.startswith("#"):
            continue
        image_paths = _resolve_line(line, list_path, index)
        if not image_paths:
            warnings.append(
                Problem("warning", list_path, f"no image matches {line[:80]!r}", row=row)
            )
        yield from ((row, image_path) for image_path in image_paths)


def _resolve_line(line: str, list_path: Path, index: ImageIndex) -> list[Path]:
    """A line names a sequence's directory or an image, or has an image name in its first field."""
    if image_paths := index.list_directory(line):
        return image_paths
    image_path = index.find_image(line, list_path) or index.find_image(line.split()[0], list_path)
    return [image_path] if image_path else []
