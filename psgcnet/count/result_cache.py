"""The result cache, which lets a repeated job skip its finished inputs.

For each input, the cache directory holds its rows as JSON Lines, and a receipt:

    key      a hash of everything that the rows depend on
    outputs  the suffixes of the output files
"""

import json
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace

from psgcnet import __version__
from psgcnet.atomic import atomic_write
from psgcnet.count.rows import Row
from psgcnet.count.task import Task
from psgcnet.errors import PsgcnetError
from psgcnet.hashing import hash_bytes
from psgcnet.media.images import list_dependencies

# Version 0.1 used .rows and .receipt, which still identify its outputs.
_ROWS_SUFFIX = ".jsonl"
_RECEIPT_SUFFIX = ".json"


def compute_result_key(task: Task, model_key: str) -> str | None:
    """Hash what the density maps depend on. Return None if the input is inaccessible."""
    try:
        paths = [task.path] if task.has_frames else [task.path, *list_dependencies(task.path)]
        statuses = {str(path): path.stat() for path in paths}
    except (OSError, PsgcnetError):  # the task reports it
        return None
    versions = [
        (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for name, status in statuses.items()
    ]
    frame_step = task.options.every if task.has_frames else 1
    return hash_bytes(repr((__version__, model_key, frame_step, versions)).encode())


def is_cached(task: Task) -> bool:
    path = task.get_cache_path(_RECEIPT_SUFFIX)
    if task.result_key is None or not path.exists():
        return False
    receipt = json.loads(path.read_bytes())
    return (
        receipt["key"] == _compute_cache_key(task)
        and task.get_cache_path(_ROWS_SUFFIX).exists()
        and all(task.get_output_path(suffix).exists() for suffix in receipt["outputs"])
    )


def read_cached_rows(task: Task) -> Iterator[Row]:
    with task.get_cache_path(_ROWS_SUFFIX).open() as file:
        for line in file:
            yield json.loads(line) | {"input": task.name}


def record_rows(task: Task, rows: Iterable[Row]) -> Generator[Row, None, None]:
    """Yield `rows`, whose iteration writes the task's outputs, and then write the receipt."""
    if task.output_directory is None:
        yield from rows
        return

    invalidate_receipt(task)
    has_failed = False
    with (
        atomic_write(task.get_cache_path(_ROWS_SUFFIX)) as temporary_path,
        temporary_path.open("w") as file,
    ):
        for row in rows:
            if "error" in row:
                has_failed = True
            file.write(json.dumps(row) + "\n")
            yield row
    if has_failed:
        return

    suffixes = task.list_requested_suffixes()
    receipt = {
        "key": _compute_cache_key(task),
        "outputs": [suffix for suffix in suffixes if task.get_output_path(suffix).exists()],
    }
    with atomic_write(task.get_cache_path(_RECEIPT_SUFFIX)) as temporary_path:
        temporary_path.write_text(json.dumps(receipt))


def invalidate_receipt(task: Task) -> None:
    """Delete the receipt, before the task's outputs change."""
    task.get_cache_path(_RECEIPT_SUFFIX).unlink(missing_ok=True)
    task.thumbnail_path.unlink(missing_ok=True)


def _compute_cache_key(task: Task) -> str:
    regions = task.options.regions
    dependencies = (
        task.result_key,
        replace(task.options, regions=None),
        None if regions is None else regions.digest,
        None if task.unique_area is None else task.unique_area.wkb_hex,
        task.overlapping_photo,
    )
    return hash_bytes(repr(dependencies).encode())
