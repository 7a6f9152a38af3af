"""A counting job: files on this machine or on a Dask cluster, or one live stream."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from psgcnet.count.cluster import Cluster, ModelReference
from psgcnet.count.domain_warnings import warn_about_domain
from psgcnet.count.execution import run_tasks
from psgcnet.count.frames import count_stream
from psgcnet.count.images import TaskProgress
from psgcnet.count.inputs import plan_tasks
from psgcnet.count.overlap import mark_overlaps
from psgcnet.count.report import check_job_outputs, compute_inputs_key, write_job_outputs
from psgcnet.count.result_cache import (
    compute_result_key,
    invalidate_receipt,
    is_cached,
    read_cached_rows,
)
from psgcnet.count.rows import Row, catch_task_errors, create_error_row
from psgcnet.count.task import Task, Wanted
from psgcnet.count.task_outputs import find_output_conflict, require_unclaimed_names
from psgcnet.errors import InputError, ParameterError
from psgcnet.hashing import hash_file
from psgcnet.inference.counter import Counter, load
from psgcnet.media.files import is_unsupported_media
from psgcnet.media.live_stream import LiveStream
from psgcnet.output_directory import lock_directory
from psgcnet.runtime import resolve_model_path
from psgcnet.runtime.runner import describe_runner
from psgcnet.urls import is_url

_STREAM_STEM = Path("stream")  # output names contain no part of the URL

type _RunTasks = Callable[[Sequence[Task], TaskProgress], Generator[Iterable[Row], None, None]]
type _Results = Generator[tuple[Task, Iterable[Row]], None, None]

logger = logging.getLogger(__name__)


def count_files(
    inputs: Iterable[str | os.PathLike[str]],
    model: str | os.PathLike[str] = "crowd",
    options: Wanted | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    device: str = "auto",
    precision: str | None = None,
    scale: float | None = None,
    resolution: float | None = None,
    cluster: str | None = None,
    duration: float | None = None,
    stop: threading.Event | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Generator[Row, None, None]:
    """Yield a row for each image and frame, in input order. The work is done during iteration.

    Args:
        inputs: files and directories, or one rtsp:// URL.
        out: the directory for counts.csv, the outputs that `options` selects and the result cache.
        scale: the factor by which to resize the inputs, in place of the model's choice.
        resolution: the inputs' ground sample distance in meters per pixel, as for `load`.
        cluster: the address of a Dask scheduler.
        duration: the seconds after which a live stream ends.
        stop: ends a live stream when it is set. The outputs are then finalized.
        on_progress: called with the completed fraction of the job.
    """
    options = options or Wanted()
    output_directory = None if out is None else Path(out).absolute()
    writes_files = options.overlays or options.density or options.points or options.report
    if writes_files and output_directory is None:
        raise ParameterError(
            "`overlays`, `density`, `points` and `report` require an output directory", "add `out`"
        )

    inputs = list(inputs)
    url = _get_stream_url(inputs, cluster, duration)
    stream = None if url is None else LiveStream(url, options.every, duration, stop)
    if stream is None:
        tasks = mark_overlaps(plan_tasks(map(Path, inputs), options, output_directory))
    else:
        tasks = [
            Task(stream.name, _STREAM_STEM, options, output_directory, _STREAM_STEM, is_stream=True)
        ]

    counter = load(model, device, precision, scale=scale, resolution=resolution)
    model_path = resolve_model_path(model, ".onnx").absolute()
    model_reference = ModelReference(
        model_path, hash_file(model_path), device, precision, scale, resolution
    )

    with ExitStack() as stack:
        if output_directory is not None:
            stack.enter_context(lock_directory(output_directory))
            check_job_outputs(output_directory, report=options.report)
            tasks = _bind_model(tasks, model_reference, counter)

        run: _RunTasks
        if cluster:
            workers = stack.enter_context(closing(Cluster(cluster, model_reference, counter)))
            run = workers.run_tasks
            description = f"Counting with {model}: {workers.describe_workers()}"
        else:
            run = partial(run_tasks, counter)
            description = f"Counting with {model}: {describe_runner(counter.runner)}"
        logger.info("%s", description)

        if stream is None:
            results = _run_files(tasks, run, on_progress)
        else:
            results = _run_stream(counter, tasks[0], stream, on_progress)
        checked_results = warn_about_domain(stack.enter_context(closing(results)))

        if output_directory is None:
            for _, rows in checked_results:
                yield from rows
        else:
            yield from write_job_outputs(
                checked_results,
                output_directory,
                class_names=list(counter.runner.metadata.classes),
                inputs_key=compute_inputs_key(map(Path, inputs)) if stream is None else None,
                report_description=description if options.report else None,
            )


def _bind_model(tasks: Iterable[Task], model: ModelReference, counter: Counter) -> list[Task]:
    """Fill in the fields that depend on the model, which only a job with outputs needs."""
    runner = counter.runner
    model_key = repr(
        (
            model.digest,
            runner.backend,
            runner.device,
            runner.precision,
            model.scale,
            model.resolution,
        )
    )
    return [
        replace(
            task,
            result_key=None if task.is_stream else compute_result_key(task, model_key),
            class_names=tuple(runner.metadata.classes),
        )
        for task in tasks
    ]


def _get_stream_url(
    inputs: Sequence[str | os.PathLike[str]], cluster: str | None, duration: float | None
) -> str | None:
    """Return the URL if the job is a live stream, after checking the parameters it excludes."""
    if not any(map(is_url, inputs)):
        if duration is not None:
            raise ParameterError("`duration` applies only to a live stream", "remove it")
        return None
    if len(inputs) > 1:
        raise ParameterError(
            f"a live stream must be the only input, got {len(inputs)} inputs",
            "run one job for each stream",
        )
    if cluster:
        raise ParameterError("a live stream cannot run on a cluster", "remove `cluster`")
    return os.fspath(inputs[0])


def _run_stream(
    counter: Counter, task: Task, stream: LiveStream, on_progress: Callable[[float], None]
) -> _Results:
    if task.output_directory is not None:
        require_unclaimed_names([task])
        if conflict := find_output_conflict(task):
            raise conflict
        invalidate_receipt(task)  # of an input file with the same output stem

    def generate_results() -> _Results:
        frame_rows = count_stream(counter, task, stream, on_progress)
        with closing(catch_task_errors(task, frame_rows)) as rows:
            yield task, rows

    return generate_results()


def _run_files(
    tasks: Sequence[Task], run: _RunTasks, on_progress: Callable[[float], None]
) -> _Results:
    """Check the outputs at once, and return a generator of each task with its rows.

    The rows come from the cache if possible, and otherwise from `run`.
    """
    known_rows: dict[str, Iterable[Row]] = {}
    writing_tasks = []
    for task in tasks:
        if task.output_directory is None:
            continue
        if is_cached(task):
            known_rows[task.name] = read_cached_rows(task)
        else:
            writing_tasks.append(task)
    if known_rows:
        logger.info("%d of %d inputs are already done.", len(known_rows), len(tasks))
    require_unclaimed_names(writing_tasks)
    for task in tasks:
        if is_unsupported_media(task.path):
            error = InputError(
                f"the {task.path.suffix} format is not supported",
                "convert it to JPEG, PNG, TIFF or MP4",
            )
            known_rows[task.name] = [create_error_row(task, error)]
    for task in writing_tasks:
        if conflict := find_output_conflict(task):
            known_rows[task.name] = [create_error_row(task, conflict)]

    def generate_results() -> _Results:
        progress = _JobProgress(len(tasks), on_progress)
        pending_tasks = [task for task in tasks if task.name not in known_rows]
        with closing(run(pending_tasks, progress.update)) as pending_rows:
            for task in tasks:
                yield task, known_rows[task.name] if task.name in known_rows else next(pending_rows)
                progress.update(task, 1)

    return generate_results()


class _JobProgress:
    """Averages the progress of the tasks, several of which are in flight at once."""

    def __init__(self, task_count: int, on_progress: Callable[[float], None]) -> None:
        self._task_count = task_count
        self._on_progress = on_progress
        self._fractions: dict[str, float] = {}
        self._total = 0.0
        self._lock = threading.Lock()

    def update(self, task: Task, fraction: float) -> None:
        with self._lock:
            self._total += fraction - self._fractions.get(task.name, 0)
            self._fractions[task.name] = fraction
            self._on_progress(min(self._total / self._task_count, 1))
