"""Counting the frames of a video file or a live stream, and writing their outputs."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing

from psgcnet.count.frame_writers import FrameOutput, FrameWriter, list_frame_writers
from psgcnet.count.point_writers import format_point_rows
from psgcnet.count.rows import TASK_ERRORS, Row, add_warning, create_error_row, create_row
from psgcnet.count.task import Task
from psgcnet.count.task_outputs import remove_stale_outputs
from psgcnet.count.writers import get_saved_density, save_bytes
from psgcnet.inference.counter import Counter
from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.inference.scale_search import ScaleCache
from psgcnet.media.live_stream import LiveStream
from psgcnet.media.video import VideoFrame
from psgcnet.parallel import map_in_threads, zip_with_outputs
from psgcnet.visualization.drawing import THUMBNAIL_SIDE, encode_thumbnail
from psgcnet.visualization.overlay import draw_overlay

logger = logging.getLogger(__name__)


def count_video(
    counter: Counter, task: Task, on_progress: Callable[[float], None]
) -> Generator[Row, None, None]:
    """Yield a row for each frame. Inference, drawing and encoding run concurrently."""
    error_rows: deque[Row] = deque()  # of undecodable frames, which bypass the pipeline
    scale_cache = ScaleCache()

    def generate_requests() -> Iterator[tuple[VideoFrame, CountRequest]]:
        try:
            for frame in counter.read_video(task.path, task.options.every):
                if frame.image is None:
                    assert frame.error is not None
                    error_rows.append(create_error_row(task, frame.error, frame))
                else:
                    yield frame, CountRequest(frame.image, scale_cache=scale_cache)
        except TASK_ERRORS as error:  # a truncated video still gets the outputs of its frames
            error_rows.append(create_error_row(task, error))

    def count(items: Iterator[tuple[VideoFrame, CountRequest]]) -> Iterator[Result]:
        return counter.count_many(request for _, request in items)

    def create_output(
        item: tuple[int, tuple[tuple[VideoFrame, CountRequest], Result]],
    ) -> FrameOutput:
        index, ((frame, request), result) = item
        return _create_frame_output(task, frame, request, result, is_first=index == 0)

    counted = enumerate(zip_with_outputs(count, generate_requests()))
    outputs: Iterable[FrameOutput]
    if task.options.overlays or task.options.regions or task.options.points:
        outputs = map_in_threads(create_output, counted)
    else:
        outputs = map(create_output, counted)

    with closing(_write_frame_outputs(task, outputs, on_progress, write_in_thread=True)) as rows:
        for row in rows:
            while error_rows and error_rows[0].get("frame", math.inf) < row["frame"]:
                yield error_rows.popleft()
            yield row
    yield from error_rows


def count_stream(
    counter: Counter, task: Task, stream: LiveStream, on_progress: Callable[[float], None]
) -> Generator[Row, None, None]:
    """Yield a row for each frame that is not dropped.

    Nothing is prefetched or queued, so each inference runs on the newest frame.
    """

    def generate_outputs(frames: Iterable[VideoFrame]) -> Iterator[FrameOutput]:
        scale_cache = ScaleCache()
        for index, frame in enumerate(frames):
            statistics = {
                "dropped_frames": stream.dropped_count,
                "reconnections": stream.reconnection_count,
            }
            assert frame.image is not None
            request = CountRequest(frame.image, scale_cache=scale_cache)
            result = counter(request)
            output = _create_frame_output(task, frame, request, result, is_first=index == 0)
            output.row.update(statistics)
            yield output

    with closing(iter(stream)) as frames:
        outputs = generate_outputs(frames)
        yield from _write_frame_outputs(task, outputs, on_progress, write_in_thread=False)
    logger.info(
        "%s: frames counted: %d, frames dropped: %d, reconnections: %d",
        task.name,
        stream.delivered_count,
        stream.dropped_count,
        stream.reconnection_count,
    )


def _create_frame_output(
    task: Task, frame: VideoFrame, request: CountRequest, result: Result, *, is_first: bool
) -> FrameOutput:
    options = task.options
    row = create_row(task, request.image, result, frame)
    if is_first and options.points not in (None, "csv"):
        add_warning(row, f'a video has no {options.points} file; use `points="csv"`')
    overlay = draw_overlay(request, result) if options.overlays else None
    thumbnail = None
    if options.report and is_first:
        image = overlay or draw_overlay(request, result, max_side=THUMBNAIL_SIDE)
        thumbnail = encode_thumbnail(image)
    return FrameOutput(
        row,
        frame.progress,
        overlay,
        thumbnail,
        density=get_saved_density(result) if options.density else None,
        point_rows=format_point_rows(result) if options.points == "csv" else None,
    )


def _write_frame_outputs(
    task: Task,
    outputs: Iterable[FrameOutput],
    on_progress: Callable[[float], None],
    *,
    write_in_thread: bool,
) -> Generator[Row, None, None]:
    """Yield each row, after appending its frame to the output files. The first creates them."""
    with ExitStack() as files, ExitStack() as threads:
        writers: list[FrameWriter] = []

        def write(output: FrameOutput) -> FrameOutput:
            if not writers:
                remove_stale_outputs(task)
                writers.extend(map(files.enter_context, list_frame_writers(task)))
            for write_frame in writers:
                write_frame(output)
            if output.thumbnail is not None:
                save_bytes(task.thumbnail_path, output.thumbnail)
            return output

        if task.options.overlays and write_in_thread:
            # One thread preserves the order. It must stop before the files are closed.
            outputs = threads.enter_context(closing(map_in_threads(write, outputs, thread_count=1)))
        elif task.output_directory is not None:
            outputs = map(write, outputs)

        for output in outputs:
            on_progress(output.progress)
            yield output.row
