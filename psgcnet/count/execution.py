"""Running a list of tasks in this process: the client's, or a Dask worker's."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import partial

from psgcnet.count.frames import count_video
from psgcnet.count.images import TaskProgress, count_images
from psgcnet.count.result_cache import record_rows
from psgcnet.count.rows import Row, catch_task_errors
from psgcnet.count.task import Task
from psgcnet.inference.counter import Counter
from psgcnet.media.video import is_video


def run_tasks(
    counter: Counter,
    tasks: Sequence[Task],
    on_progress: TaskProgress = lambda task, fraction: None,
) -> Generator[Iterable[Row], None, None]:
    """Yield the rows of each task, in order. Consume each task's rows before the next task's.

    All images share one `count_many` call, and each video has its own.
    """
    image_tasks = [task for task in tasks if not is_video(task.path)]
    with closing(count_images(counter, image_tasks, on_progress)) as image_rows:
        for task in tasks:
            if not is_video(task.path):
                yield next(image_rows)
                continue
            frame_rows = count_video(counter, task, partial(on_progress, task))
            with closing(record_rows(task, catch_task_errors(task, frame_rows))) as rows:
                yield rows
