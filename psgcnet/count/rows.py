"""Result rows: what `count_files` yields, and `psgcnet count --json` prints."""

from collections.abc import Generator, Iterable
from typing import Any

from psgcnet.count.task import Task
from psgcnet.errors import PsgcnetError
from psgcnet.inference.result import Result
from psgcnet.inference.zonal_counts import ClassZonalCounter
from psgcnet.media.images import ImageSource
from psgcnet.media.video import VideoFrame

# A row has `input`, and `count` and `classes` or else `error`. Where they apply, it has `frame`,
# `time`, `interval`, `scale`, `out_of_domain`, `out_of_domain_fraction`, `regions`, `warning`,
# `unique`, `overlaps`, `dropped_frames` and `reconnections`.
type Row = dict[str, Any]

# These concern one input. Any other OSError, such as a full disk, ends the job.
TASK_ERRORS = (PsgcnetError, FileNotFoundError, PermissionError)


def create_row(
    task: Task, image: ImageSource, result: Result, frame: VideoFrame | None = None
) -> Row:
    row = _identify_row(task, frame)
    row["count"] = result.count
    row["classes"] = result.class_counts
    if result.interval is not None:
        row["interval"] = list(result.interval)
    row["scale"] = result.scale
    row["out_of_domain"] = result.out_of_domain
    if result.out_of_domain_fraction is not None:
        row["out_of_domain_fraction"] = round(result.out_of_domain_fraction, 6)
    if task.options.regions is not None:
        row["regions"] = task.options.regions.compute_counts(result, image)
    if task.overlapping_photo is not None:
        row["overlaps"] = task.overlapping_photo
    if task.unique_area is not None:
        classes = ClassZonalCounter(result).count_polygons([task.unique_area])
        row["unique"] = {"count": sum(classes.values()), "classes": classes}
        if task.options.regions is not None:
            regions = task.options.regions.compute_counts(result, image, task.unique_area)
            row["unique"]["regions"] = regions
    return row


def add_warning(row: Row, message: str) -> None:
    row["warning"] = f"{row['warning']}. {message}" if "warning" in row else message


def create_error_row(task: Task, error: Exception | str, frame: VideoFrame | None = None) -> Row:
    """The message omits the error's path if that is the input, which the row already names."""
    if isinstance(error, PsgcnetError) and error.path in (task.path, task.name):
        error = error.message
    return _identify_row(task, frame) | {"error": str(error)}


def catch_task_errors(task: Task, rows: Iterable[Row]) -> Generator[Row, None, None]:
    """Yield `rows`, and a final error row if they raise one of TASK_ERRORS."""
    try:
        yield from rows
    except TASK_ERRORS as error:
        yield create_error_row(task, error)


def _identify_row(task: Task, frame: VideoFrame | None) -> Row:
    if frame is None:
        return {"input": task.name}
    return {"input": task.name, "frame": frame.number, "time": round(frame.time, 6)}
