"""Counting image files in one batched pass, and writing each image's outputs."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from psgcnet.count.point_writers import POINT_FORMATS, ImagePoints
from psgcnet.count.result_cache import record_rows
from psgcnet.count.rows import Row, add_warning, catch_task_errors, create_error_row, create_row
from psgcnet.count.task import Task
from psgcnet.count.task_outputs import remove_stale_outputs
from psgcnet.count.writers import get_density_suffix, save_bytes, save_density
from psgcnet.inference.counter import Counter
from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.media.images import ImageSource, list_skipped_parts
from psgcnet.media.rasters import get_georeferenced_raster
from psgcnet.parallel import get_core_count, map_with_prefetch, zip_with_outputs
from psgcnet.visualization.drawing import THUMBNAIL_SIDE, encode_thumbnail, save_image
from psgcnet.visualization.overlay import draw_overlay

type TaskProgress = Callable[[Task, float], None]  # takes the completed fraction of a task
type _CountedImage = tuple[tuple[Task, CountRequest], Result | Exception]

_CELLS_PER_QUEUE_SLOT = 256 * 256  # a larger image occupies several slots of the output queue


def count_images(
    counter: Counter, tasks: Sequence[Task], on_progress: TaskProgress
) -> Generator[list[Row], None, None]:
    """Yield the rows of each task, in order."""

    def count(items: Iterator[tuple[Task, CountRequest]]) -> Iterator[Result | Exception]:
        return counter.count_many((request for _, request in items), return_exceptions=True)

    def finish(item: _CountedImage) -> list[Row]:
        (task, request), outcome = item
        return finish_image(task, request, outcome)

    items = (
        (task, CountRequest(task.path, on_progress=partial(on_progress, task))) for task in tasks
    )
    counted = zip_with_outputs(count, items)
    if not any(task.output_directory or task.options.regions for task in tasks):
        yield from map(finish, counted)
        return
    # Each image is submitted at once, so that an interruption loses no finished mosaic.
    thread_count = get_core_count()
    with ThreadPoolExecutor(thread_count) as executor:
        yield from map_with_prefetch(executor, finish, counted, thread_count + 1, _get_queue_cost)


def finish_image(task: Task, request: CountRequest, outcome: Result | Exception) -> list[Row]:
    """Write the outputs and the receipt of a counted image, and return its single row."""

    def generate_rows() -> Iterator[Row]:
        if isinstance(outcome, Exception):
            yield create_error_row(task, outcome)
            return
        row = create_row(task, request.image, outcome)
        if skipped_parts := list_skipped_parts(request.image):
            add_warning(row, f"not counted: {', '.join(skipped_parts)}")
        if task.output_directory is not None:
            remove_stale_outputs(task)
            _write_maps(task, request, outcome)
            _write_points(task, request.image, outcome, row)
        yield row

    return list(record_rows(task, catch_task_errors(task, generate_rows())))


def _write_maps(task: Task, request: CountRequest, result: Result) -> None:
    options = task.options
    if options.density:
        with task.write_output(get_density_suffix(request.image)) as path:
            save_density(path, request.image, result)

    overlay = None
    if options.overlays:
        overlay = draw_overlay(request, result)
        with task.write_output(".overlay.jpg") as path:
            save_image(overlay, path)
    if options.report:
        overlay = overlay or draw_overlay(request, result, max_side=THUMBNAIL_SIDE)
        save_bytes(task.thumbnail_path, encode_thumbnail(overlay))


def _write_points(task: Task, image: ImageSource, result: Result, row: Row) -> None:
    format_name = task.options.points
    if format_name is None:
        return
    format = POINT_FORMATS[format_name]
    if format.requires_georeference and get_georeferenced_raster(image) is None:
        add_warning(
            row, f'is not georeferenced, so it has no {format_name} file; use `points="csv"`'
        )
        return
    with task.write_output(format.suffix) as path:
        format.write(path, ImagePoints(task.path, image, result))


def _get_queue_cost(item: _CountedImage) -> float:
    _, outcome = item
    if isinstance(outcome, Exception):
        return 1
    return max(outcome.class_density.size // _CELLS_PER_QUEUE_SLOT, 1)
