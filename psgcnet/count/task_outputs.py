"""Keeping the output files of one input consistent with its count, and safe from other inputs."""

from collections.abc import Iterable
from pathlib import Path

from psgcnet.count.task import Task
from psgcnet.errors import OutputExistsError
from psgcnet.output_directory import get_origin, is_output_of, remove_output, require_replaceable
from psgcnet.urls import is_url


def require_unclaimed_names(tasks: Iterable[Task]) -> None:
    """Raise if a task's output name has the results of a different input."""
    for task in tasks:
        for path in task.list_existing_outputs():
            if is_output_of(path, task.source):
                continue
            origin = get_origin(path)
            if origin is not None and (Path(origin.source).is_absolute() or is_url(origin.source)):
                raise OutputExistsError(
                    f"is a result of {origin.source}, and {task.name} has the same output name",
                    "use another `out`, or delete that input's results",
                    path=path,
                )


def find_output_conflict(task: Task) -> OutputExistsError | None:
    """Return the error that writing a requested output would raise, before any inference."""
    try:
        for suffix in task.list_requested_suffixes():
            require_replaceable(task.get_output_path(suffix), task.source)
    except OutputExistsError as error:
        return error
    return None


def remove_stale_outputs(task: Task) -> None:
    """Delete the unmodified outputs of another model, scale or version of the input."""
    for path in task.list_existing_outputs():
        origin = get_origin(path)
        if origin is not None and (origin.key is None or origin.key != task.result_key):
            remove_output(path, task.source)
