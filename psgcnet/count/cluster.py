"""The Dask executor. Workers must see the model, the inputs and the outputs at the same paths."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched, chain, groupby
from pathlib import Path

from psgcnet.count.execution import run_tasks
from psgcnet.count.images import TaskProgress, finish_image
from psgcnet.count.rows import TASK_ERRORS, Row
from psgcnet.count.task import Task
from psgcnet.errors import InputError, NetworkError
from psgcnet.extras import import_optional
from psgcnet.hashing import hash_file
from psgcnet.inference.counter import Counter, load
from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.inference.tiling import Tile, TileOutput
from psgcnet.media.images import MOSAIC_SUFFIXES, open_image
from psgcnet.media.video import is_video
from psgcnet.parallel import map_with_prefetch
from psgcnet.runtime.runner import describe_runner

_MOSAIC_PIXELS = 30_000_000  # a larger raster is distributed by tiles
_MAX_IMAGES_PER_CALL = 64
_MAX_TILES_PER_CALL = 8
_CALLS_PER_THREAD = 4  # in flight, so that no worker waits for the client
_CONNECT_TIMEOUT_SECONDS = 10
_LOAD_LOCK = threading.Lock()


@dataclass(frozen=True)
class ModelReference:
    """What a worker needs to load the client's model, and to verify that it is the same."""

    path: Path
    digest: str
    device: str
    precision: str | None
    scale: float | None = None
    resolution: float | None = None


class Cluster:
    """A Dask client. The local `counter` plans and stitches mosaics, and searches scales."""

    def __init__(self, address: str, model: ModelReference, counter: Counter) -> None:
        distributed = import_optional("cluster", "`cluster`")
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except OSError as error:
            raise NetworkError(
                "no Dask scheduler responds", "start one, or check the address", path=address
            ) from error
        self._model = model
        self._counter = counter
        self._executor = self._client.get_executor(pure=False)

    def describe_workers(self) -> str:
        """Load the model on every worker, and return a description of their runners."""
        descriptions = self._client.run(_describe_worker, self._model)
        if not descriptions:
            raise NetworkError(
                "the cluster has no workers", "start some with 'dask worker ADDRESS'"
            )
        runners = " or ".join(sorted(set(descriptions.values())))
        return f"{len(descriptions)} workers with {runners}"

    def run_tasks(
        self, tasks: Sequence[Task], on_progress: TaskProgress
    ) -> Generator[Iterable[Row], None, None]:
        """Yield the rows of each task, in order, as `execution.run_tasks` does."""
        mosaic_names = {task.name for task in tasks if _is_mosaic(task.path)}
        file_tasks = [task for task in tasks if task.name not in mosaic_names]
        batch_size = self._choose_batch_size(len(file_tasks), _MAX_IMAGES_PER_CALL)
        batches = _batch_tasks(file_tasks, batch_size)
        with closing(self._map(partial(_run_tasks_on_worker, self._model), batches)) as outputs:
            file_rows = chain.from_iterable(outputs)
            for task in tasks:
                if task.name in mosaic_names:
                    yield self._count_mosaic(task, on_progress)
                else:
                    yield next(file_rows)

    def close(self) -> None:
        self._client.close()

    def _count_mosaic(self, task: Task, on_progress: TaskProgress) -> list[Row]:
        request = CountRequest(task.path)
        outcome: Result | Exception
        try:
            plan = self._counter.plan_tiles(request)
            outcome = plan.stitch(self._count_tiles(task, plan.tiles, on_progress))
            outcome = self._counter.adapt_scale(request, outcome)
        except TASK_ERRORS as error:
            outcome = error
        return finish_image(task, request, outcome)

    def _count_tiles(
        self, task: Task, tiles: Sequence[Tile], on_progress: TaskProgress
    ) -> Iterator[TileOutput]:
        version = task.path.stat().st_ctime_ns
        count = partial(_count_tiles_on_worker, self._model, task.path, version)
        batches = batched(tiles, self._choose_batch_size(len(tiles), _MAX_TILES_PER_CALL))
        for index, output in enumerate(chain.from_iterable(self._map(count, batches))):
            on_progress(task, (index + 1) / len(tiles))
            yield output

    def _map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item]
    ) -> Generator[Output, None, None]:
        return map_with_prefetch(self._executor, function, items, self._get_prefetch_count())

    def _choose_batch_size(self, item_count: int, max_size: int) -> int:
        """Return the largest batch size that still gives every worker several calls."""
        return max(min(item_count // self._get_prefetch_count(), max_size), 1)

    def _get_prefetch_count(self) -> int:
        return _CALLS_PER_THREAD * (sum(self._client.nthreads().values()) + 1)


def _batch_tasks(tasks: Iterable[Task], batch_size: int) -> Iterator[tuple[Task, ...]]:
    """Yield consecutive images in batches, and each video alone."""
    for are_videos, group in groupby(tasks, lambda task: is_video(task.path)):
        yield from batched(group, 1 if are_videos else batch_size)


def _is_mosaic(path: Path) -> bool:
    if path.suffix.lower() not in MOSAIC_SUFFIXES:
        return False
    try:
        width, height = open_image(path).size
    except TASK_ERRORS:
        return False  # its task reports the error
    return width * height > _MOSAIC_PIXELS


def _describe_worker(model: ModelReference) -> str:
    return describe_runner(_get_counter(model).runner)


def _run_tasks_on_worker(model: ModelReference, tasks: Sequence[Task]) -> list[list[Row]]:
    return [list(rows) for rows in run_tasks(_get_counter(model), tasks)]


def _count_tiles_on_worker(
    model: ModelReference, path: Path, version: int, tiles: Sequence[Tile]
) -> list[TileOutput]:
    return _get_counter(model).count_tiles(_get_request(model, path, version), tiles)


def _get_counter(model: ModelReference) -> Counter:
    with _LOAD_LOCK:  # lru_cache alone would let each thread load a copy
        return _load_counter(model)


@lru_cache(maxsize=1)
def _load_counter(model: ModelReference) -> Counter:
    if not model.path.is_file() or hash_file(model.path) != model.digest:
        raise InputError(
            "is missing or different on a worker",
            "put it on a shared file system",
            path=model.path,
        )
    return load(
        model.path, model.device, model.precision, scale=model.scale, resolution=model.resolution
    )


@lru_cache(maxsize=1)
def _get_request(model: ModelReference, path: Path, version: int) -> CountRequest:
    """Keep the current mosaic open between calls. `model` and `version` are cache keys."""
    return CountRequest(path)
