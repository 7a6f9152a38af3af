"""Expanding input files and directories into tasks with distinct output paths."""

import collections
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from psgcnet.count.task import OUTPUT_SUFFIXES, Task, Wanted
from psgcnet.errors import InputError, ParameterError
from psgcnet.media.files import is_unsupported_media, normalize_name, walk_files
from psgcnet.media.images import is_image
from psgcnet.media.video import is_video
from psgcnet.output_directory import is_unmodified_output

# The points file of such an input would be one of the job's tables.
_RESERVED_STEM_PATTERN = re.compile(r"counts(\.partial|\.\d+)?", re.IGNORECASE)

logger = logging.getLogger(__name__)


def plan_tasks(
    inputs: Iterable[Path], options: Wanted, output_directory: Path | None
) -> list[Task]:
    """Return one task for each distinct file. Outputs mirror the inputs' directory tree."""
    names_by_path: dict[Path, str] = {}
    for input_path in inputs:
        for path in _list_media_files(input_path):
            names_by_path.setdefault(Path(os.path.normpath(path.absolute())), str(path))
    if output_directory is None or not names_by_path:
        return [Task(name, path, options) for path, name in names_by_path.items()]

    root = os.path.commonpath([path.parent for path in names_by_path])
    stem_counts = collections.Counter(map(_get_stem_key, names_by_path))
    tasks = []
    for path, name in names_by_path.items():
        # a.jpg and a.png keep their suffixes, so that their outputs differ.
        output_stem = path.relative_to(root)
        is_reserved = _RESERVED_STEM_PATTERN.fullmatch(path.stem)
        if stem_counts[_get_stem_key(path)] == 1 and not is_reserved:
            output_stem = output_stem.with_suffix("")
        tasks.append(Task(name, path, options, output_directory, output_stem))
    _check_inputs_are_not_outputs(tasks)
    return tasks


def _list_media_files(input_path: Path) -> list[Path]:
    """List a directory's images and videos. Those in unsupported formats later get error rows."""
    if not input_path.is_dir():
        return [input_path]
    paths = []
    for path in walk_files(input_path):
        if not (_is_supported(path) or is_unsupported_media(path)) or is_unmodified_output(path):
            continue
        if path.name.endswith(OUTPUT_SUFFIXES):
            logger.warning(
                "%s: not counted, because it is named like an output; give it as an input to "
                "count it",
                path,
            )
        else:
            paths.append(path)
    if not paths:
        raise InputError("has no images or videos", "check the directory", path=input_path)
    return _omit_unsupported_copies(paths)


def _omit_unsupported_copies(paths: list[Path]) -> list[Path]:
    """Cameras save IMG_1.DNG beside IMG_1.JPG. That is one image, and it is counted."""
    supported_paths = {_get_stem_key(path): path for path in paths if _is_supported(path)}
    remaining_paths = []
    for path in paths:
        counted_path = supported_paths.get(_get_stem_key(path))
        if counted_path is None or _is_supported(path):
            remaining_paths.append(path)
        else:
            logger.warning(
                "%s: not counted, because its format is not supported; %s is counted",
                path,
                counted_path.name,
            )
    return remaining_paths


def _is_supported(path: Path) -> bool:
    return is_image(path) or is_video(path)


def _get_stem_key(path: Path) -> str:
    return normalize_name(str(path.with_suffix("")))


def _check_inputs_are_not_outputs(tasks: list[Task]) -> None:
    input_paths = {task.path.resolve() for task in tasks}
    for task in tasks:
        for suffix in OUTPUT_SUFFIXES:
            path = task.get_output_path(suffix)
            if path.exists() and path.resolve() in input_paths:
                raise ParameterError(
                    "is an input, and would be overwritten", "use another `out`", path=path
                )
